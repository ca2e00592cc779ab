"""`.megakv` sidecars: saved attention keys and values."""

from __future__ import annotations

import dataclasses
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .. import _native
from .._core.arguments import Settings, Source
from .._core.dtypes import SAFETENSORS_NAMES, DType
from .._core.errors import InvalidArgumentError, InvalidFormatError
from .._core.loading import load_tensor
from .._core.local import local_path, os_errors
from .._core.session import Session
from .metadata import Header
from .values import plain_metadata, valid_text, whole_number

if TYPE_CHECKING:
    from typing_extensions import Unpack

_REQUIRED_FIELDS = ("data", "logical_dtype", "name", "shape")
# The numbers that an entry may have, each with its width in bits. They default to 0.
_NUMBER_FIELDS = {
    "layer_id": 32,
    "kv_role": 32,
    "sequence_id": 64,
    "token_start": 64,
    "token_count": 64,
    "flags": 32,
    "codec": 32,
    "shuffle_elem_size": 32,
}


@dataclasses.dataclass(frozen=True)
class KvEntry:
    """One tensor of a sidecar. `kv_role` is 1 for keys and 2 for values."""

    entry_id: int
    name: str
    layer_id: int
    kv_role: int
    sequence_id: int
    token_start: int
    token_count: int
    shape: list[int]
    dtype: DType | str
    logical_nbytes: int


class KvCache:
    """The header of a sidecar: `src`, `metadata`, `entries` and `entries_by_name`."""

    def __init__(self, header: Header) -> None:
        self.src, self.metadata = header.src, header.metadata
        identities = self.metadata.pop("mega.kv.entries", None)
        if not isinstance(identities, dict):
            raise InvalidFormatError(f"`{self.src}` is not a key-value cache", "open weights with `mega_open`")
        self.entries = []
        for entry_id, (name, tensor) in enumerate(header.tensors.items()):
            identity = identities[name]
            entry = KvEntry(
                entry_id=entry_id,
                name=name,
                layer_id=identity["layer"],
                kv_role=identity["role"],
                sequence_id=identity["sequence"],
                token_start=identity["token_start"],
                token_count=identity["token_count"],
                shape=tensor.shape,
                dtype=tensor.dtype,
                logical_nbytes=tensor.logical_nbytes,
            )
            self.entries.append(entry)
        self.entries_by_name = {entry.name: entry for entry in self.entries}

    def select_entries(
        self, *, layer_id: int | None = None, kv_role: int | None = None, sequence_id: int | None = None
    ) -> list[KvEntry]:
        """The entries that match all that is given."""
        wanted = {"layer_id": layer_id, "kv_role": kv_role, "sequence_id": sequence_id}.items()
        return [entry for entry in self.entries if all(value in (None, getattr(entry, key)) for key, value in wanted)]


def open_kv_cache(filename: Source, *, framework: str | None = None, **settings: Unpack[Settings]) -> KvCache:
    """Reads a sidecar's header. `framework` has no effect: a header needs none."""
    return KvCache(Header(Session(settings), filename))


def load_kv_tensor(
    filename: Source,
    name: str,
    *,
    device: object = "cpu",
    dtype: object = DType.AUTO,
    framework: str | None = None,
    **settings: Unpack[Settings],
) -> Any:
    """Loads one entry of a sidecar, and checks it against its checksum."""
    return load_tensor(filename, name, device=device, dtype=dtype, framework=framework, verify=True, **settings)


