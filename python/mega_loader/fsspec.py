"""`mega://` for fsspec: a read-only filesystem on every source, through the cache.

A path is a source whose `://` has become `/`, as in `s3/bucket/key`, or else an absolute local path. So it has no
scheme that fsspec or its callers could mistake for the URL's own.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, cast

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from fsspec.utils import stringify_path

from ._core.arguments import Settings
from ._core.errors import AccessDeniedError, InvalidArgumentError, NotFoundError, UnsupportedError
from ._core.file import READERS, File
from ._core.session import Session

__all__ = ["MegaFileSystem"]

_FSSPEC_OPTIONS = ("asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths")


def _source(path: str) -> str:
    if path.startswith("/"):
        return path
    scheme, _, rest = path.partition("/")
    if not rest or not scheme.isalnum():
        hint = "write mega://s3/bucket/key, mega://https/host/path or mega:///local/path"
        raise InvalidArgumentError("a `mega://` URL needs a store and a place in it, or an absolute path", hint)
    return f"{scheme}://{rest}"


def _entry(path: str, size: int | None) -> dict[str, Any]:
    return {"name": path, "size": size or 0, "type": "directory" if size is None else "file"}


def _read_slice(file: File, start: int | None, end: int | None) -> bytes:
    span = range(file.size)[start:end]
    return file.read(span.start, len(span))


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class MegaFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Takes the keywords for settings. A store that fails raises, and never looks like a missing file."""

    protocol = "mega"
    # What `get` reads at a time: enough blocks to keep many connections busy.
    blocksize = 64 << 20

    def __init__(self, **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in _FSSPEC_OPTIONS if name in options})
        # fsspec shares and pickles instances, and never closes them.
        for name in ("stats", "trace"):
            if name in options:
                raise InvalidArgumentError(f"a filesystem takes no `{name}`", "call its stats(), or use `open_file`")
        self._settings = cast(Settings, options)
        self._sessions = {os.getpid(): Session(self._settings)}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        path = stringify_path(path).removeprefix("mega://").removeprefix("file://")
        path = re.sub(r"^([a-z][a-z0-9]*)://", r"\1/", path)
        path = path.rstrip("/") or path[:1]
        # In a registry, the names of files can only follow a tag.
        return f"{path}:latest" if re.fullmatch(r"oci/[^/]+/[^:@]+", path) else path

    def stats(self) -> dict[str, Any]:
        """The statistics of all that this process has read through this instance."""
        return self._session().stats()

    def info(self, path: Any, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        try:
            with self._open_file(path) as file:
                return _entry(path, file.size)
        except NotFoundError as absent:
            try:
                if self._list(path) is not None:
                    return _entry(path, None)
            except UnsupportedError:
                pass
            raise absent

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            entries = self._list(path)
        except UnsupportedError:
            if not self.isfile(path):
                raise
            entries = None
        if entries is None:
            with self._open_file(path) as file:
                entries = [_entry(path, file.size)]
        return entries if detail else [entry["name"] for entry in entries]

    def ukey(self, path: Any) -> str:
        """Changes with the file's version, so that caches above this one see a replacement of the same size."""
        with self._open_file(path) as file:
            return file._version

    def checksum(self, path: Any) -> int:
        return int(self.ukey(path), 16)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        """HTTP has no listings, and its `?` starts a query."""
        if not (path := self._strip_protocol(path)).startswith(("http/", "https/")) or "?" not in path:
            return super().glob(path, maxdepth, **kwargs)
        found = {path: self.info(path)} if self.exists(path) else {}
        return found if kwargs.get("detail") else list(found)

    def exists(self, path: Any, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: Any) -> bool:
        try:
            self._open_file(path).close()
        except NotFoundError:
            return False
        return True

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = _raise_unless_absent,
        **kwargs: Any,
    ) -> Iterator[Any]:
        yield from super().walk(path, maxdepth, topdown, on_error, **kwargs)

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        with self._open_file(path) as file:
            return _read_slice(file, start, end)

    def cat_ranges(
        self, paths: list[Any], starts: Any, ends: Any, max_gap: int | None = None, on_error: str = "return", **_: Any
    ) -> list[bytes | Exception]:
        """Reads side by side. The ranges of one path are all of one version. Blocks take the place of `max_gap`."""
        starts, ends = (bound if isinstance(bound, (list, tuple)) else [bound] * len(paths) for bound in (starts, ends))
        if isinstance(paths, str) or not len(paths) == len(starts) == len(ends):
            raise InvalidArgumentError("paths, starts and ends differ in length", "give lists of one length")
        places = defaultdict(list)
        for place, path in enumerate(paths):
            places[self._strip_protocol(path)].append(place)
        results: dict[int, bytes | Exception] = {}

        with ThreadPoolExecutor(READERS) as readers, ThreadPoolExecutor(READERS) as openers:

            def read_all(path: str) -> None:
                try:
                    with self._open_file(path) as file:
                        reads = {at: readers.submit(_read_slice, file, starts[at], ends[at]) for at in places[path]}
                        for at, read in reads.items():
                            results[at] = cast("Exception | None", read.exception()) or read.result()
                except Exception as error:
                    results.update(dict.fromkeys(places[path], error))

            list(openers.map(read_all, places))
        ordered = [results[place] for place in range(len(paths))]
        for result in ordered:
            if on_error != "return" and isinstance(result, Exception):
                raise result
        return ordered

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> _BufferedFile:
        if mode != "rb":
            self._refuse_write()
        return _BufferedFile(self, path, self._open_file(path), block_size, kwargs)

    def _refuse_write(self, *_: Any, **__: Any) -> NoReturn:
        raise AccessDeniedError("`mega://` is read-only", "write through the store's own filesystem, such as s3://")

    mkdir = makedirs = rmdir = rm = rm_file = touch = _refuse_write
    pipe_file = put = put_file = copy = cp_file = mv = _refuse_write

    def _session(self) -> Session:
        """This process's own. A forked child cannot use its parent's connections."""
        process = os.getpid()
        return self._sessions.get(process) or self._sessions.setdefault(process, Session(self._settings))

    def _open_file(self, path: Any) -> File:
        return File(self._session(), _source(self._strip_protocol(path)), owns_session=False)

    def _list(self, path: str) -> list[dict[str, Any]] | None:
        """`None` if it is not a folder. Only a local folder can be empty."""
        with self._session() as loader:
            entries = sorted(loader.list(_source(path)), key=lambda entry: entry.name)
        if not entries and not (path.startswith("/") and os.path.isdir(path)):
            return None
        return [_entry(f"{path.rstrip('/')}/{entry.name}", entry.size) for entry in entries]

    def _type(self, path: Any) -> str | None:
        try:
            return str(self.info(path)["type"])
        except NotFoundError:
            return None


class _BufferedFile(AbstractBufferedFile):  # type: ignore[misc]
    """Stays on the version that it opened."""

    # Each fetch checks a whole block of the cache, so small reads are gathered.
    DEFAULT_BLOCK_SIZE = 1 << 20

    def __init__(
        self, fs: MegaFileSystem, path: str, file: File, block_size: int | None, kwargs: dict[str, Any]
    ) -> None:
        self._file = file
        super().__init__(fs, path, "rb", block_size, **(kwargs | {"size": file.size}))
        self.details = _entry(path, file.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return _read_slice(self._file, start, end)

    def readinto(self, buffer: Any) -> int:
        if memoryview(buffer).nbytes < self.blocksize:
            return int(super().readinto(buffer))
        count = self._file.pread(buffer, self.loc)
        self.loc += count
        return count

    def close(self) -> None:
        super().close()
        if self.closed:
            self._file.close()
