"""One peer's side of sharing a model: reading the pieces that it sends, and caching those that it receives.

Peers that have the same version number their pieces alike. A piece travels with a CRC, and one that fails its checks
is never cached. Carrying the pieces is left to `broadcast` and `ray_node`.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from .._core.errors import CorruptError
from .._core.memory import Memory

if TYPE_CHECKING:
    from .. import _native


class PeerCounters:
    """What a peer has sent, received and refused. Any thread may add to it."""

    def __init__(self) -> None:
        self._counts = {"bytes_received": 0, "bytes_sent": 0, "refused": 0}
        self._lock = threading.Lock()

    def add(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount

    def counts(self) -> dict[str, int]:
        return dict(self._counts)


class Peer:
    """The pieces of one version of a model, in this process's cache."""

    def __init__(self, model: _native.PeerModel, counters: PeerCounters) -> None:
        self.model = model
        self.counters = counters
        self.version = model.version()
        self.piece_sizes = model.piece_sizes()

    def read(self, piece: int) -> tuple[_native.Tensor, int]:
        """A piece from the cache, or else from the store, and the CRC that its receiver checks."""
        found = self.model.read(piece)
        return found.data, found.crc

    def write(self, piece: int, data: Any, crc: int) -> bool:
        """Caches a piece, which is a flat tensor of PyTorch's or NumPy's. False if it fails its checks."""
        address = data.data_ptr() if hasattr(data, "data_ptr") else data.ctypes.data
        try:
            self.model.write(piece, Memory("piece", "U8", [data.nbytes], "cpu", address, data), crc=crc)
        except CorruptError:
            self.counters.add("refused", 1)
            return False
        self.counters.add("bytes_received", data.nbytes)
        return True
