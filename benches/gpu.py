#!/usr/bin/env python3
"""Time loads onto a GPU, beside the peers that are installed and the two limits: the disk and a bare pinned copy.

There are two models, one dense and one of many small tensors, and three states: cold from a loopback store, on disk,
and in the page cache. mega reads s3:// through its cache; the peers read the store's own files.

Each run is a new process, whose CUDA context is made before the clock starts. Afterwards, every tensor's dtype, shape
and SHA-256 are compared with the files'. Contenders take turns until time is up, and figures are medians.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import mmap
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import mega_loader
import safetensors.torch
import torch
from make_model import make_model
from support.machine import evict
from support.models import read_digests

COLD, ON_DISK, IN_MEMORY = STATES = ("cold", "on disk", "page cache")
WARM = (ON_DISK, IN_MEMORY)
STEP = 16 << 20
LONGEST_RUN = 60
MODELS = {
    "dense": {"layers": 44},
    "experts": {"layers": 24, "hidden": 1024, "experts": 128},
}
SMALL_MODELS = {
    "dense": {"layers": 2, "hidden": 512, "vocab": 4000, "shard_mb": 12},
    "experts": {"layers": 2, "hidden": 256, "vocab": 4000, "experts": 64, "shard_mb": 4},
}

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class Model:
    folder: Path
    # mega's cache, which has all of the model.
    cache: Path
    digests: dict[str, dict]

    @property
    def url(self) -> str:
        return f"s3://models/{self.folder.name}/"

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.safetensors")))

    @property
    def size(self) -> int:
        return sum(map(os.path.getsize, self.files))


@dataclasses.dataclass
class Run:
    model: Model
    device: str
    cache: Path
    stats: dict = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> dict:
        return {"cache_dir": self.cache, "stats": self.stats}

    def parameters(self) -> Tensors:
        """Empty tensors on the device, as an engine has them before it loads."""
        shapes = {name: digest["shape"] for name, digest in self.model.digests.items()}
        return {name: torch.empty(shape, dtype=torch.bfloat16, device=self.device) for name, shape in shapes.items()}


# Each of these sets a run up, and returns the function to time. That returns the tensors, unless it is a limit.
Timed = Callable[[], Tensors | None]


def load_state_dict(run: Run, backend: str = "auto") -> Timed:
    return lambda: mega_loader.load_state_dict(run.model.url, device=run.device, backend=backend, **run.settings)


def load_into(run: Run) -> Timed:
    tensors = run.parameters()

    def load() -> Tensors:
        mega_loader.load_into(run.model.url, tensors, **run.settings)
        return tensors

    return load


def iter_tensors(run: Run) -> Timed:
    tensors = run.parameters()

    def load() -> Tensors:
        # Without `stats`, which would be filled in again for each tensor.
        for name, tensor in mega_loader.iter_tensors(run.model.url, device=run.device, cache_dir=run.cache):
            tensors[name].copy_(tensor)
        return tensors

    return load


def by_safetensors(run: Run) -> Timed:
    def load() -> Tensors:
        tensors = {}
        for file in run.model.files:
            tensors |= safetensors.torch.load_file(file, device=run.device)
        return tensors

    return load


def by_fastsafetensors(run: Run, nogds: bool) -> Timed:
    module, owners = importlib.import_module("fastsafetensors"), []

    def load() -> Tensors:
        loader = module.SafeTensorsFileLoader(None, run.device, nogds=nogds)
        loader.add_filenames({0: run.model.files})
        buffers = loader.copy_files_to_device()
        # The tensors are views of these.
        owners.append((loader, buffers))
        return {name: buffers.get_tensor(name) for name in loader.get_keys()}

    return load


def by_instanttensor(run: Run) -> Timed:
    module = importlib.import_module("instanttensor")

    def load() -> Tensors:
        with module.safe_open(run.model.files, framework="pt", device=run.device) as opened:
            return dict(opened.tensors())

    return load


def pinned_copy(run: Run) -> Timed:
    source = torch.empty(STEP, dtype=torch.uint8, pin_memory=run.device != "cpu")
    target = torch.empty(run.model.size, dtype=torch.uint8, device=run.device)

    def copy() -> None:
        for part in target.split(STEP):
            part.copy_(source[: len(part)], non_blocking=True)

    return copy


def disk_alone(run: Run) -> Timed:
    lanes = 16

    def read_lane(lane: int) -> None:
        buffer = mmap.mmap(-1, STEP)
        for name in run.model.files:
            file = os.open(name, os.O_RDONLY | os.O_DIRECT)
            for offset in range(lane * STEP, os.path.getsize(name), lanes * STEP):
                os.preadv(file, [buffer], offset)

    def read() -> None:
        list(ThreadPoolExecutor(lanes).map(read_lane, range(lanes)))

    return read


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    set_up: Callable[[Run], Timed]
    states: tuple[str, ...] = WARM
    # The package that it needs, beyond those that this script imports.
    package: str | None = None
    # Whether its failure fails the benchmark. Wrong bytes always do.
    must_work: bool = False

    @property
    def is_mega(self) -> bool:
        return self.name.startswith("mega")


# The most telling come first, in case time runs out.
CONTENDERS = [
    Contender("mega load_state_dict", load_state_dict, STATES, must_work=True),
    Contender("mega load_into", load_into, STATES, must_work=True),
    Contender("mega iter_tensors", iter_tensors, STATES, must_work=True),
    Contender("safetensors", by_safetensors),
    Contender("limit: pinned copy", pinned_copy, (IN_MEMORY,)),
    Contender("limit: disk", disk_alone, (ON_DISK,)),
    Contender("fastsafetensors nogds", functools.partial(by_fastsafetensors, nogds=True), package="fastsafetensors"),
    Contender("fastsafetensors gds", functools.partial(by_fastsafetensors, nogds=False), package="fastsafetensors"),
    Contender("InstantTensor", by_instanttensor, package="instanttensor"),
    Contender("mega nogds", functools.partial(load_state_dict, backend="nogds"), (ON_DISK,), must_work=True),
    Contender("mega gds", functools.partial(load_state_dict, backend="gds"), (ON_DISK,)),
    Contender("mega mmap", functools.partial(load_state_dict, backend="mmap"), (IN_MEMORY,)),
    Contender("mega unified", functools.partial(load_state_dict, backend="unified"), (IN_MEMORY,)),
]


@dataclasses.dataclass
class Result:
    seconds: float
    # Bytes of the GPU's memory that are held afterwards.
    held: int
    backends: list[str]
    # The names of the tensors that are missing, or differ from the files'.
    wrong: list[str]


class RunFailed(Exception):
    pass


def wrong_tensors(tensors: Tensors, digests: dict[str, dict]) -> list[str]:
    def is_right(name: str) -> bool:
        tensor, digest = tensors.get(name), digests.get(name)
        if tensor is None or digest is None or (tensor.dtype, list(tensor.shape)) != (torch.bfloat16, digest["shape"]):
            return False
        return hashlib.sha256(tensor.cpu().reshape(-1).view(torch.uint8).numpy()).hexdigest() == digest["sha256"]

    names = sorted(tensors.keys() | digests.keys())
    with ThreadPoolExecutor(8) as pool:
        return [name for name, right in zip(names, pool.map(is_right, names), strict=True) if not right]


def measure(contender: Contender, run: Run) -> Result:
    def settle() -> int:
        """Waits for the GPU, and returns how much of its memory is free."""
        if run.device == "cpu":
            return 0
        torch.cuda.synchronize(run.device)
        return torch.cuda.mem_get_info(run.device)[0]

    free = settle()
    timed = contender.set_up(run)
    settle()
    began = time.perf_counter()
    tensors = timed()
    held = free - settle()
    seconds = time.perf_counter() - began
    backends = sorted({route["backend"] for route in run.stats.get("routes", [])})
    return Result(seconds, held, backends, [] if tensors is None else wrong_tensors(tensors, run.model.digests))


def in_child(work: Callable[[], object], seconds: float) -> object:
    """The result of `work` in a forked process, which has PyTorch imported already but has yet to start CUDA."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def report() -> None:
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(RunFailed(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))

    child = context.Process(target=report)
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise TimeoutError(f"no result in {seconds:.0f} s")
        result = ours.recv()
    except EOFError:
        child.join()
        raise RunFailed(f"its process ended with the status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
    if isinstance(result, RunFailed):
        raise result
    return result


def run_once(contender: Contender, model: Model, state: str, device: str, seconds: float) -> Result:
    empty_cache = model.cache.with_name("empty")
    # In a cold run the store reads its files, and should not be the limit.
    source = model.cache if contender.is_mega and state != COLD else model.folder
    if state == ON_DISK:
        evict(source)
    else:
        read_into_page_cache(source)
    run = Run(model, device, empty_cache if state == COLD else model.cache)
    try:
        return in_child(lambda: measure(contender, run), seconds)
    finally:
        shutil.rmtree(empty_cache, ignore_errors=True)


def read_into_page_cache(folder: Path) -> None:
    def read(path: Path) -> None:
        with open(path, "rb", buffering=0) as file:
            buffer = bytearray(STEP)
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, filter(Path.is_file, folder.rglob("*"))))


