#!/usr/bin/env python3
"""How opening a model grows with its tensors and shards, and the peak memory of converting a 20 GB model."""

import argparse
import json
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, MEGA, measure
from servers.simstore import S3_LIKE, SimStore


def write_many(folder: Path, shards: int, tensors: int = 500) -> None:
    folder.mkdir(parents=True)
    weight_map = {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        header = {
            f"model.layers.{shard}.mlp.experts.{n}.weight": {"dtype": "U8", "shape": [n + 1], "data_offsets": ends}
            for n in range(tensors)
            for ends in [[n * (n + 1) // 2, (n + 1) * (n + 2) // 2]]
        }
        text = json.dumps(header).encode()
        with open(folder / name, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + tensors * (tensors + 1) // 2)
        weight_map |= dict.fromkeys(header, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def opening(work: Path) -> None:
    for shards in (20, 200):
        write_many(work / f"store/models/{shards}", shards)
    with SimStore(work / "store", **S3_LIKE) as store:
        for name, root in [("local", f"{work}/store"), ("S3, cold", "s3:/")]:
            medians = []
            for shards in (20, 200):
                command, times = [MEGA, "inspect", "--json", f"{root}/models/{shards}"], []
                for _ in range(5):
                    times.append(measure(command, store.s3_env() | {"MEGA_CACHE_DIR": str(work / "cache")})[0])
                    shutil.rmtree(work / "cache", ignore_errors=True)
                medians.append(statistics.median(times))
            print(f"{name:9} {medians[0]:.3f} s, then {medians[1]:.3f} s: {medians[1] / medians[0]:.1f} times")


def converting(work: Path) -> None:
    # The embedding and the head have 2 GB each, so that no tensor can be held whole.
    shape = ["--layers=182", "--vocab=500000", "--shard-mb=5000"]
    subprocess.run([sys.executable, HERE / "make_model.py", work / "model", *shape], check=True)
    for options in (["--format=mega"], ["--format=mega", "--compress"], ["--format=safetensors"]):
        seconds, peak = measure([MEGA, "convert", "--quiet", *options, f"{work}/model", f"{work}/out"], {})
        shutil.rmtree(work / "out")
        print(f"{' '.join(options):26} {peak:6.0f} MiB  {seconds:6.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["open", "convert"])
    parser.add_argument("--work", type=Path, help="where to put the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        {"open": opening, "convert": converting}[arguments.what](Path(folder).absolute())
