"""Memory limits, and filesystems whose locks do not work."""

import errno
import json
import os
import subprocess
import sys
import time

import pytest
from servers.stores import published
from support.command import load, prefetch, result, start, start_load
from support.models import contents, hashes, write_model

pytestmark = pytest.mark.alone

LIMIT = 64 << 20
CGROUPS = {
    "v2": ("0::/", "memory.max"),
    "v2 parent": ("0::/pod/app", "pod/memory.max"),
    "v1 container": ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    "v1 job": ("4:memory:/slurm/job/step\n0::/", "memory/slurm/job/memory.limit_in_bytes"),
}
STREAM = """
import hashlib, json, re, sys, time, mega_loader, numpy

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

list(mega_loader.iter_tensors(sys.argv[1], framework="numpy"))
before, found = peak(), {}
for name, array in mega_loader.iter_tensors(sys.argv[2], framework="numpy"):
    found[name] = hashlib.sha256(array).hexdigest()
    del array
    time.sleep(0.01)
print(json.dumps([peak() - before, found]))
"""


@pytest.mark.parametrize("layout", CGROUPS)
def test_buffers_are_sized_from_a_cgroup_limit_that_the_page_cache_has_filled(machine, model, layout):
    groups, limit = CGROUPS[layout]
    folder = os.path.dirname(f"sys/fs/cgroup/{limit}")
    machine.write("proc/self/cgroup", f"{groups}\n")
    machine.write(f"sys/fs/cgroup/{limit}", f"{LIMIT}\n")
    machine.write(f"{folder}/memory.{'current' if 'v2' in layout else 'usage_in_bytes'}", f"{LIMIT}\n")
    machine.write(f"{folder}/memory.stat", f"anon 0\nfile {LIMIT}\ncache {LIMIT}\ninactive_file {LIMIT}\n")
    for _ in ("cold", "warm"):
        loaded = load(model.url, "--device", "cuda:0", "--backend", "gds", **machine.env("cgroup"))
        assert loaded["tensors"] == model.digests and "warning" not in loaded["stderr"]
        assert machine.counts()["peak_device"] - 30_000_000 == pytest.approx(LIMIT / 16, rel=0.01)


@pytest.mark.parametrize("place", ["disk", "s3", "hub"])
def test_a_stream_to_a_slow_consumer_stays_near_its_budget(store, large, tmp_path, place):
    budget, tensor = large.size // 8, 7_000_000
    write_model(tmp_path / "warm-up", shards=1, size=1000)
    with published(place, store, large.folder) as source:
        command = [sys.executable, "-c", STREAM, "warm-up", source]
        output = subprocess.check_output(command, env=os.environ | {"MEGA_MEMORY_BUDGET": str(budget)}, timeout=240)
    growth, found = json.loads(output)
    assert found == hashes(large.digests)
    assert growth < 1.25 * (budget + tensor)


@pytest.mark.parametrize("locks", ["working", "idle_locks", "no_locks"])
def test_eight_cold_loaders_get_the_right_bytes_whatever_locks_do(machine, store, model, locks):
    env = machine.env(locks, FAKE_ERRNO=errno.ENOSYS)
    # Slow, broken replies and staggered starts make processes meet in half-written blocks.
    store.set(conn_mbps=20, cut_rate=0.3)
    loads = [time.sleep(0.02) or start_load(model.url, **env) for _ in range(6)]
    prefetches = [start("prefetch", model.url, "--json", "--to", to, **env) for to in ("a", "b")]
    assert [result(process)["tensors"] for process in loads] == [model.digests] * 6
    for process in prefetches:
        assert contents(result(process)["models"][0]["path"]) == contents(model.folder)
    assert store.moved < 1.5 * model.size if locks == "working" else machine.counts()["stubbed_locks"]
    assert contents(prefetch(model.url, "--verify", MEGA_OFFLINE=1)) == contents(model.folder)
