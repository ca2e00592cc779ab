#!/usr/bin/env python3
"""A cached model of 200,000 tensors of 1 kB: reading 2,000 of them at random, and the memory that all of them take.

Each run is a new process. safetensors reads the same file, and checks nothing.
"""

import argparse
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import isolate
from servers.simstore import S3_LIKE, SimStore

TENSORS = 200_000
SIZE = 1024
URL = "s3://models/many/"
PREFETCH = "import mega_loader; mega_loader.prefetch(URL)"
READ = """
import random, time, torch
from mega_loader import mega_open
from safetensors import safe_open
def bytes_read():
    return int(open("/proc/self/io").read().split()[1])
with {opened} as model:
    names = random.Random(0).sample(sorted(model.keys()), 2000)
    before, began = bytes_read(), time.perf_counter()
    tensors = [model.get_tensor(name) for name in names]
    total = int(torch.stack(tensors).view(torch.uint8).sum())
    print(time.perf_counter() - began, (bytes_read() - before) / 1e6, total)
"""
LOAD = """
import torch
from mega_loader import load_state_dict
from safetensors.torch import load_file
def resident(field):
    return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
before = resident("VmRSS")
tensors = {loaded}
total = sum(int(tensor.view(torch.uint8)[0, 0]) for tensor in tensors.values())
print(*((resident(field) - before) / len(tensors) - SIZE for field in ("VmHWM", "VmRSS")), total)
"""


def write_model(path: Path) -> None:
    header = {
        f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight": {
            "dtype": "BF16",
            "shape": [16, SIZE // 32],
            "data_offsets": [n * SIZE, (n + 1) * SIZE],
        }
        for n in range(TENSORS)
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + os.urandom(TENSORS * SIZE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="where to put the model and the cache")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        work = Path(folder).absolute()
        isolate(work)
        path = work / "store/models/many/model.safetensors"
        write_model(path)
        with SimStore(work / "store", **S3_LIKE) as store:

            def run(code: str) -> list[float]:
                command = [sys.executable, "-c", f"URL, PATH, SIZE = {URL, str(path), SIZE}\n{code}"]
                output = subprocess.run(command, env=os.environ | store.s3_env(), check=True, stdout=subprocess.PIPE)
                return [float(word) for word in output.stdout.split()]

            def compare(words: str, **codes: str) -> None:
                runs = [{name: run(code) for name, code in codes.items()} for _ in range(arguments.runs)]
                if len({figures[-1] for one in runs for figures in one.values()}) > 1:
                    sys.exit("the loaders have read different bytes")
                for name in codes:
                    medians = map(statistics.median, zip(*(one[name] for one in runs), strict=True))
                    print(f"{name:12}", words.format(*medians), flush=True)

            run(PREFETCH)
            compare(
                "{:.4f} s for 2,000 tensors, and {:.0f} MB read by system calls",
                mega=READ.format(opened="mega_open(URL)"),
                safetensors=READ.format(opened="safe_open(PATH, 'pt')"),
            )
            compare(
                "{:.0f} bytes beside each tensor's own at the peak, and {:.0f} afterwards",
                mega=LOAD.format(loaded="load_state_dict(URL)"),
                safetensors=LOAD.format(loaded="load_file(PATH)"),
            )


if __name__ == "__main__":
    main()
