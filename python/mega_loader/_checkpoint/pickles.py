"""Reads pickles without importing or calling anything that they name.

Each class or function in a pickle becomes a new subclass of `Stub`, which only records how it was used. The caller
picks the plain values out of the result.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, ClassVar


class Stub:
    """Stands for an object that a pickle would have made by calling `name` with `args`, and then given `state`."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Stub:
        stub = super().__new__(cls)
        stub.args = args
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    # What a pickle puts into a subclass of dict or list is dropped.
    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, values: object) -> None:
        pass


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return type("Stub", (Stub,), {"name": f"{module}.{name}"})

    def persistent_load(self, persistent_id: Any) -> Any:
        return persistent_id


def load_as_stubs(data: bytes | bytearray) -> Any:
    """The first pickle in `data`. Like `pickle.loads`, it may raise any exception if that is malformed."""
    return _StubUnpickler(io.BytesIO(data)).load()