@contextlib.contextmanager
def loopback_store(root: Path) -> Iterator[None]:
    """Serves `root` as S3 from a process of its own, and points the AWS settings at it."""
    command = [sys.executable, harness.HERE.parent / "tests/servers/simstore.py", root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_REGION": "us-east-1"}
            os.environ.update(keys, AWS_ENDPOINT_URL=server.stdout.readline().strip())
            yield
        finally:
            server.kill()


def publish(work: Path, name: str, shape: dict[str, int]) -> Model:
    folder = work / "store/models" / name
    make_model(folder, **shape)
    with ThreadPoolExecutor(4) as pool:
        digests = dict(collections.ChainMap(*pool.map(read_digests, folder.glob("*.safetensors"))))
    model = Model(folder, work / "caches" / name, digests)
    in_child(lambda: mega_loader.prefetch(model.url, cache_dir=model.cache), 2 * LONGEST_RUN)
    return model


@dataclasses.dataclass
class Row:
    model: Model
    state: str
    contender: Contender
    results: list[Result] = dataclasses.field(default_factory=list)
    failure: str | None = None

    @property
    def is_fault(self) -> bool:
        return any(result.wrong for result in self.results) or (
            self.contender.must_work and bool(self.failure or not self.results)
        )

    def __str__(self) -> str:
        start = f"{self.state:12}{self.contender.name:24}"
        if self.failure or not self.results:
            return start + (f"failed: {self.failure}" if self.failure else "not run: no time was left")
        seconds, last = statistics.median(result.seconds for result in self.results), self.results[-1]
        speed = f"{seconds:7.3f} s {self.model.size / seconds / 1e9:6.2f} GB/s"
        return f"{start}{speed}  holds {last.held / 1e6:5.0f} MB  {len(self.results)} runs  {' '.join(last.backends)}"


def take_turns(rows: list[Row], device: str, runs: int, deadline: float) -> None:
    for row in rows * runs:
        left = deadline - time.monotonic()
        if row.failure or left <= 0:
            continue
        try:
            result = run_once(row.contender, row.model, row.state, device, min(left, LONGEST_RUN))
        except (RunFailed, TimeoutError) as error:
            if isinstance(error, RunFailed) or left > LONGEST_RUN:
                row.failure = str(error)
            continue
        row.results.append(result)
        if result.wrong:
            row.failure = f"{len(result.wrong)} WRONG TENSORS, such as {result.wrong[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a new folder on the disk to be measured, with room for 20 GB")
    parser.add_argument("--device", default="cuda:0", help="`cpu` only tries the script")
    parser.add_argument("--small", action="store_true", help="use models of a few MB, which only tries the script")
    parser.add_argument("--runs", type=int, default=3, help="the most runs for each figure")
    parser.add_argument("--seconds", type=float, default=600, help="how long all of it may take")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    work = arguments.work.absolute()
    (work / "store").mkdir(parents=True)
    harness.isolate(work)
    os.environ["CUFILE_LOGFILE_PATH"] = os.devnull

    contenders = [one for one in CONTENDERS if one.package is None or importlib.util.find_spec(one.package)]
    with loopback_store(work / "store"):
        models = [publish(work, name, shape) for name, shape in (SMALL_MODELS if arguments.small else MODELS).items()]
        rows = [Row(model, state, one) for one in contenders for model in models for state in one.states]
        try:
            take_turns(rows, arguments.device, arguments.runs, deadline)
        finally:
            for model in models:
                print(f"== {model.folder.name}: {model.size / 1e6:.0f} MB in {len(model.digests)} tensors")
                for state in STATES:
                    print(*(row for row in rows if row.model is model and row.state == state), sep="\n")
    if any(row.is_fault for row in rows):
        sys.exit("a load gave wrong bytes, or mega has a row with no result")


if __name__ == "__main__":
    main()
