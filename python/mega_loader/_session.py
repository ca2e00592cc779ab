"""What all calls share: sources, settings and warnings."""

from __future__ import annotations

import json
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from . import _native, _progress
from ._errors import InvalidArgumentError, MegaWarning
from ._frameworks import Framework, make_framework
from ._local import os_errors
from ._urls import without_secrets

Source: TypeAlias = "str | os.PathLike[str]"
Sources: TypeAlias = "Source | Iterable[Source] | Mapping[int, Iterable[Source]]"
# The keywords `all`, `files` and `exclude_files`.
FileChoice: TypeAlias = tuple[bool, list[str], list[str]]

_SIZES = ("cache_limit", "max_bandwidth")
# How many of the files that are left out the log names.
_MOST_NAMED = 8


class Settings(TypedDict, total=False):
    """Keywords that every function takes. Each is ahead of its environment variable."""

    cache_dir: str | os.PathLike[str] | None
    cache_limit: str | int | None
    cache_local: bool | None
    offline: bool | None
    no_stale: bool | None
    backend: str | None
    direct_io: str | None
    endpoint_url: str | None
    anonymous: bool
    requester_pays: bool | None
    stats: dict[str, Any] | None
    trace: str | os.PathLike[str] | None
    variant: str | None
    trusted_roots: str | bytes | os.PathLike[str] | None


def check_keywords(settings: Settings, but: Iterable[str] = ()) -> None:
    for unknown in settings.keys() - (Settings.__annotations__.keys() - but):
        raise TypeError(f"unexpected keyword argument {unknown!r}")


def one_source(source: object) -> str:
    sources = flatten(source)
    if len(sources) != 1:
        raise InvalidArgumentError(f"this call takes one source, not {len(sources)}", "give them one by one")
    return sources[0]


