"""Weight files as a checkpoint.

In an ordinary model, each tensor is one chunk. In PyTorch's sharded safetensors, each rank has saved its chunks under
the whole tensors' names, and each file's metadata says where in those tensors they lie.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem

from .._core.dtypes import is_packed
from .._core.errors import InvalidFormatError
from .._core.frameworks import make_framework
from .reading import counts, cuts_of

if TYPE_CHECKING:
    from .._native import Model

_SHARDING_KEY = "DCP_SHARDING_INFO"
_INCOMPLETE_HINT = "the folder must hold the files of all ranks of one save, and of no other"


class Weights:
    """With `is_by_file`, `model` is from `open_files`, and each of its names starts with that of a file."""

    def __init__(self, model: Model, is_by_file: bool) -> None:
        self._model = model
        self._framework = make_framework("pt")
        self._infos = model.tensors()
        # Where in `_infos` each chunk is.
        self._positions: dict[MetadataIndex, int] = {}
        tensors: dict[str, TensorStorageMetadata] = {}

        shardings = {file: _read_sharding(file, metadata) for file, metadata in model.metadata().items()}
        for position, info in enumerate(self._infos):
            key = info.name.partition("/")[2] if is_by_file else info.name
            file = model.file_of(info.name)
            dtype, shape = self._framework.layout(info)
            sharding = shardings[file]
            offsets = torch.Size([0] * len(shape)) if sharding is None else sharding.get(key)
            if offsets is None or len(offsets) != len(shape):
                raise InvalidFormatError(f"`{file}` does not say where its part of {key!r} belongs", "save it again")

            # No file has the whole tensor's shape, so it is taken to be as large as its chunks reach.
            ends = torch.Size(map(sum, zip(offsets, shape, strict=True)))
            tensor = tensors.setdefault(key, TensorStorageMetadata(TensorProperties(dtype), ends, []))
            if tensor.properties.dtype != dtype or len(tensor.size) != len(shape):
                raise InvalidFormatError(f"`{file}` has another kind of {key!r} than the others", _INCOMPLETE_HINT)
            tensor.size = torch.Size(map(max, tensor.size, ends))
            if 0 not in shape:
                tensor.chunks.append(ChunkStorageMetadata(offsets, torch.Size(shape)))
                self._positions[MetadataIndex(key, offsets)] = position

        for key, tensor in tensors.items():
            _check_is_covered(key, tensor)
        self.metadata = Metadata(dict(tensors))

    def read(self, items: Sequence[ReadItem]) -> Iterator[tuple[ReadItem, torch.Tensor]]:
        items = sorted(items, key=lambda item: self._positions[item.storage_index])
        infos = [self._infos[self._positions[item.storage_index]] for item in items]
        slices = []
        for item, info in zip(items, infos, strict=True):
            # PyTorch counts the last dimension of a packed dtype in bytes, so that one is cut after the read.
            slices.append((info.name, cuts_of(item)[:-1] if is_packed(info.dtype) else cuts_of(item)))
        stream = self._model.stream_slices(slices)
        for item, info in zip(items, infos, strict=True):
            loaded = stream.take()
            assert loaded
            tensor = self._framework.tensor(loaded)
            if is_packed(info.dtype):
                tensor = tensor.narrow(-1, item.storage_offsets[-1], item.lengths[-1])
            yield item, tensor


def _read_sharding(file: str, metadata: dict[str, Any]) -> dict[str, torch.Size] | None:
    """The offsets of each of a file's chunks, or `None` if it holds whole tensors."""
    if _SHARDING_KEY not in metadata:
        return None
    try:
        return {key: counts(chunk["saved_offsets"]) for key, chunk in json.loads(metadata[_SHARDING_KEY]).items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InvalidFormatError(f"the {_SHARDING_KEY} of `{file}` cannot be read", "save it again") from None


def _check_is_covered(key: str, tensor: TensorStorageMetadata) -> None:
    """PyTorch would leave the elements that no chunk has as they are, and say nothing."""
    saved = sum(math.prod(chunk.sizes) for chunk in tensor.chunks)
    has_twins = len({chunk.offsets for chunk in tensor.chunks}) < len(tensor.chunks)
    if has_twins or saved != math.prod(tensor.size):
        message = f"the saved parts of {key!r} do not make up one tensor of the shape {list(tensor.size)}"
        raise InvalidFormatError(message, _INCOMPLETE_HINT)
