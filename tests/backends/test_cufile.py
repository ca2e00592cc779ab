"""Our binding against NVIDIA's own libcufile, on host memory. Without a GPU, it runs in compat mode."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.command import ROOT, load
from support.models import read_digests, write_model

WHEEL = ROOT / "target/tools/cufile"
RESAVE = """
import sys, mega_loader
mega_loader.save_file(mega_loader.load_state_dict(sys.argv[1], framework="numpy"), sys.argv[2])
"""


@pytest.fixture
def in_memory():
    """Without udev's records, libcufile takes files only on tmpfs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize("engine", ["mt", "batch"])
def test_the_real_library_reads_and_writes(machine, in_memory, tmp_path, engine):
    assert list(WHEEL.rglob("libcufile.so.0")), "scripts/test installs NVIDIA's wheel"
    digests = write_model(in_memory / "model", size=1_234_566)
    (tmp_path / "megatensors.json").write_text('{"backend": "gds", "gds": {"max_request_size": "1MiB"}}')
    machine.write("proc/modules", "")
    shutil.rmtree(machine.root / "dev")
    env = machine.env(without=["cuda", "cufile"], VIRTUAL_ENV=WHEEL, MEGA_GDS_ENGINE=engine)
    loaded = load(in_memory / "model", **env)
    assert loaded["tensors"] == digests
    assert {(route["backend"], route["gds_mode"]) for route in loaded["routes"]} == {("gds", "compat")}
    assert not (tmp_path / "cufile.log").exists()

    # PyTorch brings an older libcufile beside the package, which would be found first.
    env["LD_LIBRARY_PATH"] = str(next(WHEEL.rglob("libcufile.so.0")).parent)
    command = [sys.executable, "-c", RESAVE, in_memory / "model", in_memory / "all.safetensors"]
    subprocess.run(command, env=os.environ | env, check=True, timeout=120)
    assert read_digests(in_memory / "all.safetensors") == digests