def write_kv_cache(
    filename: Source,
    entries: Iterable[Mapping[str, Any]],
    *,
    metadata: Mapping[str, Any] | None = None,
    alignment: int = 32,
) -> None:
    """Writes a local sidecar, which appears whole and synced, or not at all.

    An entry has `name`, `data` (bytes or an array), `shape` and `logical_dtype`. It may have `layer_id`, `kv_role`,
    `sequence_id`, `token_start`, `token_count` and `checksum_type`.
    """
    path = local_path(filename, "write it locally, then upload it")
    alignment = whole_number(alignment, "`alignment`", 32, least=1)
    checked: dict[str, _native._KvEntry] = {}
    for entry in entries:
        for field in _REQUIRED_FIELDS:
            if field not in entry:
                hint = "give `name`, `data`, `shape` and `logical_dtype`"
                raise InvalidArgumentError(f"an entry has no {field!r}", hint)
        if not entry["name"] or entry["name"] in checked:
            raise InvalidArgumentError(f"the entry name {entry['name']!r} is empty or taken", "give each its own name")
        checked[entry["name"]] = _check_entry(entry)
    parts = _native.encode_kv_cache(
        str(path.absolute()), list(checked.values()), metadata=plain_metadata(metadata or {}), alignment=alignment
    )
    _write_atomically(path, parts)


def _check_entry(entry: Mapping[str, Any]) -> _native._KvEntry:
    """`entry` with its defaults filled in, and each field of the type that the native module takes."""
    name = valid_text(entry["name"])
    checked: dict[str, Any] = {"name": name, "data": _bytes_of(entry), "dtype": _dtype_of(entry)}
    for field, bits in _NUMBER_FIELDS.items():
        checked[field] = whole_number(entry.get(field, 0), f"`{field}` of entry {name!r}", bits)
    checked["shape"] = [whole_number(length, f"a dimension of entry {name!r}", 63) for length in entry["shape"]]
    checksum_type = entry.get("checksum_type", 2)
    if checksum_type not in (0, 1, 2):
        hint = "use 0 (none), 1 (CRC-32) or 2 (SHA-256)"
        raise InvalidArgumentError(f"`checksum_type` cannot be {checksum_type!r}", hint)
    checked["checksum_type"] = int(checksum_type)
    checked["checksum"] = entry.get("checksum")
    return cast("_native._KvEntry", checked)


def _dtype_of(entry: Mapping[str, Any]) -> str:
    dtype = str(getattr(entry["logical_dtype"], "name", entry["logical_dtype"]))
    if dtype == "AUTO" or dtype not in DType.__members__:
        message = f"entry {entry['name']!r} cannot have the dtype `{dtype}`"
        raise InvalidArgumentError(message, "use a member of mega_loader.DType, or its name")
    return dtype


def _bytes_of(entry: Mapping[str, Any]) -> bytes:
    data = entry["data"]
    held = SAFETENSORS_NAMES.get(str(getattr(data, "dtype", "")).rpartition(".")[2], "")
    # Integers may be any dtype's bits, but one float's bits are never another's.
    if held.startswith(("F", "BF")) and held != _dtype_of(entry):
        message = f"the data of entry {entry['name']!r} is {held}, not {_dtype_of(entry)}"
        raise InvalidArgumentError(message, "cast it, or change `logical_dtype`")
    if hasattr(data, "untyped_storage"):
        if not data.numel():
            return b""
        # A PyTorch tensor is viewed as bytes first, since NumPy lacks BF16 and FP8.
        data = data.detach().cpu().flatten().contiguous().view(sys.modules["torch"].uint8).numpy()
    elif hasattr(data, "numpy"):
        data = data.numpy()
    if isinstance(data, (bytes, bytearray)):
        return bytes(data)
    if not hasattr(data, "tobytes"):
        message = f"the data of entry {entry['name']!r} is of type `{type(data).__name__}`"
        raise InvalidArgumentError(message, "give bytes or an array")
    if getattr(getattr(data, "dtype", None), "byteorder", "") == ">":
        data = data.byteswap()
    return bytes(data.tobytes())


def _write_atomically(path: Path, parts: list[bytes]) -> None:
    temporary = path.parent / f".{uuid.uuid4().hex}.megakv"
    with os_errors("write", path):
        try:
            with open(temporary, "xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
