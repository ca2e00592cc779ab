#!/usr/bin/env python3
"""Peak resident memory and time of `mega prefetch` beside `s5cmd cp`, for a 2 GB and a 20 GB model."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from simstore import S3_LIKE, SimStore

HERE = Path(__file__).parent
MEGA = HERE.parent / "target/release/mega"
URL = "s3://models/llama/"


def measure(command: list[str], env: dict[str, str]) -> tuple[float, float]:
    """Seconds and peak MiB. The kernel counts this process's own peak as the child's least, so it must stay small."""
    began = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def compare(work: Path, layers: int) -> None:
    model, scratch = work / "store/models/llama", work / "scratch"
    subprocess.run([sys.executable, HERE / "make_model.py", model, f"--layers={layers}"], check=True)
    with SimStore(work / "store", **S3_LIKE) as store:
        env = store.s3_env() | {"MEGA_CACHE_DIR": str(scratch)}
        s5cmd = ["s5cmd", "--endpoint-url", store.url, "cp", "-c", "16", "-p", "16", URL + "*", f"{scratch}/"]
        peaks = []
        for name, command in [("mega", [str(MEGA), "prefetch", "--quiet", URL]), ("s5cmd", s5cmd)]:
            os.sync()
            seconds, peak = measure(command, env)
            shutil.rmtree(scratch)
            print(f"{name:8} {peak:6.0f} MiB  {seconds:6.1f} s")
            peaks.append(peak)
        print(f"mega / s5cmd: {peaks[0] / peaks[1]:.2f} times the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="where to put the models")
    folder = parser.parse_args().work
    for layers in (20, 224):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            compare(Path(work), layers)
