"""The chart, installed on a real API server with no nodes. Only scripts/check-kubernetes collects this."""

import contextlib
import json
import os
import ssl
import subprocess
import time
import urllib.request

import pytest
import trustme
import yaml
from deployment.chart import EVERYTHING, LEAST, helm
from servers.stores import unused_port

TOKEN = "made-up-token"
STORAGE_CONTAINERS = "/apis/serving.kserve.io/v1alpha1/clusterstoragecontainers"


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def eventually(call):
    deadline = time.monotonic() + 120
    while True:
        try:
            return call()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@pytest.fixture
def api(tmp_path, monkeypatch):
    """A function that sends a request to the server, at which KUBECONFIG points."""
    authority, port = trustme.CA(), unused_port()
    authority.cert_pem.write_to_path("ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path("key.pem")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    (tmp_path / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
    url, etcd, peer = f"https://127.0.0.1:{port}", *(f"http://127.0.0.1:{unused_port()}" for _ in range(2))
    config = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(tmp_path / "ca.pem")}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def call(path, body=None):
        headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
        request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, context=ssl.create_default_context(cafile="ca.pem"), timeout=30) as reply:
            return json.load(reply)

    store = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
    server = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": "cert.pem",
        "tls-private-key-file": "key.pem",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": url,
        "service-account-key-file": "cert.pem",
        "service-account-signing-key-file": "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
        # No controller runs that would make the service accounts.
        "disable-admission-plugins": "ServiceAccount",
    }
    with (
        running("etcd", *(f"--{name}={value}" for name, value in store.items())),
        running("kube-apiserver", *(f"--{name}={value}" for name, value in server.items())),
    ):
        eventually(lambda: call("/api/v1/namespaces/default"))
        yield call


def test_the_chart_installs_and_upgrades_and_its_pods_are_admitted(api):
    with open(os.environ["TEST_KSERVE_DEFINITION"]) as file:
        api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", yaml.safe_load(file))
    eventually(lambda: api(STORAGE_CONTAINERS))
    for command, values in ("install", LEAST), ("upgrade", EVERYTHING):
        done = helm(values, command)
        assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
        models = api("/api/v1/namespaces/default/configmaps/mega-models")["data"]["models.txt"]
        assert models.splitlines() == values["prefetch"]["models"]
        for workload in ("daemonsets/mega-prefetch", "deployments/mega-server"):
            pod = api(f"/apis/apps/v1/namespaces/default/{workload}")["spec"]["template"]["spec"]
            api("/api/v1/namespaces/default/pods?dryRun=All", {"metadata": {"name": "trial"}, "spec": pod})
        [container] = api(STORAGE_CONTAINERS)["items"]
        assert container["spec"]["container"]["command"] == ["mega", "push"]
        assert container["spec"]["workloadType"] == "initContainer"
    refused = helm(LEAST | {"resources": {"limits": {"memory": "1Mi"}}}, "upgrade")
    assert refused.returncode == 1 and "less than or equal to memory limit" in refused.stderr
