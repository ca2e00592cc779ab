"""Filling the caches of a process group: each piece is read by one rank, its owner, and broadcast to the rest.

Every rank works out the same owners from what each had cached at the start, so no message is spent on planning. A
failure stops a rank's reading and writing but never its broadcasts, which the other ranks count on; it is raised on all
ranks once the batch is over.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .. import _native
    from .group import Group
    from .peer import Peer

_T = TypeVar("_T")

# How many pieces a rank has on their way from the store, and into its cache.
_MOST_READS = 8
_MOST_WRITES = 4
# The most pieces that are sent before they are asked for. They should still be in the page cache when they are.
_MOST_AHEAD = 256
# A message is a piece's bytes, padding, and a trailer: the piece's CRC, or `_NO_PIECE` if its owner could not read it.
_TRAILER_SIZE = 8
_NO_PIECE = -1


def machine_id() -> str:
    """The same in all containers of a machine."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return uuid.uuid4().hex


def cache_id(folder: Path) -> str:
    """The same for ranks that share the cache `folder`, wherever each has it mounted."""
    with contextlib.suppress(OSError):
        found = os.stat(folder)
        return f"{machine_id()} {found.st_dev} {found.st_ino}"
    return uuid.uuid4().hex


@dataclasses.dataclass(frozen=True)
class RankCache:
    """What one rank had when the model was opened."""

    cache_id: str
    # A byte for each piece, which is 1 if the piece is cached.
    cached: bytes
    # Whether the store confirmed its version. If not, the rank may be unable to fetch.
    is_online: bool


@dataclasses.dataclass(frozen=True)
class _Write:
    """A received piece on its way into the cache. Its buffer is in use until then."""

    future: Future[bool]
    buffer: Any


