"""The Ray actor that fills one node's cache, from the store and from the other nodes' actors.

Each piece has an order among the nodes that lack it. The first, its owner, takes it from a node that had it at the
start, or else from the store; a later one asks the first that works. A node waits only for nodes before it, so none
waits in a circle, even if they disagree about who is alive.

A sender's thread stays with its piece until the receiver has written it. That is what bounds the memory in use.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, ClassVar

import numpy
import ray

from .._core.arguments import FileChoice, Settings
from .._core.errors import ChangedError, MegaError, UnreachableError
from .._core.session import Session
from .peer import Peer, PeerCounters
from .ray_calls import Outcome, attempt, outcome_of, wait_for
from .wire import Listener, Offer

if TYPE_CHECKING:
    from .. import _native

# How many pieces a node gets at once: of those that it owns, and of those that others own.
_OWNED_AT_ONCE = 8
_PULLED_AT_ONCE = 8
# How many nodes one that has a piece serves itself. With more, they pass it on among themselves.
_MOST_SERVED_DIRECTLY = 2
# After this many damaged copies of a piece, a node stops asking its peers for it.
_MOST_REFUSALS = 2
# What `accept` gives for an offer that it could not fetch.
_NOT_FETCHED = "not fetched"


@dataclasses.dataclass(frozen=True)
class Opened:
    """What a node has found when it opened the model."""

    version: str
    # Whether the version is only the one in its cache, which the store has not confirmed.
    is_stale: bool
    # A byte for each piece, which is 1 if the piece is cached.
    cached: bytes


@dataclasses.dataclass(frozen=True)
class Team:
    """The nodes that take part. A node's number is its position in both lists."""

    actors: list[Any]
    # `Opened.cached` of each.
    cached: list[bytes]


@dataclasses.dataclass(frozen=True)
class Filled:
    """What a node has once its cache is filled."""

    path: str
    left_out: list[str]
    version: str
    seconds: float


@dataclasses.dataclass(frozen=True)
class Totals:
    """The counts for a node's report, and its warnings."""

    counts: dict[str, int]
    warnings: list[str]


