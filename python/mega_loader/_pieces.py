"""One version of a model as the pieces that ranks and nodes trade."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from ._errors import CorruptError

if TYPE_CHECKING:
    from . import _native


class Tally:
    """What a member has traded. Any thread may add to it."""

    def __init__(self) -> None:
        self._counts, self._lock = {"bytes_received": 0, "bytes_sent": 0, "refused": 0}, threading.Lock()

    def add(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount

    def counts(self) -> dict[str, int]:
        return dict(self._counts)


class Pieces:
    def __init__(self, exchange: _native.Exchange, tally: Tally) -> None:
        self.exchange, self._tally = exchange, tally
        self.version, self.sizes = exchange.version(), exchange.sizes()

    def read(self, piece: int) -> tuple[_native.Tensor, int]:
        """A piece from the cache, or else from the store, and the seal that its receiver checks."""
        return self.exchange.read(piece)

    def write(self, piece: int, data: Any, seal: int) -> bool:
        """Caches a piece, which is a flat tensor of PyTorch's or NumPy's. False if it fails its checks."""
        address = data.data_ptr() if hasattr(data, "data_ptr") else data.ctypes.data
        try:
            self.exchange.write(piece, ("piece", "U8", [data.nbytes], "cpu", address, data), seal)
        except CorruptError:
            self._tally.add("refused", 1)
            return False
        self._tally.add("bytes_received", data.nbytes)
        return True
