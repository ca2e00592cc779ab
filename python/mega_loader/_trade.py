"""Filling the caches of a process group: each piece is read by one rank, and broadcast."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import _native
    from ._group import Group
    from ._pieces import Pieces, Tally

# Pieces that a rank has on their way from the store, and into its cache.
_READS, _WRITES = 8, 4
# The most that is traded before it is asked for. It should still be in the page cache when it is.
_MOST_AHEAD = 256
# After a piece's bytes, aligned: its seal, or this if the sender could not read it.
_NO_PIECE = -1


def machine() -> str:
    """The same in all containers of a machine."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return uuid.uuid4().hex


def name_cache(folder: Path) -> str:
    """The same for ranks that share it, wherever each has it mounted."""
    with contextlib.suppress(OSError):
        found = os.stat(folder)
        return f"{machine()} {found.st_dev} {found.st_ino}"
    return uuid.uuid4().hex


class Trade:
    """Every rank works out the same plan, from what each had at the start."""

    def __init__(
        self, group: Group, pieces: Pieces, tally: Tally, caches: list[str], held: list[bytes], online: list[int]
    ) -> None:
        self._group, self._pieces, self._tally = group, pieces, tally
        self._caches, self._held, self._online = caches, held, online or list(range(group.size))
        self._neighbours = [rank for rank, cache in enumerate(caches) if cache == caches[group.rank]]
        self._spare: list[Any] = []
        self.pending = {piece for flags in set(held) for piece, is_held in enumerate(flags) if not is_held}

    def bring(self, needed: set[int], ahead: int) -> None:
        """Has every cache get the `needed` pieces, and up to `ahead` bytes of those after them."""
        if not (batch := sorted(needed & self.pending)):
            return
        sizes = self._pieces.sizes
        after = chain(range(batch[-1], len(sizes)), range(batch[-1]))
        following = (piece for piece in after if piece in self.pending and piece not in needed)
        batch += islice(following, min(ahead // max(sizes), max(_MOST_AHEAD, 2 * self._group.size)))
        self._group.run(self._make_rooms)
        self._group.run(lambda: self._trade(batch))
        self.pending.difference_update(batch)

    def _make_rooms(self) -> str:
        """One for the broadcast, and one for each write. Their pages are taken only when they are used."""
        torch, size = self._group.torch, _aligned(max(self._pieces.sizes)) + 8
        self._spare = [torch.empty(size, dtype=torch.int8, device="cpu") for _ in range(_WRITES + 1)]
        return ""

    def _owner(self, piece: int) -> int:
        able = [rank for rank, flags in enumerate(self._held) if flags[piece]] or self._online
        return able[piece % len(able)]

    def _trade(self, batch: list[int]) -> str:
        readers, writers = ThreadPoolExecutor(_READS, "mega-read"), ThreadPoolExecutor(_WRITES, "mega-write")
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
        self._pieces.exchange.confirm()
        return ""

    def _broadcast_all(
        self, batch: list[int], readers: ThreadPoolExecutor, writers: ThreadPoolExecutor
    ) -> list[BaseException]:
        """A failure stops the reading and writing, but not the broadcasts, which the other ranks count on."""
        group, torch, sizes = self._group, self._group.torch, self._pieces.sizes
        owners = [self._owner(piece) for piece in batch]
        mine = (piece for piece, owner in zip(batch, owners, strict=True) if owner == group.rank)
        reads: deque[Future[tuple[_native.Tensor, int]]] = deque()
        writes: deque[tuple[Future[bool], Any]] = deque()
        spare, self._spare = self._spare, []
        failures: list[BaseException] = []
        has_stopped = False

        def settle(work: Future[Any]) -> Any:
            if (error := work.exception()) is None:
                return work.result()
            failures.append(error)
            return None

        for piece, owner in zip(batch, owners, strict=True):
            if not (has_stopped := has_stopped or bool(failures)):
                reads.extend(readers.submit(self._pieces.read, due) for due in islice(mine, _READS - len(reads)))
            read = settle(reads.popleft()) if owner == group.rank and not has_stopped else None
            lacking = {cache for cache, flags in zip(self._caches, self._held, strict=True) if not flags[piece]}
            if not (lacking := lacking - {self._caches[owner]}):
                continue
            if len(writes) == _WRITES:
                settle(writes[0][0])
                spare.append(writes.popleft()[1])
            size, end, room = sizes[piece], _aligned(sizes[piece]), spare.pop()
            trailer = room[end : end + 8].view(torch.int64)
            trailer.fill_(read[1] if read else _NO_PIECE)
            if read:
                room[:size].copy_(torch.from_dlpack(read[0]))
                self._tally.add("bytes_sent", size)
            group.broadcast(room[: end + 8], owner)
            seal = int(trailer)
            has_stopped |= seal == _NO_PIECE
            is_writer = self._neighbours[piece % len(self._neighbours)] == group.rank
            if is_writer and self._caches[group.rank] in lacking and not has_stopped:
                writes.append((writers.submit(self._pieces.write, piece, room[:size], seal & 0xFFFFFFFF), room))
            else:
                spare.append(room)
        for write, _ in writes:
            settle(write)
        return failures


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