class Broadcaster:
    """Brings pieces into the caches of all ranks. Every rank must make the same calls."""

    def __init__(self, group: Group, peer: Peer, ranks: list[RankCache]) -> None:
        self._group = group
        self._peer = peer
        self._ranks = ranks
        self._online = [rank for rank, state in enumerate(ranks) if state.is_online] or list(range(group.size))
        self._cache_id = ranks[group.rank].cache_id
        self._ranks_on_this_cache = [rank for rank, state in enumerate(ranks) if state.cache_id == self._cache_id]
        self._buffers: list[Any] = []
        # The pieces that some rank still lacks.
        self.pending: set[int] = set()
        for cached in {state.cached for state in ranks}:
            self.pending.update(piece for piece, is_cached in enumerate(cached) if not is_cached)

    def fill(self, needed: set[int], bytes_ahead: int) -> None:
        """Has every cache get the `needed` pieces, and up to `bytes_ahead` of those after them."""
        batch = sorted(needed & self.pending)
        if not batch:
            return
        sizes = self._peer.piece_sizes
        after = chain(range(batch[-1], len(sizes)), range(batch[-1]))
        following = (piece for piece in after if piece in self.pending and piece not in needed)
        most_ahead = max(_MOST_AHEAD, 2 * self._group.size)
        batch += islice(following, min(bytes_ahead // max(sizes), most_ahead))
        # Apart from the broadcasts, so that a rank that is out of memory can still tell the others.
        self._group.run(self._allocate_buffers)
        self._group.run(lambda: self._run_batch(batch))
        self.pending.difference_update(batch)

    def _allocate_buffers(self) -> str:
        """One for the broadcast, and one for each write. Their pages are taken only when they are used."""
        torch = self._group.torch
        size = _padded(max(self._peer.piece_sizes)) + _TRAILER_SIZE
        self._buffers = [torch.empty(size, dtype=torch.int8, device="cpu") for _ in range(_MOST_WRITES + 1)]
        return ""

    def _run_batch(self, batch: list[int]) -> str:
        readers = ThreadPoolExecutor(_MOST_READS, "mega-read")
        writers = ThreadPoolExecutor(_MOST_WRITES, "mega-write")
        try:
            failures = self._broadcast_all(batch, readers, writers)
        except BaseException as error:
            self._group.abandon(error)
            raise
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
            writers.shutdown(wait=False, cancel_futures=True)
        if failures:
            raise failures[0]
        self._peer.model.revalidate()
        return ""

    def _broadcast_all(
        self, batch: list[int], readers: ThreadPoolExecutor, writers: ThreadPoolExecutor
    ) -> list[BaseException]:
        """Takes part in the broadcast of each piece. Returns this rank's failures to read and to write."""
        me = self._group.rank
        owners = [self._owner(piece) for piece in batch]
        unread = (piece for piece, owner in zip(batch, owners, strict=True) if owner == me)
        reads: deque[Future[tuple[_native.Tensor, int]]] = deque()
        writes: deque[_Write] = deque()
        free_buffers, self._buffers = self._buffers, []
        failures: list[BaseException] = []
        has_stopped = False

        for piece, owner in zip(batch, owners, strict=True):
            if failures:
                has_stopped = True
            outgoing = None
            if not has_stopped:
                for upcoming in islice(unread, _MOST_READS - len(reads)):
                    reads.append(readers.submit(self._peer.read, upcoming))
                if owner == me:
                    outgoing = _result(reads.popleft(), failures)

            # The owner's read has put the piece into its own cache.
            lacking = {state.cache_id for state in self._ranks if not state.cached[piece]}
            lacking.discard(self._ranks[owner].cache_id)
            if not lacking:
                continue

            if len(writes) == _MOST_WRITES:
                oldest = writes.popleft()
                _result(oldest.future, failures)
                free_buffers.append(oldest.buffer)
            buffer = free_buffers.pop()
            crc = self._broadcast(piece, owner, outgoing, buffer)
            if crc is None:
                has_stopped = True
            if crc is not None and not has_stopped and self._cache_id in lacking and self._writer(piece) == me:
                data = buffer[: self._peer.piece_sizes[piece]]
                writes.append(_Write(writers.submit(self._peer.write, piece, data, crc), buffer))
            else:
                free_buffers.append(buffer)

        for write in writes:
            _result(write.future, failures)
        return failures

    def _broadcast(
        self, piece: int, owner: int, outgoing: tuple[_native.Tensor, int] | None, buffer: Any
    ) -> int | None:
        """Leaves the owner's `outgoing` piece in every rank's `buffer`. Returns its CRC, or `None` if it had none."""
        torch = self._group.torch
        size = self._peer.piece_sizes[piece]
        message = buffer[: _padded(size) + _TRAILER_SIZE]
        trailer = message[-_TRAILER_SIZE:].view(torch.int64)
        if outgoing is None:
            trailer.fill_(_NO_PIECE)
        else:
            data, crc = outgoing
            message[:size].copy_(torch.from_dlpack(data))
            trailer.fill_(crc)
            self._peer.counters.add("bytes_sent", size)
        self._group.broadcast(message, owner)
        received = int(trailer)
        return None if received == _NO_PIECE else received & 0xFFFFFFFF

    def _owner(self, piece: int) -> int:
        """The rank that reads `piece`: one that has it cached, or else one that can reach the store."""
        able = [rank for rank, state in enumerate(self._ranks) if state.cached[piece]] or self._online
        return able[piece % len(able)]

    def _writer(self, piece: int) -> int:
        """Of the ranks that share this rank's cache, the one that writes `piece` into it."""
        return self._ranks_on_this_cache[piece % len(self._ranks_on_this_cache)]


def _result(future: Future[_T], failures: list[BaseException]) -> _T | None:
    """Waits for `future`. If it has failed, adds its error to `failures` instead of raising it."""
    error = future.exception()
    if error is not None:
        failures.append(error)
        return None
    return future.result()


def _padded(size: int) -> int:
    """`size` rounded up, so that the trailer is aligned."""
    return -(-size // _TRAILER_SIZE) * _TRAILER_SIZE
