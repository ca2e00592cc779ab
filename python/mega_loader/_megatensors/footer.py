"""Reading a local MEGA file's payload, and amending its metadata by a footer.

The native module parses the file, and says which bytes to write where. This module locks the file and carries that
out. It syncs each write before the next, so that a crash leaves the old metadata or the new.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .. import _native
from .._core.arguments import Source
from .._core.errors import ConflictError, InvalidFormatError
from .._core.local import local_path, os_errors
from .._core.session import Session
from .values import plain_metadata, whole_number

_READ_SIZE = 1 << 20


class MegaFile:
    """A valid `.mega` file, from `open_mega`."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._size = os.fstat(file.fileno()).st_size
        self._layout = _native.MegaLayout(str(path), size=self._size, read=self._read)

    def payload(self) -> Iterator[bytes]:
        """The bytes between the header and the footers, which signatures and payload hashes cover."""
        end = self._layout.payload_end
        for offset in range(self._layout.payload_start, end, _READ_SIZE):
            yield self._read(offset, min(_READ_SIZE, end - offset))

    def append(self, metadata: dict[str, Any], generation: int) -> None:
        """Appends a footer, or leaves the file as it was. To append another, open the file again."""
        writes = self._layout.plan_append(metadata, generation=generation)
        try:
            for write in writes:
                self._write_and_sync(write.offset, write.data)
            # Only a reader knows all the limits on metadata.
            with Session({"signed_by": False}) as loader:
                loader.open([str(self._path)])
        except BaseException:
            os.ftruncate(self._file.fileno(), self._size)
            raise

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(size)
        if len(data) < size:
            raise InvalidFormatError(f"`{self._path}` ends inside its metadata", "check that nothing is writing it")
        return data

    def _write_and_sync(self, offset: int, data: bytes) -> None:
        # Past the file's buffer, which would try a failed write again when it is closed.
        descriptor = self._file.fileno()
        os.lseek(descriptor, offset, os.SEEK_SET)
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)


@contextlib.contextmanager
def open_mega(filename: Source, writing: bool) -> Iterator[MegaFile]:
    """Opens a local MEGA file. With `writing`, no other writer can amend it meanwhile."""
    path = local_path(filename, "copy the model with `prefetch(source, to=...)`, and work on the copy")
    with os_errors("amend" if writing else "read", path), open(path, "r+b" if writing else "rb") as file:
        if writing and sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(f"another writer is amending `{path}`", "try again when it has finished") from None
        yield MegaFile(file, path)


def append_footer_overlay(filename: Source, metadata: Mapping[str, Any], *, generation: int = 1) -> None:
    """Adds to or replaces the metadata of a local `.mega` file. Earlier footers' entries, such as a signature, stay."""
    generation = whole_number(generation, "`generation`", 64, least=1)
    entries = plain_metadata(metadata)
    with open_mega(filename, writing=True) as file:
        file.append(entries, generation)
