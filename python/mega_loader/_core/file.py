"""Any file, read through the cache into the caller's memory."""

from __future__ import annotations

import dataclasses
import operator
import os
import threading
from typing import TYPE_CHECKING, Any

from .arguments import Settings, Source, one_source
from .errors import InvalidArgumentError
from .memory import Memory, locate_buffer
from .session import Session

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from typing_extensions import Self, Unpack

    from .. import _native

# Reads that wait at once. A large one has many requests in flight by itself.
READERS = 16
_THREADS = "mega-pread"


class File:
    """One version of a file, from `open_file`. Every read gives bytes of this version, or raises."""

    def __init__(self, session: Session, source: str, owns_session: bool = True) -> None:
        self._session = session
        self._owns_session = owns_session
        self._process = os.getpid()
        with session as loader:
            file = loader.open_file(source)
        self._file: _native.File | None = file
        self._size = file.size
        self._version = file.version
        self._readers: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    def pread(self, buffer: Any, offset: int = 0, size: int | None = None) -> int:
        """Reads `size` bytes from `offset` in the file to the start of `buffer`, or else as many as it holds.

        Returns their number, which is less only at the end of the file. `buffer` is contiguous host or CUDA memory.
        """
        file = self._open()
        offset = _count("offset", offset)
        return self._fill(file, self._part_to_fill(buffer, offset, size), offset)

    def pread_async(self, buffer: Any, offset: int = 0, size: int | None = None) -> Future[int]:
        """As `pread`, in the background. Leave `buffer` alone until the future is done."""
        from concurrent.futures import ThreadPoolExecutor

        self._open()
        offset = _count("offset", offset)
        memory = self._part_to_fill(buffer, offset, size)
        with self._lock:
            file = self._open()
            self._readers = self._readers or ThreadPoolExecutor(READERS, _THREADS)
            return self._readers.submit(self._fill, file, memory, offset)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `offset`, or all that follow it."""
        left = max(0, self._size - _count("offset", offset))
        buffer = bytearray(left if size is None else min(left, _count("size", size)))
        self.pread(buffer, offset)
        return bytes(buffer)

    def stats(self) -> dict[str, Any]:
        """The statistics of all reads so far."""
        return self._session.stats()

    def close(self) -> None:
        """Waits for the reads that `pread_async` has begun, and lets go of the file."""
        if self._process != os.getpid():
            self._file = None
            return
        with self._lock:
            was_open, self._file = self._file is not None, None
        if self._readers:
            # A future's callback runs on a reader, which cannot wait for itself.
            self._readers.shutdown(wait=not threading.current_thread().name.startswith(_THREADS))
        if was_open and self._owns_session:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> _native.File:
        if self._process != os.getpid():
            raise InvalidArgumentError("the file was opened before this process forked", "open it again in the child")
        if (file := self._file) is None:
            raise InvalidArgumentError("the file is closed", "read inside the `with` block")
        return file

    def _part_to_fill(self, buffer: Any, offset: int, size: int | None) -> Memory:
        """The start of `buffer`: `size` bytes, or fewer if the file ends first."""
        memory = locate_buffer(buffer)
        [room] = memory.shape
        size = room if size is None else _count("size", size)
        if size > room:
            message = f"{size} bytes do not fit in a buffer of {room}"
            raise InvalidArgumentError(message, "give a larger buffer, or leave `size` out")
        left = max(0, self._size - offset)
        return dataclasses.replace(memory, shape=[min(size, left)])

    def _fill(self, file: _native.File, memory: Memory, offset: int) -> int:
        [count] = memory.shape
        if count:
            with self._session:
                file.read_into(memory, offset)
        return count


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise InvalidArgumentError(f"`{name}` cannot be {value!r}", "give a number of bytes, 0 or more")
    return operator.index(value)


def open_file(source: Source, *, nogds: bool = False, verify: bool = False, **settings: Unpack[Settings]) -> File:
    """Pins the current version of any one file. What is read of a remote one is cached, in blocks of 4 MiB."""
    return File(Session(settings, nogds=nogds, verify=verify), one_source(source))
