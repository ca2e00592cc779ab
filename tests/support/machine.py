"""A machine with fake drivers, which are loaded by the same names as the real ones; or this machine as it is."""

import collections
import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

SOURCES = Path(__file__).parent.parent / "fakes"
LIBRARIES = {
    "cuda": "libcuda.so.1",
    "cudart": "cudart.so",
    "cufile": "libcufile.so.0",
    "hf3fs": "libhf3fs_api_shared.so",
    "system": "system.so",
}
KERNEL = {
    "proc/modules": "nvidia_fs 262144 0 - Live 0x0000000000000000\n",
    "proc/self/mounts": "/dev/nvme0n1 / ext4 rw,data=ordered 0 0\n",
    "dev/nvidia-fs0": "",
    "run/udev/control": "",
}


def build_fakes(folder):
    """Each library goes in a folder of its own, so that a test can leave one out."""
    for name, library in LIBRARIES.items():
        (folder / name).mkdir()
        flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-Wl,-soname,{library}"]
        needs = [folder / "cuda" / LIBRARIES["cuda"]] if name == "cudart" else ["-ldl"]
        subprocess.run(["cc", *flags, SOURCES / f"{name}.c", "-o", folder / name / library, *needs], check=True)
    return folder


class Machine:
    """`env()` puts a process on it, which sees the first of its two GPUs."""

    gds_problem = None

    def __init__(self, libraries, folder):
        self.libraries, self.root, self.log = libraries, folder / "root", folder / "report"
        self.mount = folder
        for path, text in KERNEL.items():
            self.write(path, text)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def env(self, *faults, without=(), **more):
        return {
            "LD_LIBRARY_PATH": ":".join(str(self.libraries / name) for name in LIBRARIES if name not in without),
            "LD_PRELOAD": str(self.libraries / "system/system.so"),
            "CUDA_VISIBLE_DEVICES": "0",
            "FAKE_ROOT": str(self.root),
            "FAKE_REPORT": str(self.log),
            "FAKE_FAULTS": " ".join(faults),
            "FAKE_3FS_MOUNT": str(self.mount),
        } | {name: str(value) for name, value in more.items()}

    def env_for_pytorch(self, *faults, **more):
        """As `env`, with a fake of CUDA's runtime on which PyTorch can allocate and copy."""
        env = self.env(*faults, **more)
        # PyTorch would load the libcufile of its own wheels.
        preloaded = [self.libraries / name / LIBRARIES[name] for name in ("system", "cudart", "cufile")]
        return env | {"LD_PRELOAD": ":".join(map(str, preloaded))}

    def counts(self):
        """What the fakes have counted since the last call. Nothing may have leaked."""
        counts = collections.Counter()
        for name, value in map(str.split, self.log.read_text().splitlines() if self.log.exists() else []):
            counts[name] += int(value)
        self.log.unlink(missing_ok=True)
        assert not {name: count for name, count in counts.items() if name.startswith("live") and count}
        return counts


class RealMachine:
    """`gds_problem` says why cuFile does not work here, if it does not. A test that asks for it is then skipped."""

    def __init__(self, gds_problem):
        self.gds_problem = gds_problem

    def env(self, *faults, **more):
        if more.get("MEGA_BACKEND") == "gds" and self.gds_problem:
            pytest.skip(self.gds_problem)
        return {name: str(value) for name, value in more.items()}

    env_for_pytorch = env

    def counts(self):
        return None


def on_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def in_memory(path):
    """How many of the file's bytes are in the page cache."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def evict(*folders):
    """Takes the files out of the page cache."""
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
