"""Processes that read one model at the same time take it from the disk once."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from support.command import load, prefetch
from support.machine import evict, in_memory
from support.models import BLOCK, cached_files, flip_byte, hashes

# The most that all processes together may read from the disk, in models.
DISK_READS = 1.25

# It opens the model, and then takes as many tensors as each line of its input says, and at last the rest. It prints the
# hashes of its tensors, and how many bytes it has made the disk read.
READER = """
import hashlib, itertools, json, sys, numpy, mega_loader

def read_from_disk():
    return int(dict(line.split(": ") for line in open("/proc/self/io"))["read_bytes"])

def by_get_tensor():
    with mega_loader.mega_open(source, "numpy") as model:
        yield from ((name, model.get_tensor(name)) for name in model.keys())

def by_load_state_dict():
    yield from mega_loader.load_state_dict(source, framework="numpy").items()

def by_load_into():
    with mega_loader.mega_open(source, "numpy") as model:
        arrays = {name: numpy.empty(model.get_slice(name).get_shape(), "i2") for name in model.keys()}
    mega_loader.load_into(source, arrays)
    yield from arrays.items()

def take(count):
    hashes.update((name, hashlib.sha256(tensor).hexdigest()) for name, tensor in itertools.islice(tensors, count))

source, call = sys.argv[1:]
hashes, before = {}, read_from_disk()
tensors = mega_loader.iter_tensors(source, framework="numpy") if call == "iter_tensors" else globals()["by_" + call]()
print("waiting", flush=True)
for line in sys.stdin:
    take(int(line))
    print("waiting", flush=True)
take(None)
print(json.dumps([hashes, read_from_disk() - before]))
"""


class Reader:
    def __init__(self, process):
        self.process = process

    def wait(self):
        assert self.process.stdout.readline() == "waiting\n"

    def take(self, count):
        print(count, file=self.process.stdin, flush=True)
        self.wait()


@pytest.fixture
def readers():
    """Starts a process for each of `calls`, and returns when all are waiting to read. They read little ahead."""
    with contextlib.ExitStack() as cleanup:

        def readers(source, calls, **env):
            env = os.environ | {"MEGA_MEMORY_BUDGET": "64MiB", "OPENBLAS_NUM_THREADS": "1"} | env
            started = []
            for call in calls:
                command = [sys.executable, "-c", READER, source, call]
                process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                started.append(Reader(cleanup.enter_context(process)))
                cleanup.callback(process.kill)
            for reader in started:
                reader.wait()
            return started

        yield readers


def finish(readers, model):
    """Lets `readers` take the rest at once, and returns how many times they have read the model from the disk."""
    for reader in readers:
        reader.process.stdin.close()
    results = [json.loads(reader.process.stdout.readline()) for reader in readers]
    assert [found for found, _ in results] == [hashes(model.digests)] * len(readers)
    return sum(count for _, count in results) / model.size


@pytest.fixture
def cached(large, cache):
    """A model that is in the cache, and not in the page cache."""
    prefetch(large.url)
    evict(cache, large.folder)
    return large


def shards_in(cache):
    return list({path.stat().st_ino: path for path in cached_files(cache, larger_than=BLOCK)}.values())


def test_four_processes_that_stream_a_cached_model_read_the_disk_once(readers, cached):
    assert 0.95 < finish(readers(cached.url, ["iter_tensors"] * 4), cached) <= DISK_READS


def test_every_call_shares_a_local_folder_by_whatever_path(readers, large, tmp_path):
    (tmp_path / "link").symlink_to(large.folder)
    evict(large.folder)
    started = readers(tmp_path / "link", ["iter_tensors"])
    started += readers(large.folder, ["load_state_dict", "load_into", "get_tensor"])
    assert 0.95 < finish(started, large) <= DISK_READS


def test_a_late_starter_costs_only_what_was_read_before_it_and_drift_costs_nothing(readers, cached):
    [early] = readers(cached.url, ["get_tensor"])
    early.take(1)
    [late] = readers(cached.url, ["get_tensor"])
    late.take(1)
    assert 1 < finish([early], cached) + finish([late], cached) <= DISK_READS


def test_a_stopped_peer_holds_nobody_up_and_finds_the_pages_when_it_goes_on(readers, cached):
    stopped, working = readers(cached.url, ["iter_tensors"] * 2)
    stopped.take(3)
    stopped.process.send_signal(signal.SIGSTOP)
    reads = finish([working], cached)
    stopped.process.send_signal(signal.SIGCONT)
    assert reads + finish([stopped], cached) <= DISK_READS


def test_after_its_peer_is_killed_a_process_is_alone_and_bypasses_the_page_cache(readers, cached, cache):
    killed, survivor = readers(cached.url, ["iter_tensors"] * 2)
    killed.process.kill()
    killed.process.wait()
    assert 0.95 < finish([survivor], cached) <= DISK_READS
    assert sum(map(in_memory, shards_in(cache))) < cached.size / 10


def test_pages_that_are_lost_between_two_readers_are_read_again_and_checked_again(readers, cached, cache, store):
    ahead, behind = readers(cached.url, ["iter_tensors"] * 2, PYTHONWARNINGS="ignore")
    finish([ahead], cached)
    flip_byte(shards_in(cache)[0], 2 * BLOCK)
    evict(cache)
    store.reset()
    assert finish([behind], cached) > 0.9 and store.moved == BLOCK


@pytest.mark.parametrize("fault", ["idle_locks", "no_locks"])
def test_without_locks_each_process_reads_for_itself(readers, machine, model, fault):
    evict(model.folder)
    assert finish(readers(model.folder, ["iter_tensors"] * 2, **machine.env(fault)), model) > 1.5


def test_direct_io_that_is_demanded_is_not_given_up_for_a_peer(readers, model):
    evict(model.folder)
    assert finish(readers(model.folder, ["iter_tensors"] * 2, MEGA_DIRECT_IO="on"), model) > 1.9


def test_another_user_who_cannot_write_to_the_cache_shares_too(readers, model, shared, user):
    prefetch(model.url)
    subprocess.run(["chmod", "-R", "g-w", shared], check=True)
    evict(shared)
    waiting = readers(model.url, ["iter_tensors"])
    assert load(model.url, **user(2001))["tensors"] == model.digests
    assert finish(waiting, model) < 0.1
