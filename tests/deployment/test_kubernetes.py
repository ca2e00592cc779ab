"""The chart fits Kubernetes's schema, and its containers' own commands and probes work, with no cluster."""

import contextlib
import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from deployment.chart import EVERYTHING, LEAST, helm, resources
from servers.stores import unused_port
from support.command import PROGRAM, ROOT, finish, listed, names, run, wait_until
from support.models import SMALL, contents

# The first that runs an init container for the pod's life unless told not to, and the latest that the validator knows.
RELEASES = ["1.29", kubernetes_validate.utils.latest_version()]
IMAGE_USER = 65532
# Only root can take a container's user. Anyone else stays who they are, and their group stands in for the cache's.
IS_ROOT = os.geteuid() == 0


@pytest.fixture
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("the schema was looked for on the network"))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("values", [LEAST, EVERYTHING], ids=["least", "everything"])
def test_the_chart_fits_the_schema(no_network, values, release):
    for resource in map(resources(values).get, ["ConfigMap", "DaemonSet", "Deployment"]):
        assert kubernetes_validate.validate(resource, release, strict=True) in release


@pytest.mark.parametrize(
    "right, wrong",
    [("readinessProbe", "readynessProbe"), ("runAsUser", "runAsuser"), ("containerPort: 9464", "containerPort: nine")],
)
def test_a_misspelt_field_is_caught(no_network, right, wrong):
    daemonset = yaml.safe_load(yaml.safe_dump(resources()["DaemonSet"]).replace(right, wrong))
    with pytest.raises(kubernetes_validate.ValidationError, match=wrong.split()[-1]):
        kubernetes_validate.validate(daemonset, RELEASES[0], strict=True)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"image": ""}, "set `image`"),
        ({"cache": {"hostPath": ""}}, "set `cache.hostPath`"),
        ({"cache": {"hostPath": "/"}}, "hostPath"),
        ({"prefetch": {"model": ["s3://models/llama/"]}}, "'model' not allowed"),
        ({"env": {"MEGA_MAX_BANDWIDTH": 500_000_000}}, "want string"),
        ({"kserve": {"prefixes": ["oci://"]}}, "prefixes"),
        ({"prefetch": {}, "server": {}, "kserve": {}}, "nothing to install"),
    ],
)
def test_missing_and_misspelt_values_are_refused(change, words):
    refusal = helm(LEAST | change, "template")
    assert refusal.returncode == 1 and words in refusal.stderr, refusal.stderr


def test_values_stay_text():
    odd = 's3://models/a: "b" #{{ c }}/'
    found = resources(LEAST | {"prefetch": {"models": [odd, "other"]}, "server": {"model": odd}, "env": {"A": odd}})
    assert found["ConfigMap"]["data"] == {"models.txt": f"{odd}\nother\n"}
    holder = found["Deployment"]["spec"]["template"]["spec"]["initContainers"][1]
    assert holder["args"][1] == odd and {"name": "A", "value": odd} in holder["env"]


