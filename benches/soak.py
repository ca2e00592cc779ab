#!/usr/bin/env python3
"""Eight processes on one small cache, with random kills, a faulty store, and models being replaced.

Fails on a wrong byte, a mixture of versions, a hang, a crash, an error that the faults do not explain, disk use over
the limit, or a leak. The seed fixes each process's choices, but not how they interleave.
"""

import argparse
import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import mega_loader
import numpy as np
from harness import isolate
from safetensors.numpy import save_file
from servers.simstore import SimStore
from support.models import disk_use, shard_name

WORKERS, SURVIVORS = 8, 2
LIMIT, MARGIN = 48_000_000, 1.05
# Seconds that one operation may take, and that a slow machine may add to the run to reach the least counts.
DEADLINE, OVERTIME = 90, 150
# How far a survivor's floor may rise from the second quarter of its operations to the last.
GROWTH = {"descriptors": 4, "threads": 32, "MB": 32}
# The thread pools grow now and then, up to their bounds, and each thread's heap keeps about one block.
MB_A_THREAD = 5
FAULTS = {"error_rate": 0.03, "cut_rate": 0.03, "stall_rate": 0.003, "stall_s": 3, "slow_rate": 0.02, "slow_mbps": 10}
SETTINGS = {"MEGA_CACHE_LIMIT": str(LIMIT), "MEGA_STALL_TIMEOUT": "1", "MEGA_RETRY_TIMEOUT": "10"}
STORE_ERRORS = {"changed", "corrupt", "throttled", "unreachable"}

Hashes = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Model:
    """With a manifest it has shards and a config. Without, it is one file, since no reader could tell a mixture."""

    name: str
    size: int
    shards: int = 0

    @property
    def url(self) -> str:
        return f"s3://{self.name}/model/"


MODELS = [Model(f"plain-{n}", size * 1_000_000) for n, size in enumerate([1, 2, 3, 5, 6, 9, 13])]
MODELS += [Model(f"pushed-{n}", size * 1_000_000, 2 + n % 2) for n, size in enumerate([1, 2, 4, 6, 9, 10, 14])]
TOO_LARGE = Model("too-large", LIMIT + 3_000_000, 3)


def choose(rng: random.Random) -> Model:
    return TOO_LARGE if rng.random() < 0.01 else rng.choice(MODELS)


def hash_all(items: Iterable[tuple[str, Any]]) -> Hashes:
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in items}


def load_hashes(url: str, endpoint_url: str) -> Hashes:
    return hash_all(mega_loader.load_state_dict(url, framework="numpy", endpoint_url=endpoint_url).items())