class _Download:
    """One node's part in bringing one version to all. Many threads call it, each for a piece."""

    def __init__(self, peer: Peer, me: int, team: Team, timeout: float) -> None:
        self.peer = peer
        self.actors = team.actors
        self.timeout = timeout
        self.cached = bytearray(team.cached[me])
        # Goes up while this node waits for another.
        self.waits = 0
        # This node's first failure. After it, the node gets no more pieces, for itself or for others.
        self.failure: MegaError | None = None
        self._me = me
        # Most nodes start with all or nothing, so this has few keys even in a large fleet.
        self._nodes_by_cached: defaultdict[bytes, list[int]] = defaultdict(list)
        for node, cached in enumerate(team.cached):
            self._nodes_by_cached[cached].append(node)
        self._failed_nodes: set[int] = set()
        self._locks = [threading.Lock() for _ in self.cached]

    def get_all(self) -> None:
        """Caches every piece, or raises the first failure."""
        count = len(self.actors)
        missing = [piece for piece, is_cached in enumerate(self.cached) if not is_cached]
        owned = {piece for piece in missing if self._is_owner(piece)}
        # Nodes start each round at different owners, so that none is asked by all at once.
        missing.sort(key=lambda piece: (piece // count, (piece - self._me) % count))
        with ThreadPoolExecutor(_OWNED_AT_ONCE) as owning, ThreadPoolExecutor(_PULLED_AT_ONCE) as pulling:
            work = [
                owning.submit(self.get_from_origin, piece) if piece in owned else pulling.submit(self._pull, piece)
                for piece in missing
            ]
            done, rest = wait(work, return_when=FIRST_EXCEPTION)
            for future in rest:
                future.cancel()
        for future in done:
            future.result()

    def get_from_origin(self, piece: int) -> None:
        """Caches `piece` from a node that had it at the start, or else from the store."""
        with self._locks[piece]:
            if self.cached[piece]:
                return
            holders = self._in_order(self._nodes(piece, had_it=True), piece + self._me)
            if not self._ask("send_cached", holders, piece):
                self._raise_failure(attempt(lambda: self.peer.read(piece)).error)
                self.cached[piece] = True

    def _pull(self, piece: int) -> None:
        """Caches `piece` from a node that comes earlier in its order, or else from its origin."""
        if self.cached[piece]:
            return
        lacking = self._in_order(self._nodes(piece, had_it=False), piece)
        if not self._ask("send", lacking, piece):
            self.get_from_origin(piece)

    def _is_owner(self, piece: int) -> bool:
        """Whether it is for this node to take `piece` from its origin."""
        holders = self._nodes(piece, had_it=True)
        lacking = self._nodes(piece, had_it=False)
        return len(lacking) <= _MOST_SERVED_DIRECTLY * len(holders) or lacking[piece % len(lacking)] == self._me

    def _nodes(self, piece: int, had_it: bool) -> list[int]:
        """The nodes that had `piece` at the start, or those that lacked it."""
        return [node for cached, nodes in self._nodes_by_cached.items() if cached[piece] == had_it for node in nodes]

    def _in_order(self, nodes: list[int], key: int) -> Iterator[int]:
        """`nodes` in the order that `key` gives on every node, without those that have failed.

        After the first, the order is shuffled, so that a dead node's share is spread over the rest.
        """
        if not nodes:
            return
        first = key % len(nodes)
        if nodes[first] not in self._failed_nodes:
            yield nodes[first]
        others = nodes[:first] + nodes[first + 1 :]
        for node in random.Random(key).sample(others, len(others)):
            if node not in self._failed_nodes:
                yield node

    def _ask(self, method: str, nodes: Iterator[int], piece: int) -> bool:
        """Has the `nodes` before this one send `piece`, one by one. Returns whether it has arrived."""
        refusals = 0
        self._raise_failure()
        for node in nodes:
            if node == self._me or refusals == _MOST_REFUSALS:
                break
            actor = self.actors[node]
            call = getattr(actor, method).remote(self.peer.version, piece, self._me)
            [outcome] = wait_for([(actor, call)], self.timeout, self._count_wait)
            if self.cached[piece]:
                return True
            # A model that has changed for that node has changed for this one too.
            self._raise_failure(outcome.error if isinstance(outcome.error, ChangedError) else None)
            if outcome.error:
                self._failed_nodes.add(node)
            else:
                refusals += 1
        return False

    def _count_wait(self) -> None:
        self.waits += 1

    def _raise_failure(self, error: MegaError | None = None) -> None:
        """Raises this node's first failure, if it has one, which may be `error`."""
        self.failure = self.failure or error
        if self.failure:
            raise self.failure


class Node:
    """The actor. The driver calls `open`, `reserve`, `join` and `fill` in turn, and other nodes ask it for pieces."""

    # Calls that wait for other calls have threads apart from them.
    THREADS: ClassVar = {
        "work": 1,
        "send": 8,
        "send_cached": 8,
        "accept": _OWNED_AT_ONCE + _PULLED_AT_ONCE,
        "heartbeat": 1,
    }

    def __init__(self, source: str, choice: FileChoice, settings: Settings) -> None:
        self._source = source
        self._choice = choice
        self._settings = settings
        self._counters = PeerCounters()
        self._session: Session | None = None
        self._peer: Peer | None = None
        self._download: _Download | None = None
        # Pieces go over plain TCP, unless Ray's own traffic is encrypted. They then go through its object store.
        self._sends_directly = os.environ.get("RAY_USE_TLS", "0").lower() in ("", "0", "false")
        # Each thread's memory for the piece that it receives. New pages would cost more than the transfer.
        self._buffers = threading.local()

    @property
    def _loader(self) -> _native.Loader:
        """Made on first use, so that a bad setting on this node fails a call rather than the actor's start."""
        self._session = self._session or Session(self._settings)
        return self._session.loader

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self, counts_waits: bool) -> Outcome:
        """A value that changes while the node works, and with `counts_waits` also while it waits for another."""
        stats = self._session.stats() if self._session else {}
        work = [(stage["operations"], stage["bytes"]) for stage in stats.values() if isinstance(stage, dict)]
        waits = self._download.waits if self._download and counts_waits else 0
        return Outcome((work, waits))

    @ray.method(concurrency_group="heartbeat")
    def totals(self) -> Outcome:
        """Gives `Totals`."""
        fetched = self._session.stats()["bytes_fetched"] if self._session else 0
        warnings = self._loader.take_warnings() if self._session else []
        return Outcome(Totals({"bytes_fetched": fetched, **self._counters.counts()}, warnings))

    @ray.method(concurrency_group="work")
    def versions(self) -> Outcome:
        """Gives the model's rows of `mega cache ls`."""
        return attempt(lambda: self._loader.cache().versions(self._source))

    @ray.method(concurrency_group="work")
    def open(self) -> Outcome:
        """Finds the model's current version, without reading its headers. Gives `Opened`."""

        def work() -> Opened:
            self._peer = None
            self._download = None
            model = self._loader.open_for_peers(self._source, choice=self._choice)
            self._peer = Peer(model, self._counters)
            return Opened(self._peer.version, model.is_stale(), model.cached_pieces())

        return attempt(work)

    @ray.method(concurrency_group="work")
    def read_headers(self) -> Outcome:
        """Fails if a prefetch would refuse the model for its headers."""
        assert self._peer
        model = self._peer.model
        return attempt(lambda: self._loader.check_headers(model, self._source, choice=self._choice))

    @ray.method(concurrency_group="work")
    def reserve(self) -> Outcome:
        """Makes room in the cache for the whole model."""
        assert self._peer
        return attempt(self._peer.model.reserve)

    @ray.method(concurrency_group="work")
    def join(self, me: int, team: Team, timeout: float) -> Outcome:
        """Makes this the node number `me` of `team`. From now on it can send and accept pieces."""
        assert self._peer
        self._download = _Download(self._peer, me, team, timeout)
        return Outcome()

    @ray.method(concurrency_group="work")
    def fill(self, pin: bool) -> Outcome:
        """Gets all pieces, and finishes as a prefetch does. Gives `Filled`."""
        began = time.monotonic()

        def work() -> Filled:
            download = self._download
            assert download
            download.get_all()
            folder = self._loader.prefetch_rest(download.peer.model, self._source, choice=self._choice, pin=pin)
            return Filled(str(folder.path), folder.left_out, folder.version, time.monotonic() - began)

        return attempt(work)

    @ray.method(concurrency_group="send")
    def send(self, version: str, piece: int, to: int) -> Outcome:
        """Gets a piece from its origin, if need be, and has node `to` accept it."""
        return attempt(lambda: self._send(version, piece, to, may_lack=True))

    @ray.method(concurrency_group="send_cached")
    def send_cached(self, version: str, piece: int, to: int) -> Outcome:
        """Has node `to` accept a piece that this node had at the start. It never waits for a third node."""
        return attempt(lambda: self._send(version, piece, to, may_lack=False))

    @ray.method(concurrency_group="accept")
    def accept(self, version: str, piece: int, data: Any, crc: int) -> Outcome:
        """Caches a piece that another node has sent or offered. Gives whether it was taken, or `_NOT_FETCHED`."""
        download = self._download_of(version)
        if download is None:
            return Outcome(False)
        if isinstance(data, Offer):
            offer, data = data, self._receive_buffer(download.peer.piece_sizes[piece])
            try:
                # This ends well before the sender's patience does, so that it can try the other way.
                offer.fetch(data.data, download.timeout / 8)
            except OSError:
                return Outcome(_NOT_FETCHED)
        outcome = attempt(lambda: download.peer.write(piece, numpy.ascontiguousarray(data), crc))
        if outcome.value:
            download.cached[piece] = True
        download.failure = download.failure or outcome.error
        return outcome

    def _receive_buffer(self, size: int) -> Any:
        if len(getattr(self._buffers, "array", ())) < size:
            self._buffers.array = numpy.empty(size, numpy.uint8)
        return self._buffers.array[:size]

    def _download_of(self, version: str) -> _Download | None:
        download = self._download
        return download if download and download.peer.version == version else None

    def _send(self, version: str, piece: int, to: int, may_lack: bool) -> None:
        download = self._download_of(version)
        if download is None:
            raise UnreachableError("the node has moved on to another version")
        if may_lack:
            download.get_from_origin(piece)
        data: Any
        data, crc = download.peer.read(piece)
        data = numpy.asarray(data)

        def call_accept(carried: object) -> Any:
            return download.actors[to].accept.remote(version, piece, carried, crc)

        timeout = download.timeout / 2
        taken = _offer(data, call_accept, timeout) if self._sends_directly else _NOT_FETCHED
        if taken == _NOT_FETCHED:
            self._sends_directly = False
            call = call_accept(data)
            # The object store has its own copy now.
            del data
            taken = _value_of(call, timeout)
        if taken:
            self._counters.add("bytes_sent", download.peer.piece_sizes[piece])


def _offer(data: Any, call_accept: Callable[[Offer], Any], timeout: float) -> object:
    """Lets another node fetch `data` from this one. Returns what its `accept` gives."""
    try:
        listener = Listener(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    except OSError:
        return _NOT_FETCHED
    deadline = time.monotonic() + timeout
    with contextlib.closing(listener):
        call = call_accept(listener.offer)
        listener.serve(data.data, lambda: time.monotonic() > deadline or bool(ray.wait([call], timeout=0)[0]), timeout)
    return _value_of(call, max(0, deadline - time.monotonic()))


def _value_of(call: Any, timeout: float) -> object:
    """What `call` gives, or `None` if it fails or is late."""
    ready, _ = ray.wait([call], timeout=timeout)
    return outcome_of(call).value if ready else None
