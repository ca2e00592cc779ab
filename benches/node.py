#!/usr/bin/env python3
"""How often several processes that stream one model read it from the disk, and how long they take, as JSON.

The model is in mega's cache, and not in the page cache. The processes have imported their packages when they are told
to start, and know nothing of each other.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.machine import evict
from support.models import size_of, write_model

READER = """
import sys, numpy, mega_loader

def read_from_disk():
    return int(dict(line.split(": ") for line in open("/proc/self/io"))["read_bytes"])

print(flush=True)
input()
before = read_from_disk()
for _ in mega_loader.iter_tensors(sys.argv[1], framework="numpy"):
    pass
print(read_from_disk() - before, flush=True)
"""


def stream(model, count, gap=0.0, direct_io="auto"):
    """Starts `count` processes, `gap` seconds apart."""
    evict(Path(os.environ["MEGA_CACHE_DIR"]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"MEGA_DIRECT_IO": direct_io}
    processes = [subprocess.Popen([sys.executable, "-c", READER, model], env=env, **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    began = time.monotonic()
    for process in processes:
        print(file=process.stdin, flush=True)
        time.sleep(gap)
    read = sum(int(process.stdout.readline()) for process in processes)
    seconds = time.monotonic() - began
    for process in processes:
        process.communicate()
    return {"disk_reads": round(read / size_of(model), 3), "seconds": round(seconds, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.work and args.work.absolute()) as folder:
        model = Path(folder, "model")
        write_model(model, shards=4, tensors=16, size=32 << 20)
        os.environ.update(MEGA_CACHE_DIR=f"{folder}/cache", MEGA_CACHE_LOCAL="1")
        subprocess.run([sys.executable, "-m", "mega_loader", "prefetch", model], check=True, capture_output=True)
        cases = {
            "one": {"count": 1},
            "one, through the page cache": {"count": 1, "direct_io": "off"},
            "four": {"count": 4},
            "four, 0.1 s apart": {"count": 4, "gap": 0.1},
            "four, each with direct I/O": {"count": 4, "direct_io": "on"},
        }
        for name, case in cases.items():
            print(json.dumps({"case": name, "runs": [stream(model, **case) for _ in range(args.runs)]}), flush=True)


if __name__ == "__main__":
    main()