def publish(work: Path, model: Model, version: int) -> None:
    """Half of each file's tensors are new in each version. Its hashes are on record before any reader can meet it."""
    draft, place = work / "draft", work / "store" / model.name / "model"
    draft.mkdir()
    place.mkdir(parents=True, exist_ok=True)
    names = [shard_name(n + 1, model.shards) for n in range(model.shards)] or ["model.safetensors"]
    tensors, weight_map = {}, {}
    for shard, name in enumerate(names):
        arrays = {}
        for n in range(4):
            rng = np.random.default_rng([*model.name.encode(), shard, n, version * (n % 2)])
            arrays[f"layers.{shard}.w{n}"] = rng.integers(1 << 63, size=model.size // len(names) // 32)
        save_file(arrays, draft / name)
        tensors |= hash_all(arrays.items())
        weight_map |= dict.fromkeys(arrays, name)
    if model.shards:
        (draft / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (draft / "config.json").write_text(json.dumps({"version": version}))
    files = hash_all((path.name, path.read_bytes()) for path in draft.iterdir())
    with open(work / f"{model.name}.versions", "a") as versions:
        versions.write(json.dumps({"tensors": tensors, "files": files}) + "\n")
    if model.shards:
        mega_loader.push(draft, place)
        for name in files:
            (draft / name).unlink()
    else:
        os.replace(draft / names[0], place / names[0])
    draft.rmdir()


def versions(work: Path, model: Model, part: str) -> Iterator[Hashes]:
    """The latest comes first. A line that is still being written has not been published."""
    lines = (work / f"{model.name}.versions").read_text().split("\n")[:-1]
    return (json.loads(line)[part] for line in reversed(lines))


class Worker:
    """Each operation returns its outcome, and fails an assertion for anything wrong."""

    def __init__(self, work: Path, seed: str, plain_store: str, flipping_store: str) -> None:
        self.work, self.rng, self.stores = work, random.Random(seed), (plain_store, flipping_store)
        self.borrowed: tuple[dict[str, Any], Hashes] | None = None

    def store(self, model: Model) -> dict[str, Any]:
        return {"endpoint_url": self.stores[bool(model.shards)]}

    def check(self, model: Model, found: Hashes, part: str = "tensors", whole: bool = True) -> None:
        for version in versions(self.work, model, part):
            if found == version or (not whole and found.items() <= version.items()):
                return
        raise AssertionError(f"wrong bytes, or a mixture, in the {part} of {model.url}: {found}")

    def load(self, model: Model) -> str:
        self.check(model, load_hashes(model.url, **self.store(model)))
        return "exact"

    def borrow(self, model: Model) -> str:
        state = mega_loader.load_state_dict(model.url, framework="numpy", borrow=True, **self.store(model))
        self.borrowed = state, hash_all(state.items())
        self.check(model, self.borrowed[1])
        return "exact"

    def give_back(self) -> None:
        if self.borrowed:
            assert hash_all(self.borrowed[0].items()) == self.borrowed[1], "borrowed tensors have changed"
            self.borrowed = None

    def iterate(self, model: Model) -> str:
        """Sometimes drops the iterator half way."""
        found, count = {}, self.rng.choice([None, None, None, 2])
        try:
            tensors = mega_loader.iter_tensors(model.url, framework="numpy", **self.store(model))
            for item in itertools.islice(tensors, count):
                found |= hash_all([item])
        finally:
            self.check(model, found, whole=False)
        self.check(model, found, whole=not count)
        return "exact"

    def prefetch(self, model: Model) -> str:
        folder, found = mega_loader.prefetch(model.url, **self.store(model)), {}
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            # While it is open, no later folder can have its inode.
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            with contextlib.suppress(FileNotFoundError):
                for name in set(os.listdir(handle)) - {"mega.manifest.json"}:
                    found |= hash_all([(name, Path(f"/proc/self/fd/{handle}/{name}").read_bytes())])
            self.check(model, found, "files", whole=False)
            if os.path.samestat(os.fstat(handle), folder.stat()):
                self.check(model, found, "files")
                return "exact"
        return "evicted since"

    def command(self, model: Model) -> str:
        cache, pinnable = mega_loader.cache, self.rng.choice([MODELS[1], MODELS[-5]])
        commands = [
            cache.ls,
            cache.metrics,
            cache.verify,
            cache.prune,
            lambda: cache.prune(to=str(LIMIT // 2)),
            lambda: cache.rm(model.url),
            lambda: cache.rm(model.url, force=True),
            lambda: cache.pin(pinnable.url),
            lambda: cache.unpin(pinnable.url),
        ]
        result = self.rng.choice(commands)()
        if isinstance(result, dict):
            assert not result.get("damaged"), result
            self.tell(removed=len(result.get("removed", ())))
        return "done"

    def tell(self, **event: object) -> None:
        with open(self.work / "events", "a") as events:
            events.write(json.dumps({"pid": os.getpid(), **event}) + "\n")

    def run(self) -> None:
        warnings.simplefilter("ignore", mega_loader.MegaWarning)
        shares = {self.load: 8, self.borrow: 3, self.iterate: 3, self.prefetch: 4, self.command: 1}
        explained = {"prefetch": STORE_ERRORS | {"no_space", "conflict"}, "command": {"not_found", "conflict"}}
        parent = os.getppid()
        while not (self.work / "stop").exists() and os.getppid() == parent:
            (operation,), model = self.rng.choices(list(shares), list(shares.values())), choose(self.rng)
            name = operation.__name__
            self.tell(began=f"{name} of {model.url}")
            if operation == self.borrow or self.rng.random() < 0.5:
                self.give_back()
            try:
                outcome = operation(model)
            except mega_loader.MegaError as error:
                if error.kind not in explained.get(name, STORE_ERRORS):
                    raise
                outcome = error.kind
            self.tell(operation=name, outcome=outcome, usage=usage())


def usage() -> dict[str, int]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    descriptors, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    return {"descriptors": descriptors, "threads": threads, "MB": resident // 1_000_000}


class QuietStore(SimStore):
    def handle_error(self, *_: object) -> None:
        """A listing that trips over a file being replaced is one more fault."""


@dataclasses.dataclass
class Child:
    process: subprocess.Popen[bytes]
    since: float
    doing: str = ""
    usage: list[dict[str, int]] = dataclasses.field(default_factory=list)

    def floors(self) -> dict[str, tuple[int, ...]]:
        """The least that it used in the second quarter of its operations, and in the last."""
        quarter = len(self.usage) // 4
        parts = self.usage[quarter : 2 * quarter], self.usage[3 * quarter :]
        return {name: tuple(min((sample[name] for sample in part), default=0) for part in parts) for name in GROWTH}


class Supervisor:
    def __init__(self, work: Path, seed: int, stores: list[SimStore]) -> None:
        self.work, self.rng, self.stores = work, random.Random(seed), stores
        self.children: list[Child] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.outcomes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.peak, self.longest, self.read_to = 0, 0.0, 0

    def start(self) -> Child:
        command = [sys.executable, __file__, "--worker", self.work, str(self.rng.random())]
        return Child(subprocess.Popen([*command, *(store.url for store in self.stores)]), time.monotonic())

    def listen(self) -> None:
        with open(self.work / "events", "rb") as events:
            events.seek(self.read_to)
            *lines, rest = events.read().split(b"\n")
            self.read_to = events.tell() - len(rest)
        children, now = {child.process.pid: child for child in self.children}, time.monotonic()
        for line in lines:
            # A kill can cut a line short, and the next one then follows it.
            event = json.loads(line[line.rindex(b'{"pid"') :])
            self.counts["removed by commands"] += event.get("removed", 0)
            if "outcome" in event:
                self.outcomes[event["operation"]][event["outcome"]] += 1
            if child := children.get(event["pid"]):
                child.doing, child.since = event.get("began", child.doing), now
                child.usage += [event["usage"]] if "usage" in event else []

    def watch(self) -> None:
        time.sleep(0.05)
        self.listen()
        for child in self.children:
            status = child.process.poll()
            if status is None:
                self.longest = max(self.longest, time.monotonic() - child.since)
                assert self.longest < DEADLINE, f"a worker hangs in its {child.doing or 'start'}"
            else:
                assert status == 0 and (self.work / "stop").exists(), f"a worker ended with {status}: {child.doing}"
        # A walk can count both a model that goes and the one that takes its place.
        if disk_use(self.work / "cache") > self.peak:
            with self.paused():
                self.peak = max(self.peak, disk_use(self.work / "cache"))
                assert self.peak <= LIMIT * MARGIN, f"the cache takes {self.peak} bytes, and its limit is {LIMIT}"

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        running = [child.process.pid for child in self.children if child.process.poll() is None]
        for pid in running:
            os.kill(pid, signal.SIGSTOP)
        for pid in running:
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        for pid in running:
            os.kill(pid, signal.SIGCONT)

    def kill_one(self) -> None:
        """One that is slow is spared, so that a hang can show."""
        number = self.rng.randrange(SURVIVORS, WORKERS)
        child = self.children[number]
        if child.doing and time.monotonic() - child.since < 5:
            child.process.kill()
            assert child.process.wait() == -signal.SIGKILL, f"a worker ended by itself: {child.doing}"
            self.children[number] = self.start()
            self.counts["kills"] += 1

    def replace_one(self) -> None:
        self.counts["replacements"] += 1
        publish(self.work, choose(self.rng), self.counts["replacements"])

    def shortfall(self, seconds: float) -> dict[str, int]:
        """The counts that are too low for the run to mean anything."""
        metrics = dict(line.split() for line in mega_loader.cache.metrics().splitlines() if line.startswith("mega_"))
        self.counts["evictions"] = int(metrics["mega_cache_evictions_total"]) - self.counts["removed by commands"]
        found = {name: self.outcomes[name]["exact"] for name in ("load", "borrow", "iterate", "prefetch")}
        found |= {name: self.counts[name] for name in ("evictions", "kills", "replacements")}
        least = dict.fromkeys(found, seconds / 3) | {"load": seconds * 2, "survivors' operations": 60}
        found["survivors' operations"] = min(len(child.usage) for child in self.children[:SURVIVORS])
        return {name: count for name, count in found.items() if count < least[name]}

    def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        due = {self.kill_one: 0.0, self.replace_one: 0.0}
        self.children += (self.start() for _ in range(WORKERS))
        while time.monotonic() < end or (self.shortfall(seconds) and time.monotonic() < end + OVERTIME):
            self.watch()
            for event in due:
                if time.monotonic() > due[event]:
                    event()
                    due[event] = time.monotonic() + self.rng.expovariate(1.5)
        (self.work / "stop").touch()
        while any(child.process.returncode is None for child in self.children):
            self.watch()
        self.listen()
        assert not (short := self.shortfall(seconds)), f"too few to mean anything: {short}"
        for child in self.children[:SURVIVORS]:
            floors = child.floors()
            threads = max(sample["threads"] for sample in child.usage) - floors["threads"][0]
            allowed = GROWTH | {"MB": GROWTH["MB"] + MB_A_THREAD * threads}
            for name, (before, after) in floors.items():
                assert after - before <= allowed[name], f"a worker's {name} grew from {before} to {after}"

    def check_at_rest(self) -> None:
        """With the faults over, every model loads in its latest version."""
        for store in self.stores:
            store.config = type(store.config)()
        # A process seals files after its load has returned, so it must end before the cache can be deleted.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as loader:
            for model in MODELS:
                found = loader.submit(load_hashes, model.url, self.stores[bool(model.shards)].url).result()
                assert found == next(versions(self.work, model, "tensors")), f"{model.url} is stale"

    def report(self) -> None:
        faults = sum((store.stats for store in self.stores), collections.Counter())
        for name, counts in [*sorted(self.outcomes.items()), ("events", self.counts), ("store", faults)]:
            print(f"{name:10}", ", ".join(f"{count} {what}" for what, count in counts.most_common()))
        print(f"{'disk':10} at most {self.peak} bytes, {self.peak / LIMIT:.1%} of the limit")
        print(f"{'longest':10} {self.longest:.1f} s for one operation")
        for child in self.children[:SURVIVORS]:
            print(
                f"{'survivor':10}", ", ".join(f"{was} to {now} {name}" for name, (was, now) in child.floors().items())
            )


def soak(work: Path, seconds: float, seed: int) -> None:
    isolate(work)
    (work / "events").touch()
    with (
        QuietStore(work / "store", seed=seed, **FAULTS) as plain,
        QuietStore(work / "store", seed=seed + 1, flip_rate=0.03, **FAULTS) as flipping,
    ):
        os.environ.update(plain.s3_env() | SETTINGS, MEGA_CACHE_DIR=str(work / "cache"), OPENBLAS_NUM_THREADS="1")
        for model in [*MODELS, TOO_LARGE]:
            publish(work, model, 0)
        supervisor = Supervisor(work, seed, [plain, flipping])
        try:
            supervisor.run(seconds)
            supervisor.check_at_rest()
        finally:
            for child in supervisor.children:
                child.process.kill()
                child.process.wait()
            supervisor.report()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--work", type=Path, help="where to put the models and the cache")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        Worker(Path(arguments.worker[0]), *arguments.worker[1:]).run()
    else:
        print(f"{'seed':10} {arguments.seed}", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            soak(Path(folder).absolute(), arguments.seconds, arguments.seed)
        print("passed")
