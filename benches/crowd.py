#!/usr/bin/env python3
"""A warm start, and a cold load that has to evict, with one model cached and with many."""

import argparse
import json
import os
import random
import statistics
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mega_loader
from harness import MEGA, isolate
from servers.simstore import SimStore

SIZE = 100_000


def publish(work: Path, name: str) -> str:
    """Each model has a bucket of its own, since the store walks the whole bucket for a listing."""
    header = json.dumps({"weight": {"dtype": "U8", "shape": [SIZE], "data_offsets": [0, SIZE]}}).encode()
    folder = work / "store" / name / "model"
    folder.mkdir(parents=True)
    data = struct.pack("<Q", len(header)) + header + random.Random(name).randbytes(SIZE)
    (folder / "model.safetensors").write_bytes(data)
    return f"s3://{name}/model/"


def mega(cache: Path, *arguments: str, **env: str) -> tuple[float, dict[str, Any]]:
    """Seconds, and the JSON."""
    env = os.environ | env | {"MEGA_CACHE_DIR": str(cache)}
    began = time.perf_counter()
    done = subprocess.run([MEGA, *arguments, "--json"], env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return seconds, json.loads(done.stdout)


def compare(what: str, caches: dict[int, Path], runs: int, measure: Callable[[Path, int], float]) -> None:
    times: dict[int, list[float]] = {count: [] for count in caches}
    for run in range(runs):
        for count in sorted(caches, reverse=bool(run % 2)):
            times[count].append(1000 * measure(caches[count], run))
    medians = [statistics.median(values) for values in times.values()]
    figures = (f"{statistics.median(ms):.1f} ms (worst {max(ms):.1f}) with {count}" for count, ms in times.items())
    print(f"{what:21} {', '.join(figures)}: {medians[1] / medians[0]:.2f} times")


def crowd(work: Path, models: int, runs: int) -> None:
    caches = {1: work / "alone", models: work / "crowded"}
    urls = [publish(work, f"model-{number}") for number in range(models)]
    began = time.perf_counter()
    for count, cache in caches.items():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda url, cache=cache: mega_loader.prefetch(url, cache_dir=cache), urls[:count]))
    print(f"filled in {time.perf_counter() - began:.0f} s")
    os.sync()

    # Each cache is full: it has room for half a model more.
    listed = {cache: mega(cache, "cache", "ls")[1] for cache in caches.values()}
    assert [len(listing["models"]) for listing in listed.values()] == list(caches)
    limits = {cache: str(listing["used"] + SIZE // 2) for cache, listing in listed.items()}

    def warm(cache: Path, run: int) -> float:
        seconds, result = mega(cache, "load", urls[0], MEGA_CACHE_LIMIT=limits[cache])
        assert result["stats"]["bytes_fetched"] == 0
        return seconds

    def evicting(cache: Path, run: int) -> float:
        return mega(cache, "load", publish(work, f"new-{cache.name}-{run}"), MEGA_CACHE_LIMIT=limits[cache])[0]

    compare("warm start", caches, runs, warm)
    compare("cold load that evicts", caches, runs, evicting)
    evicted = [count + runs - len(mega(cache, "cache", "ls")[1]["models"]) for count, cache in caches.items()]
    print(f"{runs} cold loads evicted {evicted[0]} and {evicted[1]} models")
    assert all(evicted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=int, nargs="?", default=10_000, help="how many are many; at least 2")
    parser.add_argument("--runs", type=int, default=101)
    parser.add_argument("--work", type=Path, help="where to put the models and the caches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder, SimStore(Path(folder) / "store") as store:
        isolate(Path(folder).absolute())
        os.environ.update(store.s3_env())
        crowd(Path(folder).absolute(), arguments.models, arguments.runs)
