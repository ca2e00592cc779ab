"""A torch.distributed group whose ranks succeed or fail together.

Ranks meet by gathering reports of one fixed size. So a rank that has failed, has left or has asked for something else
still fits the collective that the others are in, and tells them so through it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import _errors
from ._errors import InvalidArgumentError, MegaError, UnreachableError, UnsupportedError

_REPORT_SIZE = 1024
# Seconds that a rank on its way out waits for the others to hear of it, before it lets its own exception show.
_FAREWELL = 5.0
_LEFT_HINT = "see that rank's own error"


def size_of(pg: object) -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(pg, getattr(distributed, "ProcessGroup", ())):
        message = f"`pg` is of type `{type(pg).__name__}`, and not a process group of torch.distributed"
        raise UnsupportedError(message, "pass a group that this rank is in, such as torch.distributed.group.WORLD")
    size: int = distributed.get_world_size(pg)
    return size


class Group:
    def __init__(self, pg: object, device: str) -> None:
        self.torch, self._distributed, self._pg = sys.modules["torch"], sys.modules["torch.distributed"], pg
        self.size, self.rank = size_of(pg), self._distributed.get_rank(pg)
        backends = dict(pair.split(":") for pair in self._distributed.get_backend_config(pg).split(","))
        if "cpu" not in backends and "cuda" not in backends:
            raise UnsupportedError(f"a process group over {backends} cannot carry weights", "use Gloo or NCCL")
        self._wanted, self._has_nccl = device, backends.get("cuda") == "nccl"
        # Where reports and pieces travel from. All ranks must choose alike, so at first this goes by the group alone.
        self._device = self._carrier = self.torch.device("cpu") if "cpu" in backends else self._gpu()
        self._calls = hashlib.blake2b(digest_size=8)
        self._last_call = ""
        self._broken: MegaError | None = None

    def prefer_nccl(self) -> None:
        """For a group with two backends, once every rank is known to load to a GPU."""
        if self._has_nccl:
            self._carrier = self._gpu()

    def _gpu(self) -> Any:
        ordinal = self._wanted.removeprefix("cuda:")
        is_named = ordinal.isdigit() and int(ordinal) < self.torch.cuda.device_count()
        return self.torch.device("cuda", int(ordinal) if is_named else self.torch.cuda.current_device())

    def begin(self, call: str) -> None:
        """Notes a call that every rank must make. The next meeting shows whether they have."""
        if self._broken:
            raise type(self._broken)(self._broken.message, self._broken.hint)
        self._calls.update(call.encode(errors="replace"))
        self._last_call = call

    def run(self, work: Callable[[], str]) -> list[str]:
        """Every rank's result of `work`, which is short text. If it fails on one, this raises on all."""
        with self.telling():
            result = work()
        return self._meet({"result": result})

    @contextlib.contextmanager
    def telling(self) -> Iterator[None]:
        """For work that costs no collective unless it fails. The others then hear of it at their next meeting."""
        try:
            yield
        except Exception as error:
            if not self._broken:
                with contextlib.suppress(MegaError):
                    self._meet({"error": _describe(error)})
            raise

    def close(self, failure: BaseException | None) -> None:
        if self._broken:
            return
        if failure is None:
            self.begin("close")
            self._meet({"result": "", "left": True})
            return
        # The others may be in a collective of the caller's, and never come.
        self._broken = InvalidArgumentError("the model is closed", "read inside the `with` block")
        error = ["UnreachableError", f"it left the model's `with` block by {type(failure).__name__}", _LEFT_HINT]
        deadline, mine = time.monotonic() + _FAREWELL, self._bytes(self._encode({"error": error, "left": True}))
        with contextlib.suppress(RuntimeError):
            work = self._distributed.all_gather(self._rooms(mine), mine, group=self._pg, async_op=True)
            while not work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.005)

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes. Call it only after a meeting has shown that they will, with as many."""
        with self._collective():
            tensor = self._bytes(mine)
            rooms = self._rooms(tensor)
            self._distributed.all_gather(rooms, tensor, group=self._pg)
            whole = bytearray(len(mine) * self.size)
            self.torch.frombuffer(whole, dtype=self.torch.uint8).copy_(self.torch.cat(rooms))
        return [bytes(whole[start : start + len(mine)]) for start in range(0, len(whole), len(mine))]

    def broadcast(self, host: Any, root: int) -> None:
        """Gives every rank the root's `host` tensor, under the same condition."""
        with self._collective():
            carried, carrier = host, self._carrier
            if carrier.type != "cpu":
                carried = host.to(carrier) if root == self.rank else host.new_empty(len(host), device=carrier)
            self._distributed.broadcast(carried, self._distributed.get_global_rank(self._pg, root), group=self._pg)
            if carried is not host and root != self.rank:
                host.copy_(carried)

    def abandon(self, cause: BaseException) -> MegaError:
        """After this, the ranks are out of step, and no collective is safe."""
        message = f"rank {self.rank} has lost touch with its process group: {type(cause).__name__}"
        if isinstance(cause, RuntimeError):
            message += f": {cause}"
        self._broken = self._broken or UnreachableError(message, "a rank has died or timed out; see the others' logs")
        return self._broken

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            broken = self.abandon(error)
            if isinstance(error, Exception):
                raise broken from error
            raise

    def _bytes(self, data: bytes) -> Any:
        return self.torch.frombuffer(bytearray(data), dtype=self.torch.uint8).to(self._device)

    def _rooms(self, like: Any) -> list[Any]:
        return list(like.new_empty(self.size, len(like)))

    def _encode(self, report: dict[str, Any]) -> bytes:
        report |= {"calls": self._calls.hexdigest(), "call": _clip(self._last_call, 100)}
        return json.dumps(report).encode().ljust(_REPORT_SIZE)

    def _meet(self, mine: dict[str, Any]) -> list[str]:
        gathered = self.gather(self._encode(mine))
        with self._collective():
            reports = [json.loads(report) for report in gathered]
        strays = [rank for rank, report in enumerate(reports) if report["calls"] != reports[0]["calls"]]
        failed = [rank for rank, report in enumerate(reports) if "error" in report]
        if failed:
            name, message, hint = reports[failed[0]]["error"]
            error: MegaError = getattr(_errors, name)(f"on rank {failed[0]}: {message}", hint)
        elif strays:
            ours, theirs = reports[0]["call"], reports[strays[0]]["call"]
            message = f"ranks 0 and {strays[0]} have made different calls, at or before `{ours}` and `{theirs}`"
            error = InvalidArgumentError(message, "make the same calls in the same order on every rank")
        else:
            return [report["result"] for report in reports]
        if strays or any("left" in report for report in reports):
            self._broken = error
        raise error


def _clip(text: str, size: int) -> str:
    """The start of `text` that takes at most `size` bytes in JSON."""
    text = text[:size]
    while len(json.dumps(text)) > size:
        text = text[:-1]
    return text


def _describe(error: Exception) -> list[str]:
    if isinstance(error, MegaError):
        return [type(error).__name__, _clip(error.message, 600), _clip(error.hint, 200)]
    # Only our own messages are known to hold no secret.
    return ["UnreachableError", f"it failed with {_clip(type(error).__name__, 100)}", _LEFT_HINT]
