"""A folder in the own format of torch.distributed.checkpoint.

Each `.distcp` file is a run of archives from `torch.save`: one for each chunk, and one for each value that is not a
tensor. The pickle `.metadata` says which is where. PyTorch's own reader would run any code in that pickle or in those
values. Here the first is read as stubs, and the others by PyTorch's loader for weights only.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from .._core.errors import InvalidFormatError, NotFoundError, UnsupportedError
from .._core.frameworks import make_framework
from .archives import HEAD_SIZE, Layout, find_layout
from .pickles import load_as_stubs
from .reading import counts, cuts_of, narrow

if TYPE_CHECKING:
    from .._native import Model

METADATA = ".metadata"

_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DAMAGED_HINT = "the save or the copy may not have finished; copy or save the checkpoint again"


@dataclasses.dataclass(frozen=True, order=True)
class _Archive:
    """Where one chunk or value is saved."""

    file: str
    offset: int
    size: int


class Distcp:
    """`model` is from `open_files`, and has `.metadata`. `label` names its folder in errors."""

    def __init__(self, model: Model, label: str) -> None:
        self._model = model
        self._label = label
        self._framework = make_framework("pt")
        self._file_sizes = {info.name.removesuffix("/"): info.size for info in model.tensors()}
        pickled = _to_bytes(self._framework.tensor(model.read(f"{METADATA}/")))
        try:
            fields = load_as_stubs(pickled).state
            entries = {_text(key): _read_entry(entry) for key, entry in fields["state_dict_metadata"].items()}
            self.metadata = Metadata(entries, _read_paths(fields.get("planner_data")))
            places = {_read_index(index): place.state for index, place in fields["storage_data"].items()}
            self._archives = {index: _read_archive(place) for index, place in places.items()}
            # The dtype and the shape of each chunk.
            self._chunks: dict[MetadataIndex, tuple[torch.dtype, torch.Size]] = {}
            for key, entry in entries.items():
                if isinstance(entry, TensorStorageMetadata):
                    for chunk in entry.chunks:
                        self._chunks[MetadataIndex(key, chunk.offsets)] = entry.properties.dtype, chunk.sizes
        except Exception as error:
            message = f"the `{METADATA}` of `{label}` is not one that torch.distributed.checkpoint writes"
            raise InvalidFormatError(message, _DAMAGED_HINT) from error
        if any(place.get("transform_descriptors") for place in places.values()):
            message = f"`{label}` was saved with an extension, such as compression"
            raise UnsupportedError(message, "run `mega prefetch`, and give its folder to PyTorch's FileSystemReader")
        self._check_files()

    def _check_files(self) -> None:
        """Raises unless all data files are there, and long enough."""
        for archive in self._archives.values():
            if archive.file not in self._file_sizes:
                message = f"`{self._label}` lacks {archive.file!r}, which its `{METADATA}` names"
                raise NotFoundError(message, _DAMAGED_HINT)
            if archive.offset + archive.size > self._file_sizes[archive.file]:
                message = f"{archive.file!r} in `{self._label}` is shorter than its `{METADATA}` says"
                raise InvalidFormatError(message, _DAMAGED_HINT)

    def read(self, items: Sequence[ReadItem]) -> Iterator[tuple[ReadItem, torch.Tensor | BytesIO]]:
        items = sorted(items, key=self._archive_of)
        layouts = self._find_layouts([item for item in items if self._is_part_of_chunk(item)])
        spans = []
        for item in items:
            layout = layouts.get(item.storage_index)
            spans.append(layout.span(cuts_of(item)) if layout else range(self._archive_of(item).size))
        for item, data in zip(items, self._stream(items, spans), strict=True):
            if layout := layouts.get(item.storage_index):
                yield item, layout.view(data, cuts_of(item))
            elif item.type == LoadItemType.BYTE_IO:
                # The planner is going to unpickle it with no limits, so it gets a new pickle of what has passed.
                value = BytesIO()
                torch.save(self._load_safely(item, data), value)
                value.seek(0)
                yield item, value
            else:
                yield item, self._tensor_in_archive(item, data)

    def _archive_of(self, item: ReadItem) -> _Archive:
        if item.storage_index not in self._archives:
            message = f"the `{METADATA}` of `{self._label}` does not say where {item.storage_index.fqn!r} is"
            raise InvalidFormatError(message, _DAMAGED_HINT)
        return self._archives[item.storage_index]

    def _is_part_of_chunk(self, item: ReadItem) -> bool:
        return item.type == LoadItemType.TENSOR and item.lengths != self._chunks[item.storage_index][1]

    def _stream(self, items: Sequence[ReadItem], spans: Sequence[range]) -> Iterator[torch.Tensor]:
        """The bytes of a span of each item's archive."""
        slices = []
        for archive, span in zip(map(self._archive_of, items), spans, strict=True):
            slices.append((f"{archive.file}/", [range(archive.offset + span.start, archive.offset + span.stop)]))
        stream = self._model.stream_slices(slices)
        while loaded := stream.take():
            yield self._framework.tensor(loaded)

    def _find_layouts(self, items: Sequence[ReadItem]) -> dict[MetadataIndex, Layout | None]:
        """Reads the start of each item's archive."""
        heads = self._stream(items, [range(min(HEAD_SIZE, self._archive_of(item).size)) for item in items])
        return {item.storage_index: self._layout(item, head) for item, head in zip(items, heads, strict=True)}

    def _layout(self, item: ReadItem, data: torch.Tensor) -> Layout | None:
        return find_layout(_to_bytes(data[:HEAD_SIZE]), self._archive_of(item).size, *self._chunks[item.storage_index])

    def _tensor_in_archive(self, item: ReadItem, data: torch.Tensor) -> torch.Tensor:
        """The part that `item` asks for, given all of its archive."""
        if layout := self._layout(item, data):
            span = layout.span(cuts_of(item))
            return layout.view(data[span.start : span.stop], cuts_of(item))
        chunk = self._load_safely(item, data)
        if not isinstance(chunk, torch.Tensor) or chunk.shape != self._chunks[item.storage_index][1]:
            message = f"{item.storage_index.fqn!r} in `{self._label}` is not the tensor that `{METADATA}` describes"
            raise InvalidFormatError(message, _DAMAGED_HINT)
        return narrow(chunk, item)

    def _load_safely(self, item: ReadItem, data: torch.Tensor) -> Any:
        subject = f"{item.storage_index.fqn!r} in `{self._label}`"
        archive = _to_bytes(data)
        # For anything but ZIP, `torch.load` would try older formats, which have had ways round `weights_only`.
        if not archive.startswith(b"PK\x03\x04"):
            raise InvalidFormatError(f"{subject} was not written by `torch.save`", _DAMAGED_HINT)
        try:
            return torch.load(BytesIO(archive), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            hint = "leave it out of the state dict, or allow its classes with `torch.serialization.add_safe_globals`"
            raise UnsupportedError(f"{subject} cannot be loaded without running code that it names", hint) from error
        except Exception as error:
            raise InvalidFormatError(f"{subject} is damaged", _DAMAGED_HINT) from error


def _to_bytes(data: torch.Tensor) -> bytearray:
    """The bytes of a flat tensor of uint8. This needs no NumPy."""
    copy = bytearray(len(data))
    if copy:
        torch.frombuffer(copy, dtype=torch.uint8).copy_(data)
    return copy


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _read_size(stub: Any) -> torch.Size:
    return counts(stub.args[0])


def _read_entry(stub: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    if stub.name.endswith(".BytesStorageMetadata"):
        return BytesStorageMetadata()
    # The state of `TensorProperties` is a tuple that starts with the dtype.
    dtype = _DTYPES[stub.state["properties"].state[0].name]
    chunks = []
    for chunk in stub.state["chunks"]:
        sizes = _read_size(chunk.state["sizes"])
        if 0 not in sizes:
            chunks.append(ChunkStorageMetadata(_read_size(chunk.state["offsets"]), sizes))
    return TensorStorageMetadata(TensorProperties(dtype), _read_size(stub.state["size"]), chunks)


def _read_index(stub: Any) -> MetadataIndex:
    offset = stub.state.get("offset")
    return MetadataIndex(_text(stub.state["fqn"]), None if offset is None else _read_size(offset))


def _read_archive(place: dict[str, Any]) -> _Archive:
    offset, size = counts([place["offset"], place["length"]])
    return _Archive(_text(place["relative_path"]), offset, size)


def _read_paths(planner_data: object) -> dict[str, tuple[str | int, ...]] | None:
    """Each key's path in the nested state dict, as the default planner saves it. Other planners' data is dropped."""

    def is_path(path: object) -> bool:
        return isinstance(path, tuple) and all(isinstance(step, (str, int)) for step in path)

    return planner_data if isinstance(planner_data, dict) and all(map(is_path, planner_data.values())) else None
