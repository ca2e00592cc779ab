"""`Session`: the native loader behind one call or one open model, and what it reports to the caller.

Every native call that waits is made inside a `with` block on its session. The block shows a progress bar, and at its
end fills the caller's `stats` and raises the loader's warnings, whether or not the call has failed.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from .. import _native
from . import progress
from .arguments import Settings, check_keywords, spell_device, with_pem_read
from .errors import MegaWarning
from .frameworks import Framework, make_framework
from .progress import Bar, Progress
from .urls import without_secrets

# These may be given as numbers. The native module parses them as text.
_SIZES = ("cache_limit", "max_bandwidth")
# How many of the files that are left out the log names.
_MOST_NAMED = 8


def log_left_out(source: str, names: list[str]) -> None:
    """Logs the files of `source` that a call has not taken."""
    if not names:
        return
    shown = ", ".join(map(repr, names[:_MOST_NAMED]))
    if len(names) > _MOST_NAMED:
        shown += f" and {len(names) - _MOST_NAMED} more"
    logging.getLogger("mega_loader").warning("left out of %r: %s", without_secrets(source), shown)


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
        options: dict[str, Any] = {**with_pem_read(settings), "max_bandwidth": max_bandwidth}
        for name in _SIZES:
            if options.get(name) is not None:
                options[name] = str(options[name])
        self._stats = options.pop("stats", None)
        trace = options.pop("trace", None)
        if nogds and options.get("backend") is None:
            options["backend"] = "nogds"
        if options.get("signed_by") is False:
            options |= {"signed_by": None, "ignores_signed_by": True}
        self.device = spell_device(device)
        self.loader = _native.Loader(
            device=self.device, borrow=bool(borrow), verify=bool(verify), trace=trace is not None, **options
        )
        self._debug_log = debug_log or self.loader.debug_log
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
        # The summary has a row for each file and this may be called for each tensor, so it is kept until it changes.
        if changed := self.loader.read_summary(known_revision=self._revision):
            self._revision = changed.revision
            self._read_summary = changed.fields
        version = {"version": self.loader.version()}
        return self.loader.stats() | version | self._read_summary | self._left_out | self._more_counts()

    def count_too(self, counts: Callable[[], dict[str, int]]) -> None:
        """Adds these to the statistics."""
        self._more_counts = counts

    def note_left_out(self, source: str, names: list[str]) -> None:
        """Logs the paths below `source` that were not taken. The statistics have those of the first source."""
        self._left_out.setdefault("left_out", names)
        if self._stats is not None:
            self._stats.update(self._left_out)
        log_left_out(source, names)

    def bar(self, measure: Callable[[], Progress]) -> Bar:
        """A bar for `showing`, which stays hidden if the configuration file turns bars off."""
        return Bar(measure, self.loader.shows_progress)

    def close(self) -> None:
        """Writes the trace, which otherwise waits until this session is dropped."""
        if self._write_trace:
            self._write_trace()

    def framework(self, name: str | None, dtype: object = None) -> Framework:
        """The framework of that name, or else the configured one, once it is known to reach the device.

        Models that are opened afterwards take their GPU memory from it, if it has an allocator.
        """
        framework = make_framework(name or self.loader.default_framework or "pt", dtype)
        self.check_reach(framework)
        if self.device.startswith("cuda") and (allocator := framework.gpu_allocator()):
            self.loader.allocate_with(allocator)
        return framework

    def check_reach(self, framework: Framework) -> None:
        """Fails now, rather than after a download, if tensors could not reach the device."""
        if self.device.startswith("cuda"):
            self.loader.prepare()
            framework.check_gpu()

    def __enter__(self) -> _native.Loader:
        # The loader counts all that it has ever been asked for, and the bar only this block's share.
        before = self.loader.progress().done

        def measure() -> Progress:
            now = self.loader.progress()
            return Progress(now.done - before, now.total - before, now.phase)

        progress.push(self.bar(measure))
        return self.loader

    def __exit__(self, failure: object, *_: object) -> None:
        progress.pop().close()
        self._report(failure)

    def showing(self, bar: Bar) -> _Showing:
        """Like a `with` block on this session, but with a bar that outlasts it."""
        return _Showing(self, bar)

    def _report(self, failure: object) -> None:
        if self._stats is not None:
            self._stats.update(self.stats())
        if failure and self._write_trace and (pending := self._write_trace.peek()):
            # The traceback keeps this session alive, so the finalizer might not run before the caller looks.
            _, _, arguments, _ = pending
            _write_trace(*arguments)
        for message in self.loader.take_warnings():
            warnings.warn(message, MegaWarning, stacklevel=_callers_level())
        if self._debug_log:
            stats = json.dumps(self.loader.stats(), ensure_ascii=False, separators=(",", ":"))
            print(f"mega: {stats}", file=sys.stderr)


class _Showing:
    """Not made by `contextlib`, whose frames would take the place of the caller's in a warning."""

    def __init__(self, session: Session, bar: Bar) -> None:
        self._session, self._bar = session, bar

    def __enter__(self) -> None:
        progress.push(self._bar)

    def __exit__(self, failure: object, *_: object) -> None:
        progress.pop()
        self._session._report(failure)


def _write_trace(loader: _native.Loader, path: str | os.PathLike[str], owner: int) -> None:
    """Does nothing in a forked child of the process `owner`."""
    if os.getpid() == owner:
        loader.write_trace(path)


def _callers_level() -> int:
    """How many frames up the first one outside this package is."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__package__")).partition(".")[0] == "mega_loader":
        level += 1
        frame = frame.f_back
    return level
