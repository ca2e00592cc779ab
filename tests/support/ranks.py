"""Gloo ranks on loopback.

Importing PyTorch takes seconds, so one process does that and forks new ranks for each job. A job is a generator
function at the top level of a test module. What it yields before it raises shows which call raised.
"""

import contextlib
import dataclasses
import datetime
import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

COUNT = 3
# The group's own timeout is longer, so that it cannot end a hang in a way that a test would accept.
DEADLINE = 90
COLLECTIVES = ["all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "barrier"]
COLLECTIVES += ["broadcast", "broadcast_object_list", "gather", "reduce", "scatter", "send", "recv"]


class Each(tuple):
    """An argument or an environment variable with a value for each rank."""

    def __new__(cls, *values):
        assert len(values) == COUNT
        return super().__new__(cls, values)


@dataclasses.dataclass
class Outcome:
    """`calls` names the job's collectives. `in_step` tells whether the group still worked after it."""

    values: list = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    traceback: str = ""
    warnings: list = dataclasses.field(default_factory=list)
    calls: list = dataclasses.field(default_factory=list)
    in_step: bool = False


class Ranks:
    def __init__(self, process):
        self._process = process

    def cache(self, rank):
        """Where a rank caches, unless it is told otherwise."""
        return Path(f"{os.environ['MEGA_CACHE_DIR']}-{rank}")

    def attempt(self, job, *arguments, env=(), **keywords):
        """Each rank's `Outcome`, or None if it was killed. Ranks have the test's environment, and `env`."""
        env = {**os.environ, "MEGA_CACHE_DIR": Each(*map(self.cache, range(COUNT))), **dict(env)}
        tasks = [
            (
                functools.partial(job, *(own(value, rank) for value in arguments), **all_own(keywords, rank)),
                {name: str(value) for name, value in all_own(env, rank).items()},
            )
            for rank in range(COUNT)
        ]
        with tempfile.TemporaryDirectory(dir=".") as name:
            folder = Path(name).absolute()
            pickle.dump((folder, tasks), self._process.stdin)
            self._process.stdin.flush()
            codes = pickle.load(self._process.stdout)
            logs = "".join(path.read_text() for path in sorted(folder.glob("*.log")))
            assert set(codes) <= {0, -signal.SIGKILL}, f"ranks hung (None) or crashed: {codes}\n{logs}"
            return [None if code else pickle.loads((folder / str(n)).read_bytes()) for n, code in enumerate(codes)]

    def run(self, job, *arguments, warns=False, **keywords):
        """As `attempt`, for a job that must succeed."""
        outcomes = self.attempt(job, *arguments, **keywords)
        for outcome in outcomes:
            assert outcome.error is None, outcome.traceback
            assert outcome.in_step and (warns or not outcome.warnings), outcome.warnings
        return outcomes


def own(value, rank):
    return value[rank] if isinstance(value, Each) else value


def all_own(values, rank):
    return {name: own(value, rank) for name, value in values.items()}


@contextlib.contextmanager
def start(*modules):
    """`modules` are imported once too, before the ranks are forked."""
    path = os.pathsep.join(filter(None, sys.path))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    imports = "".join(f"import {module}; " for module in modules)
    command = [sys.executable, "-c", f"{imports}from support.ranks import serve; serve()"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Ranks(process)


def serve():
    requests, replies = sys.stdin.buffer, open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    fork = multiprocessing.get_context("fork")
    while requests.peek(1):
        folder, tasks = pickle.load(requests)
        processes = [fork.Process(target=be_rank, args=(rank, folder, *task)) for rank, task in enumerate(tasks)]
        deadline = time.monotonic() + DEADLINE
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        pickle.dump(codes, replies)
        replies.flush()
    # Tearing PyTorch down takes a second.
    os._exit(0)


def be_rank(rank, folder, job, env):
    os.chdir(folder.parent)
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    faulthandler.dump_traceback_later(DEADLINE - 5, file=2)
    os.environ.clear()
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    timeout = datetime.timedelta(seconds=2 * DEADLINE)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, COUNT, rank)
    dist.barrier()
    outcome = Outcome()
    with warnings.catch_warnings(record=True, action="always") as caught, counted(outcome.calls):
        try:
            for value in job():
                outcome.values.append(value)
        except BaseException as error:
            outcome.error, outcome.traceback = error, traceback.format_exc()
    outcome.warnings = [f"{warning.category.__name__}: {warning.message}" for warning in caught]
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(total := torch.ones(1))
        outcome.in_step = total.item() == COUNT
        dist.barrier()
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


@contextlib.contextmanager
def counted(calls):
    def call(name, function, *arguments, **keywords):
        calls.append(name)
        return function(*arguments, **keywords)

    originals = {name: getattr(dist, name) for name in COLLECTIVES}
    vars(dist).update({name: functools.partial(call, name, function) for name, function in originals.items()})
    yield
    vars(dist).update(originals)