def test_kserve_s_container_fills_its_folder_and_may_run_again(model, tmp_path):
    container = resources()["ClusterStorageContainer"]["spec"]["container"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    (tmp_path / "models").mkdir()
    for _ in range(2):
        done = run(*container["command"][1:], model.url, tmp_path / "models", **env)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        assert contents(tmp_path / "models").items() > contents(model.folder).items()


def test_the_workloads_agree_with_the_image_and_share_one_cache():
    assert f"\nUSER {IMAGE_USER}:{IMAGE_USER}\n" in (ROOT / "docker/Dockerfile").read_text()
    caches = []
    for workload in map(resources().get, ["DaemonSet", "Deployment"]):
        template = workload["spec"]["template"]
        assert workload["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        containers = template["spec"]["initContainers"] + template["spec"]["containers"]
        [ours] = [container for container in containers if "/mega:" in container["image"]]
        caches.append(
            [ours["image"], ours["env"], [item for item in template["spec"]["volumes"] if "hostPath" in item]]
        )
    assert caches[0] == caches[1]


class Pod:
    """Does a kubelet's work. Volumes are folders, images are this machine's programs, and the address is loopback."""

    def __init__(self, workload, node, cleanup):
        self.template, self.node, self.cleanup = workload["spec"]["template"], node, cleanup
        self.spec, self.port = self.template["spec"], unused_port()
        self.containers = {item["name"]: item for item in self.spec["initContainers"] + self.spec["containers"]}
        self.volumes, own = {}, Path(tempfile.mkdtemp(dir=node))
        own.chmod(0o755)
        for volume in self.spec["volumes"]:
            folder = (
                node / volume["hostPath"]["path"].replace("/", "-") if "hostPath" in volume else own / volume["name"]
            )
            self.volumes[volume["name"]] = folder
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o777 if "emptyDir" in volume else 0o755)

    def translate(self, container, text):
        mounts = {mount["mountPath"]: self.volumes[mount["name"]] for mount in container["volumeMounts"]}
        text = text if IS_ROOT else text.replace(str(IMAGE_USER), str(os.getegid()))
        for port in container.get("ports", []):
            text = text.replace(f"0.0.0.0:{port['containerPort']}", f"127.0.0.1:{self.port}")
        assert "0.0.0.0" not in text
        text = re.sub(rf"(?<![\w/])({'|'.join(mounts)})(?!\w)", lambda found: str(mounts[found[0]]), text)
        # A path in none of the container's volumes would be this machine's.
        assert all(path.startswith((str(self.node), "/bin/")) for path in re.findall(r"(?<![\w/:])/\S+", text)), text
        return text

    def identity(self, container):
        context = self.spec["securityContext"] | container["securityContext"]
        user = context.get("runAsUser", 0)
        assert user or not context.get("runAsNonRoot")
        assert context["capabilities"]["drop"] == ["ALL"] and not context["allowPrivilegeEscalation"]
        groups = [context.get("runAsGroup", 0), *context.get("supplementalGroups", [])]
        capabilities = "".join(f",+{name.lower()}" for name in context["capabilities"].get("add", []))
        ids = [f"--reuid={user}", f"--regid={groups[0]}", f"--groups={','.join(map(str, groups))}"]
        return ["setpriv", *ids, f"--bounding-set=-all{capabilities}", "--no-new-privs"] if IS_ROOT else []

    def start(self, name, command=None):
        container = self.containers[name]
        translate = functools.partial(self.translate, container)
        command = command or container.get("command", ["mega"]) + container.get("args", [])
        env = {key: value for key, value in os.environ.items() if key.startswith("AWS_") and "envFrom" in container}
        env |= {"PATH": f"{self.node}:{os.environ['PATH']}", "HOME": str(self.node / "absent")}
        env |= {variable["name"]: translate(variable["value"]) for variable in container.get("env", [])}
        process = subprocess.Popen(
            [*self.identity(container), *map(translate, command)],
            env=env,
            cwd=self.node,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            umask=0o022,
            process_group=0,
        )
        self.cleanup.callback(self.remove, self.cleanup.enter_context(process))
        return process

    def run(self, name, command=None):
        done = finish(self.start(name, command))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def stop(self, process):
        """The signal goes to a container's first process, and the rest end with it."""
        process.terminate()
        process.wait(60)
        self.remove(process)
        return process.returncode

    def remove(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def get(self, name, port, path):
        [declared] = self.containers[name]["ports"]
        assert port in (declared["name"], declared["containerPort"])
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=60) as reply:
                return reply.read().decode()
        except urllib.error.URLError:
            return None

    def passes(self, name, kind):
        probe = self.containers[name][kind]
        if "exec" in probe:
            return finish(self.start(name, probe["exec"]["command"])).returncode == 0
        return self.get(name, **probe["httpGet"]) is not None

    def project(self, volume, data):
        """As a ConfigMap is updated: its files are links through one that is swapped."""
        folder = self.volumes[volume]
        version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
        version.chmod(0o755)
        for name, text in data.items():
            (version / name).write_text(text)
            (version / name).chmod(0o644)
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")
        (folder / "..new").symlink_to(version.name)
        (folder / "..new").replace(folder / "..data")


@pytest.fixture
def schedule(monkeypatch):
    """Makes pods on one new node, whose folder every user can reach, unlike pytest's. The tests use its cache too."""
    with tempfile.TemporaryDirectory(dir="/tmp") as node, contextlib.ExitStack() as cleanup:
        os.chmod(node, 0o755)
        Path(shutil.copy(PROGRAM, Path(node, "mega"))).chmod(0o755)

        def schedule(workload):
            pod = Pod(workload, Path(node), cleanup)
            monkeypatch.setenv("MEGA_CACHE_DIR", str(pod.volumes["cache"]))
            pod.run("prepare")
            return pod

        yield schedule


def start_daemon(schedule):
    found = resources()
    pod = schedule(found["DaemonSet"])
    [volume] = [item for item in pod.spec["volumes"] if "configMap" in item]
    assert volume["configMap"]["name"] == found["ConfigMap"]["metadata"]["name"]
    pod.project(volume["name"], found["ConfigMap"]["data"])
    return pod, pod.start("mega")


def start_server(schedule, model):
    """Goes as far as the server, and checks what that would read."""
    pod = schedule(resources()["Deployment"])
    assert not pod.passes("prefetch", "startupProbe")
    holder = pod.start("prefetch")
    wait_until(lambda: holder.poll() is not None or pod.passes("prefetch", "startupProbe"))
    assert holder.poll() is None, holder.stderr.read()
    folder = pod.containers["server"]["command"][2]
    for name, data in contents(model.folder).items():
        assert pod.run("server", ["cat", f"{folder}/{name}"]) == data
    return pod, holder


def test_the_daemonset_is_ready_once_the_node_has_its_list(store, publish, schedule):
    publish("llama")
    store.set(down=True)
    pod, process = start_daemon(schedule)
    wait_until(lambda: pod.passes("mega", "livenessProbe"))
    assert not pod.passes("mega", "readinessProbe")
    store.set(down=False)
    wait_until(lambda: pod.passes("mega", "readinessProbe"))
    assert names(listed()) == ["llama"] and listed()[0]["pinned"]
    notes = pod.template["metadata"]["annotations"]
    assert "\nmega_watch_ready 1\n" in pod.get("mega", int(notes["prometheus.io/port"]), notes["prometheus.io/path"])

    pod.project("models", {"models.txt": publish("other").url})
    wait_until(lambda: names(model for model in listed() if model["pinned"]) == ["other"])
    assert pod.stop(process) == -signal.SIGTERM and b"warning" not in process.stderr.read()


def test_the_server_s_model_is_held_for_the_pod_s_life_and_the_next_pod_starts_warm(store, publish, schedule):
    model = publish("llama")
    pod, holder = start_server(schedule, model)
    assert SMALL < store.moved < 1.2 * SMALL
    pod.run("prefetch", ["mega", "cache", "prune", "--to=0"])
    assert [(item["in_use"], item["pinned"]) for item in listed()] == [(True, False)]
    assert pod.stop(holder) == 0 and not holder.stderr.read()
    wait_until(lambda: not listed()[0]["in_use"])
    store.reset()
    start_server(schedule, model)
    assert store.moved == 0


def test_a_sidecar_that_restarts_stays_at_the_server_s_version(store, publish, schedule):
    model = publish("llama")
    (pod, holder), before = start_server(schedule, model), contents(model.folder)
    pod.remove(holder)
    wait_until(lambda: not listed()[0]["in_use"])
    publish("llama")
    pod.start("prefetch")
    wait_until(lambda: any(item["in_use"] for item in listed()))
    assert len(listed()) == 1 and contents(pod.volumes["pod"] / "model") == before


def test_a_server_starts_on_what_the_daemonset_fetched_and_keeps_its_version(store, publish, schedule):
    model = publish("llama")
    daemon, process = start_daemon(schedule)
    wait_until(lambda: daemon.passes("mega", "readinessProbe"))
    store.reset()
    (pod, _), before = start_server(schedule, model), contents(model.folder)
    assert store.moved == 0
    daemon.stop(process)
    publish("llama")
    daemon, _ = start_daemon(schedule)
    wait_until(lambda: any(item["old"] for item in listed()))
    daemon.run("mega", ["mega", "cache", "prune", "--to=0"])
    assert contents(pod.volumes["pod"] / "model") == before
