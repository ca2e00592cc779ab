"""The two ways by which the ranks of a group exchange their short reports: Gloo, or else the group's store.

Reports never go by NCCL. A rank that leaves cannot know whether the others will ever come for its last report, and an
NCCL collective that is left unfinished stays on the GPU, where everything that synchronises waits behind it.
"""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from typing import Any, Protocol

# What a report may take, in bytes. Gloo needs all to be of one size.
_REPORT_SIZE = 1024
# Seconds that a rank on its way out waits for the others to hear of it, before it lets its own exception show.
_LEAVE_TIMEOUT = 5.0


class Reports(Protocol):
    """In each round, every rank makes one of the two calls."""

    def exchange(self, mine: bytes) -> list[bytes]:
        """Every rank's report, perhaps with spaces after it."""

    def leave(self, mine: bytes) -> None:
        """Sends a report without needing the others', and returns soon even if they never come."""


class GlooReports:
    """For a group that has a backend for tensors on the CPU."""

    def __init__(self, pg: object) -> None:
        self._torch = sys.modules["torch"]
        self._distributed = sys.modules["torch.distributed"]
        self._pg = pg

    def exchange(self, mine: bytes) -> list[bytes]:
        buffers, work = self._start(mine)
        work.wait()
        return list(map(bytes, buffers))

    def leave(self, mine: bytes) -> None:
        deadline = time.monotonic() + _LEAVE_TIMEOUT
        _, work = self._start(mine)
        while not work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _start(self, mine: bytes) -> tuple[list[bytearray], Any]:
        """Starts an all-gather. Returns the buffers that it fills, and its handle."""
        buffers = [bytearray(_REPORT_SIZE) for _ in range(self._distributed.get_world_size(self._pg))]
        outputs = [self._torch.frombuffer(buffer, dtype=self._torch.uint8) for buffer in buffers]
        padded = self._torch.frombuffer(bytearray(mine.ljust(_REPORT_SIZE)), dtype=self._torch.uint8)
        return buffers, self._distributed.all_gather(outputs, padded, group=self._pg, async_op=True)


class StoreReports:
    """For a group that has only NCCL. It uses the key-value store through which the ranks have found each other."""

    def __init__(self, pg: Any) -> None:
        distributed = sys.modules["torch.distributed"]
        self._store = distributed.PrefixStore("mega", pg.get_group_store())
        self._rank = distributed.get_rank(pg)
        self._size = distributed.get_world_size(pg)
        # The store's server may be a thread of the job's first rank, and then ends with it.
        self._may_serve_store = distributed.get_rank() == 0

    def exchange(self, mine: bytes) -> list[bytes]:
        round_number = self._post(mine)
        reports: list[bytes] = self._store.multi_get([f"{round_number}/{rank}" for rank in range(self._size)])
        # Every rank has posted in this round, so none needs the last one any more.
        self._store.delete_key(f"{round_number - 1}/{self._rank}")
        if self._rank == 0:
            self._store.delete_key(f"{round_number - 1}/finished")
            self._store.delete_key(f"{round_number - 1}/all finished")
        self._finish(round_number)
        return reports

    def leave(self, mine: bytes) -> None:
        self._finish(self._post(mine))

    def _post(self, mine: bytes) -> int:
        """Returns the round's number. The store counts the rounds, since they go on from one model to the next."""
        round_number: int = self._store.add(f"rounds/{self._rank}", 1)
        self._store.set(f"{round_number}/{self._rank}", mine)
        return round_number

    def _finish(self, round_number: int) -> None:
        """Keeps the store's server alive until all ranks have their reports, since any round may be the last."""
        with contextlib.suppress(RuntimeError):
            if self._store.add(f"{round_number}/finished", 1) == self._size:
                self._store.set(f"{round_number}/all finished", b"yes")
            if self._may_serve_store:
                self._store.wait([f"{round_number}/all finished"], datetime.timedelta(seconds=_LEAVE_TIMEOUT))
