"""Loads that are killed, signalled and forked."""

import contextlib
import fcntl
import json
import signal
import struct
import subprocess
import sys
import time

import pytest
from servers.faults import PLACES, held
from servers.stores import published
from support.command import PROGRAM, fails, load, wait_until
from support.models import BLOCK, hashes

pytestmark = pytest.mark.alone

LOAD = "import sys, mega_loader; mega_loader.load_state_dict(sys.argv[1], framework='numpy')"
FORK = """
import hashlib, json, os, sys, concurrent.futures, mega_loader

def load():
    state = mega_loader.load_state_dict(sys.argv[1], framework="numpy")
    return json.dumps({name: hashlib.sha256(array).hexdigest() for name, array in state.items()})

loading = concurrent.futures.ThreadPoolExecutor().submit(load)
input()
if os.fork():
    os.wait()
    print(loading.result())
else:
    os.write(1, b"forked\\n")
    if sys.stdin.readline():
        print(load(), flush=True)
    os._exit(0)
"""
LOADERS = {
    "command": [PROGRAM, "load"],
    "prefetch": [PROGRAM, "prefetch"],
    "packaged command": [sys.executable, "-m", "mega_loader", "load"],
    "python": [sys.executable, "-c", LOAD],
    "forking": [sys.executable, "-c", FORK],
}


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """No timeout ends the state that a test has put a load in."""
    monkeypatch.setenv("MEGA_STALL_TIMEOUT", "60")


@contextlib.contextmanager
def running(loader, source):
    """The process is killed at the end. A shell may have started the tests with SIGINT ignored."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*LOADERS[loader], source]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def filled(cache):
    """For each entry, the bytes that its table records of each block."""
    with contextlib.suppress(FileNotFoundError):  # An entry moves when it is sealed.
        blocks = {path.parent: -(-path.stat().st_size // BLOCK) for path in cache.glob("v1/*/*/data")}
        tables = {folder.name: (folder / "table").read_bytes()[: 8 * count] for folder, count in blocks.items()}
        return [[size for size, _ in struct.iter_unpack("<II", table)] for table in tables.values()]
    return []


def wait_until_cached(cache, blocks):
    wait_until(lambda: sum(sizes.count(BLOCK) for sizes in filled(cache)) == blocks)


def assert_resumes(store, model, source, missing):
    """The rerun asks for `missing` of the model's nine blocks."""
    store.reset()
    assert load(source)["tensors"] == model.digests
    assert len({(it.path, at // BLOCK) for it in store.log if it.is_bulk for at in it.range[::BLOCK]}) == missing


@pytest.mark.parametrize("place", PLACES)
def test_a_load_killed_near_its_end_fetches_only_what_is_missing(store, model, cache, place):
    with published(place, store, model.folder) as source:
        with held(store, lambda _: 2 * BLOCK + 600_000), running("command", source):
            wait_until_cached(cache, blocks=6)
        assert_resumes(store, model, source, missing=3)


@pytest.mark.parametrize("place", PLACES)
def test_after_a_kill_offline_lists_the_missing_shards_and_online_completes_them(store, model, cache, place):
    with published(place, store, model.folder) as source:
        with held(store, lambda path: model.size * (model.shard(1).name in path)), running("command", source):
            wait_until(lambda: model.shard(1).stat().st_size in map(sum, filled(cache)))
        message = fails("offline", "load", source, MEGA_OFFLINE=1)
        assert [model.shard(number).name in message for number in (1, 2, 3)] == [False, True, True]
        assert_resumes(store, model, source, missing=6)


@pytest.mark.parametrize("phase", ["transfer", "backoff", "lock wait"])
@pytest.mark.parametrize(
    ("loader", "name"),
    [("command", "SIGINT"), ("prefetch", "SIGTERM"), ("packaged command", "SIGINT"), ("python", "SIGINT")],
)
def test_a_signal_ends_a_load_at_once_and_the_rerun_resumes(store, model, cache, loader, name, phase):
    with held(store, lambda _: BLOCK), contextlib.ExitStack() as stack:
        if phase == "backoff":
            store.script = lambda handler: handler.asked.range.stop > BLOCK and handler.refuse(503, "SlowDown")
        process = stack.enter_context(running("command" if phase == "lock wait" else loader, model.url))
        wait_until_cached(cache, blocks=3)
        if phase == "lock wait":
            process = stack.enter_context(running(loader, model.url))
            wait_until(lambda: sum(request.is_listing for request in store.log) > 1)
            time.sleep(0.1)
        process.send_signal(signal.Signals[name])
        assert process.wait(2) == -signal.Signals[name]
    assert_resumes(store, model, model.url, missing=6)


def locked_files(cache):
    def is_locked(path):
        with open(path, "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return True
        return False

    paths = [path for path in cache.rglob("*") if path.is_file() and path.stat().st_mode & 0o200]
    return [path for path in paths if is_locked(path)]


def fork_in_mid_fetch(parent, cache):
    wait_until_cached(cache, blocks=3)
    print(file=parent.stdin, flush=True)
    assert parent.stdout.readline() == "forked\n"


def test_a_child_forked_in_mid_fetch_does_not_keep_its_dead_parents_locks(store, model, cache):
    with running("forking", model.url) as parent:
        with held(store, lambda _: BLOCK):
            fork_in_mid_fetch(parent, cache)
            assert locked_files(cache)
            parent.kill()
            parent.wait()
        assert not locked_files(cache)
        assert_resumes(store, model, model.url, missing=6)


def test_a_child_forked_in_mid_fetch_loads_beside_its_parent(store, model, cache):
    with running("forking", model.url) as parent:
        with held(store, lambda _: BLOCK):
            fork_in_mid_fetch(parent, cache)
            print(file=parent.stdin, flush=True)
            wait_until(lambda: sum(request.is_listing for request in store.log) > 1)
        lines = parent.communicate(timeout=60)[0].splitlines()
    assert list(map(json.loads, lines)) == [hashes(model.digests)] * 2
