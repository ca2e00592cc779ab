"""The Ray actor that fills one node's cache, from the store and from the other nodes' actors.

Each piece has an order among the nodes that lack it. The first takes it from a node that has it, or else from the
store; a later one asks the first that works. A node waits only for nodes before it, so none waits in a circle, even if
they disagree about who is alive.

A sender's thread stays with its piece until the receiver has written it. That is what bounds the object store's use.
"""

from __future__ import annotations

import dataclasses
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, ClassVar

import numpy
import ray

from ._errors import ChangedError, MegaError, UnreachableError
from ._pieces import Pieces, Tally
from ._session import FileChoice, Session, Settings

_OWN, _PULLS = 8, 8
# How many nodes one that has a piece serves itself. With more, they pass it on among themselves.
_DIRECT = 2
_MOST_REFUSALS = 2


@dataclasses.dataclass
class Outcome:
    """Ray would log an exception, and wrap it in a class of its own."""

    value: Any = None
    error: MegaError | None = None
    # Whether the error is that the node itself gave no answer.
    is_lost: bool = False


def attempt(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except MegaError as error:
        return Outcome(error=error)


def outcomes(calls: list[tuple[Any, Any]], timeout: float, waiter: _Run | None = None) -> list[Outcome]:
    """Waits for each actor's call, for as long as the actor shows progress.

    To the driver, waiting for another node is progress, since that wait ends. To a node, the `waiter`, it is not.
    """
    done: dict[Any, Outcome] = {}
    pulses: dict[Any, Any] = {}
    seen = {call: (None, time.monotonic()) for _, call in calls}
    while waiting := {call: actor for actor, call in calls if call not in done}:
        ready, late = ray.wait(list(waiting), num_returns=len(waiting), timeout=min(2.0, timeout / 4))
        done |= {call: _outcome(call) for call in ready}
        if waiter:
            waiter.waits += 1
        for call in late:
            if call not in pulses or ray.wait([pulses[call]], timeout=0)[0]:
                pulse = _outcome(pulses[call]).value if call in pulses else None
                seen[call] = seen[call] if pulse == seen[call][0] else (pulse, time.monotonic())
                pulses[call] = waiting[call].pulse.remote(waiter is None)
            if time.monotonic() - seen[call][1] > timeout:
                message = f"the node has shown no progress for {timeout:g} s"
                done[call] = _lost(message, "check it and its disk, or raise `timeout`")
    return [done[call] for _, call in calls]


def _lost(message: str, hint: str) -> Outcome:
    return Outcome(error=UnreachableError(message, hint), is_lost=True)


def _outcome(call: Any) -> Outcome:
    try:
        outcome: Outcome = ray.get(call)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        hint = "check that it is up, and has this release of mega-loader[ray]"
        return _lost(f"the node's worker has failed: {type(error).__name__}: {cause}", hint)
    return outcome


class _Run:
    """One node's part in bringing one version to all."""

    def __init__(self, pieces: Pieces, me: int, actors: list[Any], held: list[bytes], timeout: float) -> None:
        self.pieces, self.me, self.actors, self.timeout = pieces, me, actors, timeout
        self.have, self.waits = bytearray(held[me]), 0
        # This node's first failure. After it, the node gets no more pieces, for itself or for others.
        self.failure: MegaError | None = None
        self._alike = defaultdict(list)
        for node, flags in enumerate(held):
            self._alike[flags].append(node)
        self._failed: set[int] = set()
        self._locks = [threading.Lock() for _ in self.have]

    def _nodes(self, piece: int, is_held: bool) -> list[int]:
        return [node for flags, nodes in self._alike.items() if flags[piece] == is_held for node in nodes]

    def _in_order(self, nodes: list[int], key: int) -> Iterator[int]:
        """After the first, the order is shuffled, so that a dead node's share is spread over the rest."""

        def all_of_them() -> Iterator[int]:
            if nodes:
                first = key % len(nodes)
                yield nodes[first]
                yield from random.Random(key).sample(nodes[:first] + nodes[first + 1 :], len(nodes) - 1)

        return (node for node in all_of_them() if node not in self._failed)

    def is_mine(self, piece: int) -> bool:
        """Whether it is for this node to take `piece` from its origin."""
        holders, lacking = self._nodes(piece, True), self._nodes(piece, False)
        return len(lacking) <= _DIRECT * len(holders) or lacking[piece % len(lacking)] == self.me

    def pull(self, piece: int) -> None:
        if not self.have[piece] and not self._ask("send", self._in_order(self._nodes(piece, False), piece), piece):
            self.originate(piece)

    def originate(self, piece: int) -> None:
        with self._locks[piece]:
            holders = self._in_order(self._nodes(piece, True), piece + self.me)
            if not self.have[piece] and not self._ask("send_held", holders, piece):
                self.check(attempt(lambda: self.pieces.read(piece)).error)
                self.have[piece] = True

    def check(self, error: MegaError | None = None) -> None:
        self.failure = self.failure or error
        if self.failure:
            raise self.failure

    def _ask(self, method: str, nodes: Iterator[int], piece: int) -> bool:
        refusals = 0
        self.check()
        for node in nodes:
            if node == self.me or refusals == _MOST_REFUSALS:
                break
            call = getattr(self.actors[node], method).remote(self.pieces.version, piece, self.me)
            (outcome,) = outcomes([(self.actors[node], call)], self.timeout, self)
            if self.have[piece]:
                return True
            self.check(outcome.error if isinstance(outcome.error, ChangedError) else None)
            if outcome.error:
                self._failed.add(node)
            else:
                refusals += 1
        return False


class Node:
    # Calls that wait for other calls have threads apart from them.
    THREADS: ClassVar = {"work": 1, "send": 8, "send_held": 8, "accept": _OWN + _PULLS, "pulse": 1}

    def __init__(self, source: str, choice: FileChoice, settings: Settings) -> None:
        self._choice, self._variant = choice, settings.get("variant") or ""
        self._source, self._settings, self._tally = source, settings, Tally()
        self._session: Session | None = None
        self._pieces: Pieces | None = None
        self._run: _Run | None = None

    @property
    def _loader(self) -> Any:
        self._session = self._session or Session(self._settings)
        return self._session.loader

    @ray.method(concurrency_group="pulse")
    def pulse(self, counts_waits: bool) -> Outcome:
        """Changes while the node works."""
        stats = self._session.stats() if self._session else {}
        work = [(stage["operations"], stage["bytes"]) for stage in stats.values() if isinstance(stage, dict)]
        return Outcome((work, self._run.waits if self._run and counts_waits else 0))

    @ray.method(concurrency_group="pulse")
    def account(self) -> Outcome:
        """The counts for its report, and its warnings."""
        fetched, warnings = 0, []
        if self._session:
            fetched, warnings = self._session.stats()["bytes_fetched"], self._loader.take_warnings()
        return Outcome(({"bytes_fetched": fetched, **self._tally.counts()}, warnings))

    @ray.method(concurrency_group="work")
    def versions(self) -> Outcome:
        return attempt(lambda: self._loader.cache().versions(self._source))

    @ray.method(concurrency_group="work")
    def open(self) -> Outcome:
        """The version that it finds, whether that is only its cache's word, and the pieces that it has."""

        def work() -> tuple[str, bool, bytes]:
            self._pieces = self._run = None
            exchange = self._loader.exchange(self._source, self._choice)
            self._pieces = Pieces(exchange, self._tally)
            return self._pieces.version, exchange.is_recalled(), exchange.held()

        return attempt(work)

    @ray.method(concurrency_group="work")
    def read_headers(self) -> Outcome:
        assert self._pieces
        exchange = self._pieces.exchange
        return attempt(lambda: exchange.read_headers(self._source, self._variant, self._choice))

    @ray.method(concurrency_group="work")
    def reserve(self) -> Outcome:
        assert self._pieces
        return attempt(self._pieces.exchange.reserve)

    @ray.method(concurrency_group="work")
    def join(self, me: int, plan: tuple[list[Any], list[bytes]], timeout: float) -> Outcome:
        assert self._pieces
        self._run = _Run(self._pieces, me, *plan, timeout)
        return Outcome()

    @ray.method(concurrency_group="work")
    def fill(self, pin: bool) -> Outcome:
        """The model's folder, its rows in the cache, and when it was done, counted from this call."""

        def work() -> tuple[str, list[str], str, float]:
            run = self._run
            assert run
            self._take_all(run)
            folder, left_out = run.pieces.exchange.finish(self._source, self._variant, self._choice, pin)
            return str(folder), left_out, self._loader.cache().versions(self._source), time.monotonic() - began

        began = time.monotonic()
        return attempt(work)

    def _take_all(self, run: _Run) -> None:
        count, missing = len(run.actors), [piece for piece, is_held in enumerate(run.have) if not is_held]
        own = {piece for piece in missing if run.is_mine(piece)}
        # Nodes start each round at different owners, so that none is asked by all at once.
        missing.sort(key=lambda piece: (piece // count, (piece - run.me) % count))
        with ThreadPoolExecutor(_OWN) as owning, ThreadPoolExecutor(_PULLS) as pulling:
            work = [
                owning.submit(run.originate, piece) if piece in own else pulling.submit(run.pull, piece)
                for piece in missing
            ]
            done, rest = wait(work, return_when=FIRST_EXCEPTION)
            for future in rest:
                future.cancel()
        for future in done:
            future.result()

    @ray.method(concurrency_group="send")
    def send(self, version: str, piece: int, to: int) -> Outcome:
        """Gets a piece from its origin, if need be, and has node `to` accept it."""
        return attempt(lambda: self._send(version, piece, to, may_lack=True))

    @ray.method(concurrency_group="send_held")
    def send_held(self, version: str, piece: int, to: int) -> Outcome:
        return attempt(lambda: self._send(version, piece, to, may_lack=False))

    def _running(self, version: str) -> _Run:
        if (run := self._run) is None or run.pieces.version != version:
            raise UnreachableError("the node has moved on to another version")
        return run

    def _send(self, version: str, piece: int, to: int, may_lack: bool) -> None:
        run = self._running(version)
        if may_lack:
            run.originate(piece)
        data, seal = run.pieces.read(piece)
        accepted = run.actors[to].accept.remote(version, piece, numpy.asarray(data), seal)
        del data
        if ray.wait([accepted], timeout=run.timeout / 2)[0] and _outcome(accepted).value:
            self._tally.add("bytes_sent", run.pieces.sizes[piece])

    @ray.method(concurrency_group="accept")
    def accept(self, version: str, piece: int, data: Any, seal: int) -> Outcome:
        if (run := attempt(lambda: self._running(version)).value) is None:
            return Outcome(False)
        outcome = attempt(lambda: run.pieces.write(piece, numpy.ascontiguousarray(data), seal))
        if outcome.value:
            run.have[piece] = True
        run.failure = run.failure or outcome.error
        return outcome
