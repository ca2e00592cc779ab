"""A model that the ranks of a process group read together.

The group fills its caches with what a call needs, and each rank then reads its own. All that decides whether a call
has a collective is the same on every rank, and changes only after all have succeeded.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import socket
import warnings
from collections.abc import Callable
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from ._dtypes import is_packed
from ._errors import ChangedError, MegaError, MegaWarning
from ._frameworks import Framework
from ._model import Model, Order
from ._pieces import Pieces, Tally
from ._session import Session
from ._trade import Trade, machine, name_cache

if TYPE_CHECKING:
    from . import _native
    from ._group import Group

# What is done ahead of the caller grows with what it has asked for, so that one who wants little pays for little.
_GROWTH = 4
# Smaller tensors are read ahead, in batches of these bounds, out of so many that follow.
_SMALL, _FIRST_BATCH, _LARGEST_BATCH, _LOOK_AHEAD = 8 << 20, 1 << 20, 64 << 20, 4096


class GroupModel(Model):
    def __init__(
        self, group: Group, start: Callable[[], tuple[Session, Framework, list[str]]], checks_files: bool
    ) -> None:
        self._group, self._tally, self._checks_files = group, Tally(), checks_files
        self._ready: dict[str, _native.Tensor] = {}
        self._given: set[str] = set()
        self._asked = self._refused = 0
        group.begin("mega_open")
        with group.telling():
            opening = start()
        for is_last in (False, True):
            reports = [json.loads(report) for report in group.run(lambda: self._look(*opening))]
            if (stray := _find_stray(reports)) is None:
                break
            if is_last:
                hint = "give all ranks the same source; if it is being uploaded, run again when that has finished"
                raise ChangedError(f"ranks {stray[0]} and {stray[1]} have different versions of the model", hint)
        self._rank, self._ranks = group.rank, group.size
        held = [flags[:-1] for flags in group.gather(self._held + b".")]
        online = [rank for rank, report in enumerate(reports) if not report["is_recalled"]]
        self._trade = Trade(group, self._pieces, self._tally, [report["cache"] for report in reports], held, online)
        whole_file = any(report["checks_files"] for report in reports)
        self._pieces_of = functools.cache(functools.partial(self._pieces.exchange.pieces_of, whole_file=whole_file))
        if all(report["is_on_gpu"] for report in reports):
            group.prefer_nccl()

    def _look(self, session: Session, framework: Framework, sources: list[str]) -> str:
        session.count_too(self._tally.counts)
        super().__init__(session, framework, sources)
        exchange = self._parts()[0].exchange()
        self._pieces, self._held = Pieces(exchange, self._tally), exchange.held()
        with session as loader:
            cache = name_cache(loader.cache().dir())
        return json.dumps(
            {
                "version": _digest(self._pieces.version, self._pieces.sizes, self._tensors),
                "view": _digest(machine(), socket.gethostname(), sources),
                "stamp": exchange.stamp(),
                "cache": cache,
                "is_recalled": exchange.is_recalled(),
                "checks_files": self._checks_files,
                "is_on_gpu": session.device.startswith("cuda"),
            }
        )

    def _take(self, order: Order) -> list[Any]:
        self._parts()
        group, wanted = self._group, order.wanted
        group.begin(f"get {order}")
        with group.telling():
            framework = self._check(order)
            is_ready = all(name in self._ready and not self._cuts_blocks(name, dim) for name, dim in wanted)
            taken = [self._deliver(order, framework)] if is_ready else []
        if not is_ready:
            needed = {piece for name, _ in wanted for piece in self._pieces_of(name)}
            self._trade.bring(needed, _GROWTH * self._asked)
            names = self._choose_ahead(order)
            ahead: list[_native.Tensor] = []

            def read() -> str:
                self._warn_of_damage()
                taken.append(self._deliver(order, framework))
                # A tensor that cannot be read fails the call that asks for it.
                with self._session, contextlib.suppress(MegaError):
                    ahead.extend(self._parts()[0].read_all(names) if names else ())
                return "ahead" if ahead else ""

            if all(group.run(read)):
                self._keep(dict(zip(names, ahead, strict=True)))
        for name, _ in wanted:
            self._ready.pop(name, None)
            self._given.add(name)
            self._asked += self._describe(name)[3]
        return taken[0]

    def _shares(self, wanted: list[tuple[str, int]], framework: Framework) -> list[Any]:
        model = self._parts()[0]
        with self._session:
            # Those that are wanted whole are read in one go. A tensor in `_ready` has yet to be handed out.
            unread = list(dict.fromkeys(name for name, dim in wanted if dim < 0 and name not in self._ready))
            whole = dict(zip(unread, model.read_all(unread) if unread else (), strict=True))
            whole |= {name: self._ready[name] for name, _ in wanted if name in self._ready}
            return [self._share(name, dim, whole.get(name), framework) for name, dim in wanted]

    def _share(self, name: str, dim: int, whole: _native.Tensor | None, framework: Framework) -> Any:
        if dim < 0:
            assert whole
            return framework.tensor(whole)
        description = self._describe(name)
        lengths, shape = description[2], framework.shape(description)
        step = -(-lengths[dim] // self._ranks)
        start, stop = (min(lengths[dim], step * rank) for rank in (self._rank, self._rank + 1))
        shape[dim] = shape[dim] * (stop - start) // (lengths[dim] or 1)
        if whole and 0 not in shape and not self._cuts_blocks(name, dim):
            pick = tuple(slice(start, stop) if axis == dim else slice(None) for axis in range(len(shape)))
            return framework.tensor(whole, pick, shape)
        cuts = [*((0, length, 1) for length in lengths[:dim]), (start, stop, 1)]
        return framework.tensor(self._parts()[0].read_slice(name, cuts), shape=shape)

    def _cuts_blocks(self, name: str, dim: int) -> bool:
        _, dtype, shape, _ = self._describe(name)
        return 0 <= dim == len(shape) - 1 and is_packed(dtype)

    def _choose_ahead(self, order: Order) -> list[str]:
        names = {name for name, _ in order.wanted}
        small = [self._places[name] for name in names if self._describe(name)[3] < _SMALL]
        if not small:
            return []
        chosen, room = [], min(max(_FIRST_BATCH, _GROWTH * self._asked), _LARGEST_BATCH)
        for place in islice(chain(range(min(small), len(self._tensors)), range(min(small))), _LOOK_AHEAD):
            name, _, _, size = self._tensors[place]
            is_new = name not in names and name not in self._given and name not in self._ready
            if is_new and size < min(_SMALL, room) and self._trade.pending.isdisjoint(self._pieces_of(name)):
                chosen.append(name)
                room -= size
        return chosen

    def _keep(self, ahead: dict[str, _native.Tensor]) -> None:
        self._ready |= ahead
        excess = sum(self._describe(name)[3] for name in self._ready) - 2 * _LARGEST_BATCH
        while excess > 0:
            excess -= self._ready.pop(next(iter(self._ready))).describe()[3]

    def _warn_of_damage(self) -> None:
        before, self._refused = self._refused, self._tally.counts()["refused"]
        if self._refused > before:
            message = "part of the model came damaged from another rank, and is taken from the store instead"
            warnings.warn(message, MegaWarning, stacklevel=2)

    def _close(self, failure: BaseException | None) -> None:
        if self._open is None:
            return
        try:
            super()._close(failure)
        finally:
            # They keep the model from eviction.
            del self._pieces, self._trade, self._pieces_of
            self._ready.clear()
            self._group.close(failure)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def _find_stray(reports: list[dict[str, Any]]) -> tuple[int, int] | None:
    """Two ranks that disagree. The stamps of local files compare only where the same paths mean the same files."""
    firsts: dict[str, int] = {}
    for rank, report in enumerate(reports):
        if report["version"] != reports[0]["version"]:
            return 0, rank
        if report["stamp"] != reports[first := firsts.setdefault(report["view"], rank)]["stamp"]:
            return first, rank
    return None
