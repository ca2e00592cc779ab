#!/usr/bin/env python3
"""What three nodes take from a store of 100 MB/s, and for how long: each alone, through Ray, and as Gloo ranks.

All nodes share this machine's cores and disk. Times include starting the command or the actors, but not the cluster or
the ranks. Ray's CPU time is that of all its processes while a node joins, less that of a call with nothing to move.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mega_loader.ray
import psutil
from harness import MEGA, isolate
from make_model import make_model
from race import touch_memory
from servers.cluster import Cluster
from servers.simstore import S3_LIKE, SimStore

URL = "s3://models/llama/"
NODES = 3
# Twice what an exchange may use, so that the peak is not the store's own limit.
OBJECT_STORE = 1 << 30
Figures = dict[str, float]


@contextlib.contextmanager
def measured(store: SimStore) -> Iterator[Figures]:
    figures: Figures = {}
    os.sync()
    store.stats.clear()
    began = time.perf_counter()
    yield figures
    figures.setdefault("seconds", time.perf_counter() - began)
    figures["store_bytes"] = store.stats["body_bytes"]


def alone(store: SimStore, folder: Path) -> Figures:
    with measured(store) as figures:
        envs = [os.environ | {"MEGA_CACHE_DIR": str(folder / str(node))} for node in range(NODES)]
        command = [MEGA, "prefetch", "--quiet", URL]
        processes = [subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) for env in envs]
        assert [process.wait() for process in processes] == [0] * NODES
    return figures


class Usage(threading.Thread):
    """Samples this process's descendants, since an actor's figures go with it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done, self.actor_rss, self.actor_private = threading.Event(), 0, 0
        self.cpu: dict[psutil.Process, float] = {}
        self.sample()
        self.cpu_before = sum(self.cpu.values())

    def run(self) -> None:
        while not self.done.wait(0.05):
            self.sample()

    def sample(self) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess), process.oneshot():
                self.cpu[process] = sum(process.cpu_times()[:2])
                if process.name().startswith("ray::"):
                    memory = process.memory_info()
                    self.actor_rss = max(self.actor_rss, memory.rss)
                    self.actor_private = max(self.actor_private, memory.rss - memory.shared)

    def finish(self) -> Figures:
        self.done.set()
        self.join()
        self.sample()
        cpu = sum(self.cpu.values()) - self.cpu_before
        return {"cpu_seconds": cpu, "actor_rss": self.actor_rss, "actor_private": self.actor_private}


def object_store_peak(raylet: int) -> int:
    """The pages of a node's object store that were ever written. Ray reuses them, and gives none back."""
    for path in Path(f"/proc/{raylet}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.readlink().name.startswith("plasma"):
                return 512 * path.stat().st_blocks
    raise LookupError("the raylet has no object store open")


def ray_prefetch(store: SimStore, cluster: Cluster) -> Figures:
    touch_memory(3 << 30)
    usage = Usage()
    with measured(store) as figures:
        usage.start()
        reports = mega_loader.ray.prefetch(URL)
    assert [report["error"] for report in reports] == [None] * len(cluster.nodes), reports
    figures["bytes_received"] = sum(report["bytes_received"] for report in reports)
    return figures | usage.finish()


def through_ray(store: SimStore, folder: Path) -> dict[str, Figures]:
    with Cluster(folder, {}, OBJECT_STORE) as cluster:
        for _ in range(NODES):
            cluster.add_node()
        cluster.connect()
        cold = ray_prefetch(store, cluster)
        cold["object_store"] = max(object_store_peak(node.raylet) for node in cluster.nodes)
        fourth = cluster.add_node()
        joining = ray_prefetch(store, cluster)
        joining["object_store"] = object_store_peak(fourth.raylet)
        warm = ray_prefetch(store, cluster)
    joining["cpu_seconds_per_gb"] = (joining["cpu_seconds"] - warm["cpu_seconds"]) / (joining["bytes_received"] / 1e9)
    return {"ray": cold, "ray, a fourth joins": joining, "ray, all four warm": warm}


def load_as_rank(rank: int, folder: Path, shared: bool) -> float:
    """Seconds until every rank has every tensor."""
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=NODES)
    dist.barrier()
    began = time.perf_counter()
    with mega_loader.mega_open(URL, cache_dir=folder / str(rank), pg=dist.group.WORLD if shared else None) as model:
        tensors = [model.get_tensor(name) for name in model.keys()]  # noqa: SIM118
    dist.barrier()
    seconds = time.perf_counter() - began
    del tensors
    dist.destroy_process_group()
    return seconds


def as_ranks(store: SimStore, folder: Path, shared: bool) -> Figures:
    folder.mkdir(parents=True)
    with measured(store) as figures, ProcessPoolExecutor(NODES, multiprocessing.get_context("spawn")) as pool:
        figures["seconds"] = max(pool.map(load_as_rank, range(NODES), [folder] * NODES, [shared] * NODES))
    return figures


def run_all(store: SimStore, folder: Path) -> dict[str, Figures]:
    results = {
        "mega prefetch on each": alone(store, folder / "alone"),
        **through_ray(store, folder / "ray"),
        "ranks with pg": as_ranks(store, folder / "together", shared=True),
        "ranks without pg": as_ranks(store, folder / "apart", shared=False),
    }
    shutil.rmtree(folder)
    return results


def show(size: int, medians: dict[str, Figures]) -> None:
    print(f"{size / 1e6:.0f} MB, {NODES} nodes")
    for name, figures in medians.items():
        taken = figures["store_bytes"]
        line = f"{name:22}{figures['seconds']:6.2f} s {taken / 1e6:8.1f} MB from the store ({taken / size:.3f} times)"
        if "object_store" in figures:
            mib = {key: f"{value / (1 << 20):.0f} MiB" for key, value in figures.items()}
            line += f"; object store {mib['object_store']}, actor {mib['actor_rss']} ({mib['actor_private']} private)"
        if "cpu_seconds_per_gb" in figures:
            line += f"; {figures['cpu_seconds_per_gb']:.1f} CPU-s per GB received"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, help="where to put the model and the caches")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--layers", type=int, default=21, help="of 22 MB each, beside 33 MB of embeddings")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as temporary:
        work = Path(temporary).absolute()
        isolate(work)
        size = make_model(work / "store/models/llama", arguments.layers, hidden=1024, vocab=8000, shard_mb=150)
        with SimStore(work / "store", link_mbps=100, **S3_LIKE) as store:
            os.environ.update(store.s3_env(), GLOO_SOCKET_IFNAME="lo")
            runs = [run_all(store, work / "run") for _ in range(arguments.runs)]
    medians = {
        name: {key: statistics.median(run[name][key] for run in runs) for key in figures}
        for name, figures in runs[0].items()
    }
    if arguments.json:
        print(json.dumps({"model_bytes": size, "nodes": NODES, "runs": arguments.runs, "medians": medians}, indent=2))
    else:
        show(size, medians)


if __name__ == "__main__":
    main()
