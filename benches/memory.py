#!/usr/bin/env python3
"""Time and peak resident memory of `mega prefetch` beside `s5cmd cp`, at 4 GB and at 20 GB, as JSON.

The larger model is a pipeline whose five components are hard links to the smaller. So the store serves both from the
page cache, and does not compete for the disk. The sizes take turns, but the tools do not: otherwise each of mega's
small runs, and none of its large ones, would follow 20 GB that s5cmd has left the disk to deal with.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, MEGA, measure
from servers.simstore import S3_LIKE, SimStore

# A disk may slow under a long write. `dd` shows that, and the link hides it while it is the slower of the two. "In a
# row" asks the same of the disk at both sizes: its small runs are five, one straight after another.
SERIES = ["mega", "dd", "mega, link", "mega, in a row", "mega, keeping pages", "s5cmd"]


def compare(work: Path, runs: int) -> dict[str, dict[str, list[float]]]:
    small, large, scratch = work / "store/models/4", work / "store/models/20", work / "scratch"
    subprocess.run(
        [sys.executable, HERE / "make_model.py", small, "--layers=42"], check=True, stdout=subprocess.DEVNULL
    )
    components = {f"part{number}": ["transformers", "LlamaModel"] for number in range(5)}
    for name in components:
        shutil.copytree(small, large / name, copy_function=os.link)
    (large / "model_index.json").write_text(json.dumps(components))
    results: dict[str, dict[str, list[float]]] = {}
    with SimStore(work / "store", **S3_LIKE) as fast, SimStore(work / "store", **S3_LIKE, link_mbps=625) as slow:
        mega = [MEGA, "prefetch", "--quiet"]
        s5cmd = ["s5cmd", "--endpoint-url", fast.url, "cp", "-c", "16", "-p", "16"]
        dd = ["dd", "if=/dev/zero", "bs=4M", "iflag=count_bytes", "oflag=direct", "conv=fsync", "status=none"]
        for name, model in itertools.product(SERIES, [small, large] * runs):
            url, is_repeated = f"s3://models/{model.name}/", name == "mega, in a row" and model == small
            urls = [f"s3://models/{large.name}/{part}/" for part in components] if is_repeated else [url]
            size = sum(path.stat().st_size for path in model.rglob("*.safetensors")) * len(urls)
            store, commands = {
                "mega": (fast, [[*mega, url]]),
                "dd": (fast, [[*dd, f"count={size}", f"of={scratch}/zeros.safetensors"]]),
                "mega, link": (slow, [[*mega, url]]),
                "mega, in a row": (fast, [[*mega, each] for each in urls]),
                "mega, keeping pages": (fast, [[*mega, "--direct-io", "off", url]]),
                "s5cmd": (fast, [[*s5cmd, url + "*", f"{scratch}/"]]),
            }[name]
            subprocess.run(["cat", *small.iterdir()], check=True, stdout=subprocess.DEVNULL)
            scratch.mkdir()
            os.sync()
            env = store.s3_env() | {"MEGA_CACHE_DIR": str(scratch)}
            seconds, peaks = zip(*(measure(command, env) for command in commands), strict=True)
            if sum(path.stat().st_size for path in scratch.rglob("*.safetensors")) != size:
                sys.exit(f"{name} did not bring the whole model")
            shutil.rmtree(scratch)
            row = results.setdefault(f"{name}, {model.name} GB", {"seconds_per_gb": [], "peak_mib": []})
            row["seconds_per_gb"].append(sum(seconds) / size * 1e9)
            row["peak_mib"].append(max(peaks))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="where to put the models")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        print(json.dumps(compare(Path(work).absolute(), arguments.runs)))
