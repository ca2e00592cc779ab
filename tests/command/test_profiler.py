"""NVTX ranges, through NVIDIA's real library to a fake profiler."""

import collections
import subprocess
import sysconfig
from pathlib import Path

from support.command import load
from support.machine import SOURCES

NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"


def test_each_operation_is_a_range_that_ends(model, tmp_path):
    compiler = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{NVIDIA}/include"]
    subprocess.run([*compiler, SOURCES / "profiler.c", "-o", "profiler.so"], check=True)
    profiled = {"NVTX_INJECTION64_PATH": tmp_path / "profiler.so", "FAKE_RANGES": "ranges"}
    loaded = load(model.url, **profiled, LD_LIBRARY_PATH=NVIDIA / "lib")
    assert loaded["tensors"] == model.digests and not loaded["stderr"]

    events = [line.split(" ", 2) for line in Path("ranges").read_text().splitlines()]
    names = {event[1]: event[2] for event in events if event[0] == "start"}
    assert sorted(event[1] for event in events if event[0] == "end") == sorted(names)
    stages = collections.Counter(name.partition(":")[0] for name in names.values())
    for stage in ("calls", "network", "disk_writes", "copies"):
        assert stages[f"mega {stage.replace('_', ' ')}"] == loaded["stats"][stage]["operations"] > 0
    assert f"mega network: {model.url}{model.shard(1).name}" in names.values()


def test_a_profiler_without_the_library_is_told_why_it_sees_nothing(model):
    nowhere = dict.fromkeys(["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "LD_LIBRARY_PATH"], "absent")
    loaded = load(model.url, NVTX_INJECTION64_PATH="profiler.so", **nowhere)
    assert loaded["tensors"] == model.digests and "nvidia-nvtx" in loaded["stderr"]
