"""A torch.distributed group whose ranks succeed or fail together.

The ranks keep in step by exchanging reports, which are short JSON. A rank that has failed, has left or has asked for
something else still takes part in the exchange that the others are in, and tells them so through it. Once the ranks
are known to be out of step, the group is broken, and every later call raises.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._core import errors
from .._core.errors import InvalidArgumentError, MegaError, UnreachableError, UnsupportedError
from .reports import GlooReports, Reports, StoreReports

_LEFT_HINT = "see that rank's own error"


def size_of(pg: object) -> int:
    """The number of ranks in `pg`. Raises if it is no process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(pg, getattr(distributed, "ProcessGroup", ())):
        message = f"`pg` is of type `{type(pg).__name__}`, and not a process group of torch.distributed"
        raise UnsupportedError(message, "pass a group that this rank is in, such as torch.distributed.group.WORLD")
    size: int = distributed.get_world_size(pg)
    return size


class Group:
    """This rank's view of the process group `pg`. `device` is the one that it loads to."""

    def __init__(self, pg: object, device: str) -> None:
        self.torch = sys.modules["torch"]
        self._distributed = sys.modules["torch.distributed"]
        self._pg = pg
        self.size = size_of(pg)
        self.rank: int = self._distributed.get_rank(pg)
        backends = dict(pair.split(":") for pair in self._distributed.get_backend_config(pg).split(","))
        if "cpu" not in backends and "cuda" not in backends:
            raise UnsupportedError(f"a process group over {backends} cannot carry weights", "use Gloo or NCCL")
        self._load_device = device
        self._has_nccl = backends.get("cuda") == "nccl"
        self._reports: Reports = GlooReports(pg) if "cpu" in backends else StoreReports(pg)
        # Where tensors travel from. All ranks must choose alike, so at first this goes by the group alone.
        self._tensor_device = self.torch.device("cpu") if "cpu" in backends else self._gpu()
        # A hash of all calls so far, which each report carries.
        self._calls = hashlib.blake2b(digest_size=8)
        self._last_call = ""
        self._broken: MegaError | None = None

    def prefer_nccl(self) -> None:
        """Sends pieces by NCCL, if the group has it. Call it only if every rank loads to a GPU."""
        if self._has_nccl:
            self._tensor_device = self._gpu()

    def _gpu(self) -> Any:
        ordinal = self._load_device.removeprefix("cuda:")
        is_named = ordinal.isdigit() and int(ordinal) < self.torch.cuda.device_count()
        return self.torch.device("cuda", int(ordinal) if is_named else self.torch.cuda.current_device())

    def note_call(self, call: str) -> None:
        """Notes a call that every rank must make. The next reports show whether they have."""
        if self._broken:
            raise type(self._broken)(self._broken.message, self._broken.hint)
        self._calls.update(call.encode(errors="replace"))
        self._last_call = call

    def run(self, work: Callable[[], str]) -> list[str]:
        """Every rank's result of `work`, which is short text. If it fails on one, this raises on all."""
        with self.sharing_failure():
            result = work()
        return self._exchange_reports({"result": result})

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Tells the other ranks if the block fails; they hear of it with their next reports. Success costs nothing."""
        try:
            yield
        except Exception as error:
            if not self._broken:
                with contextlib.suppress(MegaError):
                    self._exchange_reports({"error": _describe(error)})
            raise

    def close(self, failure: BaseException | None) -> None:
        """Tells the other ranks that this one is leaving, by the exception `failure` if there is one."""
        if self._broken:
            return
        if failure is None:
            self.note_call("close")
            self._exchange_reports({"result": "", "left": True})
            return
        # The others may be in a collective of the caller's and never come, so this waits only for a while.
        self._broken = InvalidArgumentError("the model is closed", "read inside the `with` block")
        error = ["UnreachableError", f"it left the model's `with` block by {type(failure).__name__}", _LEFT_HINT]
        with contextlib.suppress(RuntimeError):
            self._reports.leave(self._encode({"error": error, "left": True}))

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes. Call it only when `run` has shown that all ranks will, with as many bytes."""
        with self._collective():
            tensor = self.torch.frombuffer(bytearray(mine), dtype=self.torch.uint8).to(self._tensor_device)
            buffers = list(tensor.new_empty(self.size, len(mine)))
            self._distributed.all_gather(buffers, tensor, group=self._pg)
            whole = bytearray(len(mine) * self.size)
            self.torch.frombuffer(whole, dtype=self.torch.uint8).copy_(self.torch.cat(buffers))
        return [bytes(whole[start : start + len(mine)]) for start in range(0, len(whole), len(mine))]

    def broadcast(self, host: Any, root: int) -> None:
        """Fills every rank's `host` tensor with the root's. Call it only when `run` has shown that all ranks will."""
        with self._collective():
            source = self._distributed.get_global_rank(self._pg, root)
            if self._tensor_device.type == "cpu":
                self._distributed.broadcast(host, source, group=self._pg)
            elif root == self.rank:
                self._distributed.broadcast(host.to(self._tensor_device), source, group=self._pg)
            else:
                on_gpu = host.new_empty(len(host), device=self._tensor_device)
                self._distributed.broadcast(on_gpu, source, group=self._pg)
                host.copy_(on_gpu)

    def abandon(self, cause: BaseException) -> MegaError:
        """Marks the group as broken, since no collective is safe any more. Returns the error that calls now raise."""
        message = f"rank {self.rank} has lost touch with its process group: {type(cause).__name__}"
        if isinstance(cause, RuntimeError):
            message += f": {cause}"
        self._broken = self._broken or UnreachableError(message, "a rank has died or timed out; see the others' logs")
        return self._broken

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        """Breaks the group if the block fails, since the other ranks may have gone on."""
        try:
            yield
        except BaseException as error:
            broken = self.abandon(error)
            if isinstance(error, Exception):
                raise broken from error
            raise

    def _encode(self, report: dict[str, Any]) -> bytes:
        report |= {"calls": self._calls.hexdigest(), "call": _clip(self._last_call, 100)}
        return json.dumps(report).encode()

    def _exchange_reports(self, mine: dict[str, Any]) -> list[str]:
        """Every rank's result. Raises, on all ranks alike, if one has failed or has made other calls."""
        with self._collective():
            reports = [json.loads(report) for report in self._reports.exchange(self._encode(mine))]
        out_of_step = [rank for rank, report in enumerate(reports) if report["calls"] != reports[0]["calls"]]
        failed = [rank for rank, report in enumerate(reports) if "error" in report]
        if failed:
            name, message, hint = reports[failed[0]]["error"]
            error: MegaError = getattr(errors, name)(f"on rank {failed[0]}: {message}", hint)
        elif out_of_step:
            ours, theirs = reports[0]["call"], reports[out_of_step[0]]["call"]
            message = f"ranks 0 and {out_of_step[0]} have made different calls, at or before `{ours}` and `{theirs}`"
            error = InvalidArgumentError(message, "make the same calls in the same order on every rank")
        else:
            return [report["result"] for report in reports]
        if out_of_step or any("left" in report for report in reports):
            self._broken = error
        raise error


def _clip(text: str, size: int) -> str:
    """The start of `text` that takes at most `size` bytes in JSON."""
    text = text[:size]
    while len(json.dumps(text)) > size:
        text = text[:-1]
    return text


def _describe(error: Exception) -> list[str]:
    """The class name, message and hint with which the other ranks raise `error`."""
    if isinstance(error, MegaError):
        return [type(error).__name__, _clip(error.message, 600), _clip(error.hint, 200)]
    # Only our own messages are known to hold no secret.
    return ["UnreachableError", f"it failed with {_clip(type(error).__name__, 100)}", _LEFT_HINT]
