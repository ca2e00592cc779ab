"""`.megakv` sidecars: saved attention keys and values."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import re
import struct
import sys
import uuid
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._artifact import Header
from ._dtypes import OURS, DType
from ._encoding import encode_entries, string, whole_number
from ._errors import InvalidArgumentError, InvalidFormatError
from ._functions import load_tensor
from ._local import local_path, os_errors
from ._session import Session, Settings, Source, check_header

if TYPE_CHECKING:
    from typing_extensions import Unpack

_IDENTITY = {"layer_id": 32, "kv_role": 32, "sequence_id": 64, "token_start": 64, "token_count": 64}
_ENCODING = {"flags": 32, "codec": 32, "shuffle_elem_size": 32}


@dataclasses.dataclass(frozen=True)
class KvEntry:
    """`kv_role` is 1 for keys and 2 for values."""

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
        for place, (name, tensor) in enumerate(header.tensors.items()):
            identity = (identities[name][key] for key in ("layer", "role", "sequence", "token_start", "token_count"))
            fields = dict(zip(_IDENTITY, identity, strict=True)) | vars(tensor)
            self.entries.append(KvEntry(place, name, **fields))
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
    keys = {"general.alignment": alignment, "mega.artifact.kind": "kvcache", "megakv.format": "v1", **(metadata or {})}
    if keys["general.alignment"] != alignment:
        raise InvalidArgumentError("`general.alignment` differs from `alignment`", "leave it out of `metadata`")
    records: dict[str, bytes] = {}
    payload, offset = [], 0
    for entry in entries:
        for field in sorted({"name", "data", "shape", "logical_dtype"} - entry.keys()):
            raise InvalidArgumentError(f"an entry has no {field!r}", "give `name`, `data`, `shape` and `logical_dtype`")
        if not entry["name"] or entry["name"] in records:
            raise InvalidArgumentError(f"the entry name {entry['name']!r} is empty or taken", "give each its own name")
        data = _bytes_of(entry)
        records[entry["name"]] = _record(entry, data, offset)
        payload += [data, bytes(-len(data) % alignment)]
        offset += len(data) + len(payload[-1])
    header = struct.pack("<4sIQQ", b"MGKV", 1, len(records), len(keys))
    header += b"".join([*encode_entries(keys).values(), *records.values()])
    _publish(path, [header, bytes(-len(header) % alignment), *payload])


def _dtype_of(entry: Mapping[str, Any]) -> str:
    dtype = str(getattr(entry["logical_dtype"], "name", entry["logical_dtype"]))
    if dtype == "AUTO" or dtype not in DType.__members__:
        message = f"entry {entry['name']!r} cannot have the dtype `{dtype}`"
        raise InvalidArgumentError(message, "use a member of mega_loader.DType, or its name")
    return dtype


def _bytes_of(entry: Mapping[str, Any]) -> bytes:
    data = entry["data"]
    held = OURS.get(str(getattr(data, "dtype", "")).rpartition(".")[2], "")
    # Integers may be any dtype's bits, but one float's bits are never another's.
    if held.startswith(("F", "BF")) and held != _dtype_of(entry):
        message = f"the data of entry {entry['name']!r} is {held}, not {_dtype_of(entry)}"
        raise InvalidArgumentError(message, "cast it, or change `logical_dtype`")
    if hasattr(data, "untyped_storage"):
        # As bytes first, since NumPy lacks BF16 and FP8.
        data = (
            data.detach().cpu().flatten().contiguous().view(sys.modules["torch"].uint8).numpy() if data.numel() else b""
        )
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


def _record(entry: Mapping[str, Any], data: bytes, offset: int) -> bytes:
    name, dtype = entry["name"], _dtype_of(entry)
    identity, encoding = (
        [whole_number(entry.get(field, 0), f"`{field}` of entry {name!r}", bits) for field, bits in fields.items()]
        for fields in (_IDENTITY, _ENCODING)
    )
    shape = [whole_number(length, f"a dimension of entry {name!r}", 63) for length in entry["shape"]]
    bits = 8 if dtype == "BOOL" else int(re.findall(r"\d+", dtype)[0])
    size = whole_number(-(-math.prod(shape) * bits // 8), f"the size of entry {name!r}", 64)
    is_compressed = encoding[0] & 1
    if not is_compressed and len(data) != size:
        message = f"entry {name!r} has {len(data)} bytes, and {dtype} of the shape {shape} takes {size}"
        raise InvalidArgumentError(message, "check `shape` and `logical_dtype`")
    return b"".join(
        [
            string(name),
            struct.pack(f"<IIQQQI{len(shape)}Q", *identity, len(shape), *shape),
            string(dtype),
            struct.pack("<QQQIIII", offset, size, len(data), *encoding, 0),
            _checksum(entry, data),
        ]
    )


def _checksum(entry: Mapping[str, Any], data: bytes) -> bytes:
    kind = entry.get("checksum_type", 2)
    if kind not in (0, 1, 2):
        raise InvalidArgumentError(f"`checksum_type` cannot be {kind!r}", "use 0 (none), 1 (CRC-32) or 2 (SHA-256)")
    digest = hashlib.sha256(data).digest() if kind == 2 else struct.pack("<I", zlib.crc32(data) if kind else 0)
    if entry.get("checksum", digest).ljust(32, b"\0") != digest.ljust(32, b"\0"):
        raise InvalidArgumentError(f"entry {entry['name']!r} does not match its `checksum`", "leave `checksum` out")
    return struct.pack("<I32s", kind, digest)


def _publish(path: Path, parts: list[bytes]) -> None:
    temporary = path.parent / f".{uuid.uuid4().hex}.megakv"
    with os_errors("write", path):
        try:
            with open(temporary, "xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            # The parser knows the rules for flags and codecs, and its own limits.
            try:
                check_header(temporary)
            except InvalidFormatError as error:
                message = error.message.replace(temporary.name, path.name)
                raise InvalidArgumentError(message, "correct the entries or the metadata") from None
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
