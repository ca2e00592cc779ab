"""What all calls share: sources, settings and warnings."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypedDict

from . import _native
from ._errors import InvalidArgumentError, MegaWarning
from ._frameworks import Framework

Source: TypeAlias = "str | os.PathLike[str]"
Sources: TypeAlias = "Source | Iterable[Source] | Mapping[int, Iterable[Source]]"


class Settings(TypedDict, total=False):
    """Keywords that every function takes. Each is ahead of its environment variable."""

    cache_dir: str | os.PathLike[str] | None
    offline: bool | None
    backend: str | None
    direct_io: str | None
    endpoint_url: str | None
    anonymous: bool


def flatten(sources: object) -> list[str]:
    if isinstance(sources, (str, bytes, os.PathLike)):
        return [os.fsdecode(sources)]
    if not isinstance(sources, Iterable):
        raise InvalidArgumentError(f"a source cannot be of type `{type(sources).__name__}`", "give a path or a URL")
    return [path for item in (sources.values() if isinstance(sources, Mapping) else sources) for path in flatten(item)]


def _spell(device: object) -> str:
    """A bare `cuda` is PyTorch's current device, once it has one."""
    torch, text = sys.modules.get("torch"), str(device).strip().lower()
    if text == "cuda" and torch and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return f"cuda:{device}" if isinstance(device, int) else text


class Session:
    """A native loader. Leaving a `with` block on it passes its warnings on."""

    def __init__(
        self,
        settings: Settings,
        device: object = "cpu",
        nogds: bool = False,
        borrow: bool = False,
        debug_log: bool = False,
    ) -> None:
        for unknown in settings.keys() - Settings.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown!r}")
        if nogds and settings.get("backend") is None:
            settings = {**settings, "backend": "nogds"}
        self._device = _spell(device)
        self._loader = _native.Loader(self._device, bool(borrow), **settings)
        self._debug_log = debug_log or self._loader.configured[1]

    def framework(self, name: str | None, dtype: object = None) -> Framework:
        """Fails now, rather than after a download, if tensors could not reach the device."""
        framework = Framework(name or self._loader.configured[0] or "pt", dtype)
        if self._device.startswith("cuda"):
            self._loader.prepare()
            framework.check_gpu()
        return framework

    def __enter__(self) -> _native.Loader:
        return self._loader

    def __exit__(self, *_: object) -> None:
        for message in self._loader.take_warnings():
            warnings.warn(message, MegaWarning, stacklevel=_callers_level())
        if self._debug_log:
            print(f"mega: {self._loader.stats_json()}", file=sys.stderr)


def _callers_level() -> int:
    """How many frames up the first one outside this package is."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