def globs(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def file_choice(all: bool, files: str | Iterable[str], exclude_files: str | Iterable[str]) -> FileChoice:
    """The keywords that choose a folder's files, as the native module takes them."""
    return bool(all), globs(files), globs(exclude_files)


def log_left_out(source: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        shown = ", ".join(map(repr, names[:_MOST_NAMED])) + more
        logging.getLogger("mega_loader").warning("left out of %r: %s", without_secrets(source), shown)


def read_roots(roots: object) -> bytes:
    """PEM text or bytes as they are, else the file that they name."""
    if isinstance(roots, bytes):
        return roots
    if isinstance(roots, str) and ("-----BEGIN" in roots or not roots):
        return roots.encode()
    if not isinstance(roots, (str, os.PathLike)):
        message = f"trusted roots cannot be of type `{type(roots).__name__}`"
        raise InvalidArgumentError(message, "give the path of a PEM file, or its contents")
    with os_errors("read the trusted roots", roots):
        return Path(roots).read_bytes()


def flatten(sources: object) -> list[str]:
    if isinstance(sources, (str, bytes, os.PathLike)):
        return [os.fsdecode(sources)]
    if not isinstance(sources, Iterable):
        raise InvalidArgumentError(f"a source cannot be of type `{type(sources).__name__}`", "give a path or a URL")
    return [path for item in (sources.values() if isinstance(sources, Mapping) else sources) for path in flatten(item)]


def spell_device(device: object) -> str:
    """A bare `cuda` is PyTorch's current device, once it has one."""
    torch, text = sys.modules.get("torch"), str(device.as_str() if hasattr(device, "as_str") else device)
    # Paddle says `gpu`, and megatensors has a class with `as_str`.
    text = text.strip().lower().replace("gpu", "cuda")
    if text == "cuda" and torch and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return f"cuda:{device}" if isinstance(device, int) else text


class Session:
    """A native loader. A `with` block on it shows progress if it takes long, and passes warnings on at its end."""

    def __init__(
        self,
        settings: Settings,
        device: object = "cpu",
        nogds: bool = False,
        borrow: bool = False,
        debug_log: bool = False,
        verify: bool = False,
        max_bandwidth: str | int | None = None,
    ) -> None:
        check_keywords(settings)
        options: dict[str, Any] = {**settings, "max_bandwidth": max_bandwidth}
        options |= {name: str(options[name]) for name in _SIZES if options.get(name) is not None}
        self._stats, trace = options.pop("stats", None), options.pop("trace", None)
        if nogds and options.get("backend") is None:
            options["backend"] = "nogds"
        if options.get("trusted_roots") is not None:
            options["trusted_roots"] = read_roots(options["trusted_roots"])
        self.device = spell_device(device)
        self.loader = _native.Loader(self.device, bool(borrow), verify=bool(verify), trace=trace is not None, **options)
        self._debug_log = debug_log or self.loader.configured[1]
        self._shows_progress = self.loader.configured[2]
        self._more_counts: Callable[[], dict[str, int]] = dict
        self._revision: int | None = None
        self._read_summary: dict[str, Any] = {}
        self._left_out: dict[str, list[str]] = {}
        self._write_trace = None
        if trace is not None:
            # This finds a path that cannot be written.
            self.loader.write_trace(trace)
            self._write_trace = weakref.finalize(self, _write_trace, self.loader, trace, os.getpid())

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = json.loads(self.loader.stats_json())
        # It has a row for each file, and this may be called for each tensor.
        if changed := self.loader.read_summary_json(self._revision):
            self._revision, self._read_summary = changed[0], json.loads(changed[1])
        return stats | self._read_summary | self._left_out | self._more_counts()

    def count_too(self, counts: Callable[[], dict[str, int]]) -> None:
        """Adds these to the statistics."""
        self._more_counts = counts

    def note_left_out(self, source: str, names: list[str]) -> None:
        """Logs the paths below `source` that were not taken. The statistics have those of the first source."""
        self._left_out.setdefault("left_out", names)
        if self._stats is not None:
            self._stats.update(self._left_out)
        log_left_out(source, names)

    def bar(self, measure: Callable[[], tuple[int, int, str]]) -> _progress.Bar:
        return _progress.Bar(measure, self._shows_progress)

    def close(self) -> None:
        """Writes the trace, which otherwise waits until this session is dropped."""
        if self._write_trace:
            self._write_trace()

    def framework(self, name: str | None, dtype: object = None) -> Framework:
        framework = make_framework(name or self.loader.configured[0] or "pt", dtype)
        self.check_reach(framework)
        return framework

    def check_reach(self, framework: Framework) -> None:
        """Fails now, rather than after a download, if tensors could not reach the device."""
        if self.device.startswith("cuda"):
            self.loader.prepare()
            framework.check_gpu()

    def __enter__(self) -> _native.Loader:
        # The loader counts all that it has ever been asked for, and the bar only this block's share.
        before = self.loader.progress()[0]

        def measure() -> tuple[int, int, str]:
            done, total, phase = self.loader.progress()
            return done - before, total - before, phase

        _progress.push(self.bar(measure))
        return self.loader

    def __exit__(self, failure: object, *_: object) -> None:
        _progress.pop().close()
        self._report(failure)

    def showing(self, bar: _progress.Bar) -> _Showing:
        """Like a `with` block on this session, but with a bar that outlasts it."""
        return _Showing(self, bar)

    def _report(self, failure: object) -> None:
        if self._stats is not None:
            self._stats.update(self.stats())
        if failure and self._write_trace and (pending := self._write_trace.peek()):
            # The traceback keeps this session alive.
            _write_trace(*pending[2])
        for message in self.loader.take_warnings():
            warnings.warn(message, MegaWarning, stacklevel=_callers_level())
        if self._debug_log:
            print(f"mega: {self.loader.stats_json()}", file=sys.stderr)


class _Showing:
    """Not made by `contextlib`, whose frames would take the place of the caller's in a warning."""

    def __init__(self, session: Session, bar: _progress.Bar) -> None:
        self._session, self._bar = session, bar

    def __enter__(self) -> None:
        _progress.push(self._bar)

    def __exit__(self, failure: object, *_: object) -> None:
        _progress.pop()
        self._session._report(failure)


def check_header(path: Path) -> None:
    """Raises unless the native parser accepts a local file."""
    with Session({}) as loader:
        loader.open([str(path)])


def _write_trace(loader: _native.Loader, path: str | os.PathLike[str], owner: int) -> None:
    if os.getpid() == owner:
        loader.write_trace(path)


def _callers_level() -> int:
    """How many frames up the first one outside this package is."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
