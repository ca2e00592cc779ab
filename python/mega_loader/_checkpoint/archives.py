"""Finds a tensor's elements in what `torch.save` has written for it, from the first bytes alone.

That is a ZIP archive: a small pickle, a few small entries, and then the storage, all uncompressed. Its directory is at
its end, and reading that would fetch a block that a rank may have no other use for.
"""

from __future__ import annotations

import dataclasses
import re
import struct

import torch

from .pickles import load_as_stubs
from .reading import counts

# The storage starts well within this many bytes.
HEAD_SIZE = 4096

# The dtypes that have a class of storage. For the newer ones, the pickle names the dtype itself.
_STORAGE_CLASSES = {
    torch.bfloat16: "torch.BFloat16Storage",
    torch.bool: "torch.BoolStorage",
    torch.complex64: "torch.ComplexFloatStorage",
    torch.complex128: "torch.ComplexDoubleStorage",
    torch.float16: "torch.HalfStorage",
    torch.float32: "torch.FloatStorage",
    torch.float64: "torch.DoubleStorage",
    torch.int8: "torch.CharStorage",
    torch.int16: "torch.ShortStorage",
    torch.int32: "torch.IntStorage",
    torch.int64: "torch.LongStorage",
    torch.uint8: "torch.ByteStorage",
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a tensor lies in its archive."""

    dtype: torch.dtype
    # Of its first element, in bytes.
    start: int
    # In elements.
    strides: torch.Size

    def span(self, cuts: list[range]) -> range:
        """The bytes from the first to the last element that `cuts` take. No cut may be empty."""
        first = sum(cut[0] * stride for cut, stride in zip(cuts, self.strides, strict=True))
        last = sum(cut[-1] * stride for cut, stride in zip(cuts, self.strides, strict=True))
        return range(self.start + first * self.dtype.itemsize, self.start + (last + 1) * self.dtype.itemsize)

    def view(self, span: torch.Tensor, cuts: list[range]) -> torch.Tensor:
        """The elements that `cuts` take, given the bytes of their `span`."""
        return span.view(self.dtype).as_strided([len(cut) for cut in cuts], self.strides)


def find_layout(head: bytearray, size: int, dtype: torch.dtype, shape: torch.Size) -> Layout | None:
    """`head` starts an archive of `size` bytes. `None` unless that holds a plain tensor of this dtype and shape."""
    pickle_start = _entry_start(head, b"data.pkl")
    storage_start = _entry_start(head, b"data/0")
    order_start = _entry_start(head, b"byteorder")
    if pickle_start is None or storage_start is None or storage_start % dtype.itemsize:
        return None
    if order_start is not None and not head.startswith(b"little", order_start):
        return None
    try:
        tensor = load_as_stubs(head[pickle_start:])
        # Any further argument would say that the elements are negated or conjugated.
        if tensor.name == "torch._utils._rebuild_tensor_v2":
            (_, storage_class, key, _, length), offset, saved_shape, strides, _, _ = tensor.args
            has_dtype = storage_class.name == _STORAGE_CLASSES.get(dtype)
            storage_size = length * dtype.itemsize
        elif tensor.name == "torch._utils._rebuild_tensor_v3":
            (_, _, key, _, storage_size), offset, saved_shape, strides, _, _, saved_dtype = tensor.args
            has_dtype = saved_dtype.name == str(dtype)
        else:
            return None
        offset, storage_size = counts([offset, storage_size])
        layout = Layout(dtype, storage_start + offset * dtype.itemsize, counts(strides))
        is_within_storage = layout.span(list(map(range, shape))).stop <= storage_start + storage_size <= size
        return layout if key == "0" and has_dtype and counts(saved_shape) == shape and is_within_storage else None
    except Exception:
        return None


def _entry_start(head: bytearray, name: bytes) -> int | None:
    """Where the bytes of the entry `name` start, if `head` has its local header and it is not compressed."""
    path = b"archive/" + name
    # The signature, four bytes, the method, sixteen bytes, the lengths of the path and the extra field, and the path.
    header = rb"PK\x03\x04.{4}\x00\x00.{16}" + re.escape(struct.pack("<H", len(path))) + b"(..)" + re.escape(path)
    found = re.search(header, head, re.DOTALL)
    return found.end() + int.from_bytes(found[1], "little") if found else None
