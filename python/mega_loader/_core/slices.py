"""Indexing a tensor that has not been read."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .dtypes import is_packed
from .errors import BadIndexError
from .frameworks import Framework

if TYPE_CHECKING:
    from .._native import Tensor, TensorInfo

# The length of every ggml block divides this.
_LARGEST_BLOCK = 256
_HINT = "index with integers, slices, `...` and None"


class TensorSlice:
    """A tensor from `Model.get_slice`. Indexing it gives what indexing `get_tensor` would, in memory of its own."""

    def __init__(self, info: TensorInfo, framework: Framework, read: Callable[[list[range]], Tensor]) -> None:
        """`read` takes an ascending range for each dimension, counted in the file's values."""
        self._info = info
        self._framework = framework
        self._read = read

    def get_shape(self) -> list[int]:
        """The shape that `get_tensor` gives."""
        return self._framework.shape(self._info)

    def get_dtype(self) -> str:
        """The dtype in the file, spelled as in safetensors or ggml."""
        return self._info.dtype

    def __getitem__(self, index: object) -> Any:
        dtype, stored = self._info.dtype, self._info.shape
        _, whole = self._framework.layout(self._info)
        spans, shape = _resolve(index, whole)
        if 0 in shape:
            return self._framework.tensor(self._read([range(0)] * len(stored)), shape=shape)
        # `cuts` is what is read. `pick` then reverses what was asked for backwards, and trims packed groups.
        cuts = [_forwards(span) for span in spans]
        pick = [slice(None, None, -1) if span.step < 0 and len(span) > 1 else slice(None) for span in spans]
        if is_packed(dtype):
            values = 2 if dtype == "F4" else math.gcd(stored[-1], _LARGEST_BLOCK)
            cuts[-1], pick[-1] = _widen(spans[-1], values, whole[-1] * values // stored[-1])
        needs_pick = any(cut != slice(None) for cut in pick)
        return self._framework.tensor(self._read(cuts), tuple(pick) if needs_pick else (), shape)


def _resolve(index: object, whole: list[int]) -> tuple[list[range], list[int]]:
    """The positions that an index takes in each dimension, and the shape of its result."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise BadIndexError("an index can hold only one `...`", _HINT)
    if given > len(whole):
        raise BadIndexError(f"{given} indices are too many for the shape {whole}", "give at most one a dimension")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(whole) - given)

    spans: list[range] = []
    shape = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        spans.append(_span(item, whole[len(spans)], len(spans)))
        if isinstance(item, slice):
            shape.append(len(spans[-1]))
    return spans, shape


def _span(item: Any, length: int, dim: int) -> range:
    try:
        if isinstance(item, slice):
            return range(length)[item]
        # Both have `__index__`, and yet mean a mask or a gather to a framework.
        if getattr(item, "ndim", 0) or "bool" in str(getattr(item, "dtype", type(item))):
            raise TypeError
        position = operator.index(item)
    except (TypeError, ValueError):
        raise BadIndexError(f"a tensor cannot be sliced by {item!r}", _HINT) from None
    if not -length <= position < length:
        message = f"index {position} is out of bounds for dimension {dim}, of length {length}"
        raise BadIndexError(message, "`get_shape()` gives the lengths")
    return range(position % length, position % length + 1)


def _forwards(span: range) -> range:
    """The same positions, in ascending order. There must be at least one."""
    step = abs(span.step) if len(span) > 1 else 1
    return range(min(span[0], span[-1]), max(span[0], span[-1]) + 1, step)


def _widen(span: range, values: int, width: int) -> tuple[range, slice]:
    """The cut of whole groups that covers `span`, and where `span` lies in it.

    A group is `values` long in the file and `width` long in the framework.
    """
    forwards = _forwards(span)
    start, stop, step = forwards.start, forwards.stop, forwards.step
    first_group = start // width
    end_group = -(-stop // width)
    cut = range(first_group * values, end_group * values)
    offset = first_group * width
    if span == range(offset, end_group * width):
        return cut, slice(None)
    if span.step > 0:
        return cut, slice(start - offset, stop - offset, step)
    return cut, slice(stop - 1 - offset, start - 1 - offset if start > offset else None, -step)
