"""Amending a local MEGA file by a footer.

A reader believes the file's last 68 bytes, so an append keeps them valid throughout. It first extends the file to its
final size with a trailer that describes the old state, then writes the overlay, then replaces that trailer. Each step
is synced, and the trailer lies within one disk sector, so a crash leaves the old metadata or the new.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ._encoding import Reader, encode_entries, whole_number
from ._errors import ConflictError, InvalidArgumentError, InvalidFormatError
from ._local import local_path, os_errors
from ._session import Source, check_header

_MAGIC = b"MGTF"
_TRAILER = struct.Struct("<4sQQQQ32s")
_NO_ENTRIES = _MAGIC + bytes(8)
_SECTOR = 512
_ROW_SIZES = {"mega.chunk_directory": 88, "mega.segment_directory": 72, "mega.moe.expert_table": 32}
_STRUCTURAL = {
    "general.alignment",
    "mega.tensor_info.format",
    *(f"{table}.{key}" for table in _ROW_SIZES for key in ("count", "format")),
}


class MegaFile:
    """A valid `.mega` file, from `open_mega`."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._size = self._payload_end = os.fstat(file.fileno()).st_size
        self._entries: dict[str, bytes] = {}
        self._trailer = Reader(file, max(self._size - _TRAILER.size, 0)).take(min(self._size, _TRAILER.size))
        if self._trailer.startswith(_MAGIC):
            _, _, offset, _, self._payload_end, _ = _TRAILER.unpack(self._trailer)
            reader = Reader(file, offset + len(_MAGIC))
            self._entries = {key: entry for key, (_, entry) in reader.entries(reader.number("Q")).items()}

    def payload(self) -> Iterator[bytes]:
        start = self._data_start()
        reader = Reader(self._file, start)
        for offset in range(start, self._payload_end, 1 << 20):
            yield reader.take(min(1 << 20, self._payload_end - offset))

    def append(self, entries: dict[str, bytes], generation: int) -> None:
        """Call it once: it leaves this object behind the file."""
        entries = self._entries | entries
        overlay = _MAGIC + struct.pack("<Q", len(entries)) + b"".join(entries.values())
        # A file with no footer has no trailer to repeat, so it gets one for an empty overlay, written with it.
        spare, tail = self._size + len(overlay), len(_NO_ENTRIES) + _TRAILER.size
        if spare % _SECTOR + tail > _SECTOR:
            spare += -spare % _SECTOR
        old = self._trailer if self._trailer.startswith(_MAGIC) else self._describe(_NO_ENTRIES, spare, 1)
        try:
            self._write(spare, _NO_ENTRIES + old)
            self._write(self._size, overlay)
            self._write(spare + len(_NO_ENTRIES), self._describe(overlay, self._size, generation))
            # The parser has limits on metadata, which only it knows.
            check_header(self._path)
        except BaseException:
            os.ftruncate(self._file.fileno(), self._size)
            raise

    def _describe(self, overlay: bytes, offset: int, generation: int) -> bytes:
        digest = hashlib.sha256(overlay).digest()
        return _TRAILER.pack(_MAGIC, generation, offset, len(overlay), self._payload_end, digest)

    def _write(self, offset: int, data: bytes) -> None:
        # Past the file's buffer, which would try a failed write again when it is closed.
        descriptor = self._file.fileno()
        os.lseek(descriptor, offset, os.SEEK_SET)
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)

    def _data_start(self) -> int:
        reader = Reader(self._file, 8)
        tensors = reader.number("Q")
        header = {key: value for key, (value, _) in reader.entries(reader.number("Q")).items()}
        for _ in range(tensors):
            reader.take(reader.number("I"))
            mask = reader.number("I")
            reader.take(8 * reader.number("I"))
            reader.take(reader.number("I") + 8)
            if mask & 1:
                reader.take(reader.number("I"))
            reader.take(sum(size for bit, size in [(2, 8), (4, 4), (8, 4), (16, 4), (32, 36)] if mask & bit))
        end = self._file.tell() + sum(size * header.get(f"{table}.count", 0) for table, size in _ROW_SIZES.items())
        return int(end + -end % header.get("general.alignment", 32))


@contextlib.contextmanager
def open_mega(filename: Source, writing: bool) -> Iterator[MegaFile]:
    path = local_path(filename, "copy the model with `prefetch(source, to=...)`, and work on the copy")
    with os_errors("amend" if writing else "read", path), open(path, "r+b" if writing else "rb") as file:
        if writing and sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(f"another writer is amending `{path}`", "try again when it has finished") from None
        if file.read(4) != b"MEGA":
            raise InvalidFormatError(
                f"`{path}` is not a MEGA weight file", "name a `.mega` file; `convert_model` makes them"
            )
        check_header(path)
        yield MegaFile(file, path)


def append_footer_overlay(filename: Source, metadata: Mapping[str, Any], *, generation: int = 1) -> None:
    """Adds to or replaces the metadata of a local `.mega` file. Earlier footers' entries, such as a signature, stay."""
    generation = whole_number(generation, "`generation`", 64, least=1)
    for key in sorted(_STRUCTURAL & metadata.keys()):
        raise InvalidArgumentError(
            f"a footer cannot set {key!r}", "it fixes the file's layout; convert the model again"
        )
    entries = encode_entries(metadata)
    with open_mega(filename, writing=True) as file:
        file.append(entries, generation)
