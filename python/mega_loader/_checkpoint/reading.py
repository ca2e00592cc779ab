"""What the kinds of checkpoint have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Protocol

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import ReadItem


class Checkpoint(Protocol):
    """One version of a checkpoint. It saves each tensor as one or more boxes, which PyTorch calls chunks."""

    metadata: Metadata

    def read(self, items: Sequence[ReadItem]) -> Iterator[tuple[ReadItem, torch.Tensor | BytesIO]]:
        """Yields each item with its value in host memory, in the order that is fastest to read. None may be empty."""


def cuts_of(item: ReadItem) -> list[range]:
    """The part of its chunk that `item` asks for, in each dimension."""
    return [range(start, start + length) for start, length in zip(item.storage_offsets, item.lengths, strict=True)]


def narrow(chunk: torch.Tensor, item: ReadItem) -> torch.Tensor:
    """A view of the part of `chunk` that `item` asks for."""
    return chunk[tuple(slice(cut.start, cut.stop) for cut in cuts_of(item))]


def counts(values: object) -> torch.Size:
    """`values`, which come from a file. Raises `ValueError` unless they are a list of numbers that can be sizes."""
    if not isinstance(values, (list, tuple)) or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size or an offset is not a count")
    return torch.Size(values)
