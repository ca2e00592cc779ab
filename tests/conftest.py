"""Fixtures and options. Only NumPy and pytest are imported at the top, so that `--quick` needs nothing else."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from servers import stores
from support import models
from support.command import PROGRAM, Mounts, attempt, load, prefetch, start
from support.machine import Machine, RealMachine, build_fakes
from support.users import GROUP
from support.watching import Watch

URL = "s3://models/llama/"
# They need packages of their own, which scripts/test-published, scripts/test-sglang and scripts/test-vllm install.
collect_ignore = [f"engines/test_{name}.py" for name in ("published", "sglang", "vllm", "vllm_engine")]
# These have scripts/test-java and scripts/check-release.
collect_ignore += ["c/test_java.py", "deployment/test_release.py", "deployment/test_api_server.py"]
# What `--quick` runs: fast files that import no package but NumPy, less the tests that need one of these fixtures.
QUICK_FILES = {
    "cache/test_cache.py",
    "cache/test_pins.py",
    "command/test_command.py",
    "folders/test_destination.py",
    "loading/test_errors.py",
    "loading/test_overlap.py",
    "python/test_numpy_only.py",
    "python/test_python_folders.py",
    "stores/test_hub.py",
    "stores/test_links.py",
}
OUTSIDE_SETTINGS = ("AWS_", "MEGA", "HF_", "HUGGING_", "XDG_", "GOOGLE_", "AZURE_", "HADOOP_", "WEBHDFS_", "DOCKER_")
FULL_SUITE_FIXTURES = {"_minio", "cloud", "no_hub_client"}


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use this machine's drivers instead of the fakes")
    parser.addoption("--quick", action="store_true", help="run only fast tests that need nothing but NumPy")
    parser.addoption("--sample", action="store_true", help="run a quarter of the cases of each test marked `sampled`")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        # `None` leaves the choice to pytest.
        return None if any(map(collection_path.match, QUICK_FILES)) else True


def outside_the_sample(items):
    """Three quarters of the cases of each test that is marked `sampled`, and always the same ones."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.nodeid.partition("[")[0]].append(item)
    return {item for test, own in cases.items() for item in random.Random(test).sample(own, 3 * len(own) // 4)}


def pytest_collection_modifyitems(config, items):
    unsampled = outside_the_sample(items) if config.getoption("--sample") else set()

    def is_left_out(item):
        needs_full_suite = not FULL_SUITE_FIXTURES.isdisjoint(item.fixturenames)
        is_unfit = config.getoption("--real-gpu") and item.get_closest_marker("fakes_only")
        return is_unfit or item in unsampled or (config.getoption("--quick") and needs_full_suite)

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="session")
def _fakes(tmp_path_factory):
    return build_fakes(tmp_path_factory.mktemp("fakes"))


@pytest.fixture(scope="session")
def _gds_problem(tmp_path_factory, _no_outside_settings):
    """Why this machine's cuFile cannot start or take a file. Wrong bytes are no such reason: they fail the tests."""
    folder = tmp_path_factory.mktemp("gds")
    models.write_model(folder, shards=1, tensors=1, size=10_000)
    done = attempt("load", folder, "--device", "cuda:0", "--backend", "gds")
    return f"gds does not work here: {done['error']['message']}" if "error" in done else None


@pytest.fixture
def machine(request, tmp_path):
    if request.config.getoption("--real-gpu"):
        return RealMachine(request.getfixturevalue("_gds_problem"))
    return Machine(request.getfixturevalue("_fakes"), tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _no_outside_settings(tmp_path_factory):
    """No test sees the user's keys, settings or home, or asks a cloud's metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith(OUTSIDE_SETTINGS):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        nowhere = f"127.0.0.1:{stores.unused_port()}"
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            patch.setenv(name, nowhere)
        azure = ("AZURE_STORAGE_ENDPOINT", "AZURE_AUTHORITY_HOST", "IDENTITY_ENDPOINT")
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", *azure):
            patch.setenv(name, f"http://{nowhere}")
        patch.setenv("NO_PROXY", "127.0.0.1,localhost")
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MEGA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def no_hub_client(monkeypatch):
    """The hub's client may send nothing. PyTorch gets one thread, since its others spin on a busy machine."""
    import huggingface_hub
    import torch

    asked, threads = [], torch.get_num_threads()

    def refuse(client, request, **_):
        asked.append(request.url)
        raise AssertionError(f"the hub's client asked for {request.url}")

    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    assert not asked


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An S3 and HTTP server with the empty bucket `models`. The AWS settings point at it."""
    (tmp_path / "store/models").mkdir(parents=True)
    with stores.Store(tmp_path / "store") as store:
        for name, value in store.s3_env().items():
            monkeypatch.setenv(name, value)
        yield store


@pytest.fixture
def folder(store):
    """Where the files of s3://models/m go."""
    return store.root / "models/m"


@dataclasses.dataclass
class Published:
    folder: Path
    digests: dict
    url: str = URL
    shards: int = 3

    @property
    def size(self):
        return models.size_of(self.folder)

    def shard(self, number):
        return self.folder / models.shard_name(number, self.shards)


@pytest.fixture
def model(store):
    """30 MB in three shards of three blocks, in `store`."""
    folder = store.root / "models/llama"
    return Published(folder, models.write_model(folder))


@pytest.fixture
def publish(store):
    """Puts a new model, or a new version of one, at s3://models/NAME/. Each shard has half of `SMALL`."""
    seeds = itertools.count(1)

    def publish(name, shards=2, size=models.SMALL // 4):
        folder = store.root / "models" / name
        digests = models.write_model(folder, shards, 2, size, next(seeds))
        return Published(folder, digests, f"s3://models/{name}/", shards)

    return publish


@pytest.fixture
def room_for(monkeypatch):
    """Sets the cache's limit to hold so many models from `publish` and no more, and returns it."""

    def room_for(count):
        limit = int((count + 0.4) * models.SMALL)
        monkeypatch.setenv("MEGA_CACHE_LIMIT", str(limit))
        return limit

    return room_for


@pytest.fixture
def mounts():
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip("this system allows no user namespaces, so nothing can be mounted")
        yield Mounts(process)


@pytest.fixture(scope="session")
def _public():
    """A folder that every user can reach, unlike pytest's, with a copy of the command."""
    if os.geteuid() != 0:
        pytest.skip("only root can run commands as other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        Path(shutil.copy(PROGRAM, folder)).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def shared(_public, monkeypatch):
    """The cache, in a folder that was made for `GROUP`."""
    folder = Path(tempfile.mkdtemp(dir=_public))
    os.chown(folder, 0, GROUP)
    folder.chmod(0o2770)
    monkeypatch.setenv("MEGA_CACHE_DIR", str(folder))
    monkeypatch.setenv("HOME", str(_public))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def user(_public):
    """The settings that run a command as another user, by default with a strict umask."""

    def user(number, groups=(GROUP,), umask=0o077):
        identity = {"user": number, "group": number, "extra_groups": groups, "umask": umask}
        return {
            "launch": functools.partial(subprocess.Popen, executable=_public / PROGRAM.name, cwd=_public, **identity)
        }

    return user


@pytest.fixture
def background():
    """Starts a command whose output the test can follow. It is killed when the test ends."""
    with contextlib.ExitStack() as cleanup:

        def background(*arguments, **env):
            watcher = Watch(cleanup.enter_context(start(*arguments, **env)))
            cleanup.callback(watcher.stop)
            return watcher

        yield background


@pytest.fixture
def watch(background):
    def watch(*arguments, listen=("--listen", "127.0.0.1:0"), **env):
        return background("prefetch", "--watch", *listen, *arguments, **env)

    return watch


@pytest.fixture(scope="session")
def _large_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    yield folder, models.write_model(folder, tensors=10, size=7_000_000)
    shutil.rmtree(folder)


@pytest.fixture
def large(store, _large_files):
    """210 MB in three shards, in `store`, which has a real store's latency."""
    folder = shutil.copytree(_large_files[0], store.root / "models/llama", copy_function=os.link)
    store.set(latency_ms=10, conn_mbps=90)
    return Published(folder, _large_files[1])


@pytest.fixture
def hub(store, model, tmp_path, monkeypatch):
    """`model` as hf://org/name, with `store` as the CDN."""
    with stores.Store(tmp_path / "nothing") as front:
        monkeypatch.setenv("HF_ENDPOINT", front.url)
        model.url = "hf://org/name"
        yield stores.Hub(front, store, model.folder)


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    home = tmp_path_factory.mktemp("minio")
    with stores.start_minio(home) as server:
        yield server
    shutil.rmtree(home)


@pytest.fixture
def minio(_minio, monkeypatch):
    for name, value in _minio.env.items():
        monkeypatch.setenv(name, value)
    return _minio


@pytest.fixture
def site(minio, monkeypatch):
    """An empty prefix of MinIO, behind a wire that the AWS settings point at."""
    from servers import wire

    with wire.open_site(minio) as site:
        monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
        yield site


@pytest.fixture(scope="session")
def _azurite(tmp_path_factory):
    from servers import azurite

    with azurite.start(tmp_path_factory.mktemp("azurite")) as address:
        yield address


@pytest.fixture(scope="session")
def _registry(tmp_path_factory, _no_outside_settings):
    """An OCI registry that needs no login."""
    from servers import registry

    home = tmp_path_factory.mktemp("registry")
    with registry.start(home) as server:
        yield server
    shutil.rmtree(home)


@pytest.fixture
def repository(_registry):
    """An empty repository of that registry, behind a wire."""
    from registries.clients import Repository

    with Repository(_registry) as repository:
        yield repository


@pytest.fixture
def cloud(request, tmp_path, monkeypatch):
    """An empty source of the kind that `clouds.each` names. The settings point at it, with the right secret."""
    from servers import azurite, clouds, gcs, webhdfs

    kinds = (clouds.Local, clouds.S3, clouds.Web, clouds.Hub, gcs.Gcs, azurite.Azure, webhdfs.Hdfs, clouds.Oci)
    server = {"s3": "_minio", "az": "_azurite", "oci": "_registry"}.get(request.param)
    backing = request.getfixturevalue(server) if server else tmp_path / "origin"
    with next(kind for kind in kinds if kind.kind == request.param)(backing, monkeypatch) as cloud:
        cloud.configure()
        yield cloud


@pytest.fixture(scope="session")
def smol(tmp_path_factory, _minio):
    """A published model's folder. It is loaded from the hub as the README does it, and put at s3://models/smol/."""
    cache, source = tmp_path_factory.mktemp("hub"), "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    loaded = load(source, MEGA_CACHE_DIR=cache)
    folder = prefetch(source, MEGA_CACHE_DIR=cache)
    assert loaded["verified"] and loaded["tensors"] == models.read_digests(folder)
    _minio.upload(folder, "smol")
    yield folder
    shutil.rmtree(cache)
