"""The arguments that many functions share, checked and brought into the form that the native module takes."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from .errors import InvalidArgumentError
from .local import os_errors

Source: TypeAlias = "str | os.PathLike[str]"
Sources: TypeAlias = "Source | Iterable[Source] | Mapping[int, Iterable[Source]]"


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
    revision: str | None
    # False turns off what MEGA_SIGNED_BY or the configuration file asks for.
    signed_by: str | bytes | os.PathLike[str] | Literal[False] | None
    trusted_roots: str | bytes | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class FileChoice:
    """The keywords that choose among a folder's files."""

    all: bool
    files: list[str]
    exclude_files: list[str]


def file_choice(all: bool, files: str | Iterable[str], exclude_files: str | Iterable[str]) -> FileChoice:
    return FileChoice(bool(all), globs(files), globs(exclude_files))


def globs(given: str | Iterable[str]) -> list[str]:
    """One glob or several, as a list."""
    return [given] if isinstance(given, str) else list(given)


def check_keywords(settings: Settings, but: Iterable[str] = ()) -> None:
    """Raises `TypeError`, as Python would, for a keyword that is no setting or is among `but`."""
    known = Settings.__annotations__.keys() - but
    for name in settings:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")


def flatten(sources: object) -> list[str]:
    """The paths and URLs in one source, or in nested lists and mappings of them."""
    if isinstance(sources, (str, bytes, os.PathLike)):
        return [os.fsdecode(sources)]
    if not isinstance(sources, Iterable):
        raise InvalidArgumentError(f"a source cannot be of type `{type(sources).__name__}`", "give a path or a URL")
    items = sources.values() if isinstance(sources, Mapping) else sources
    return [path for item in items for path in flatten(item)]


def one_source(source: object) -> str:
    sources = flatten(source)
    if len(sources) != 1:
        raise InvalidArgumentError(f"this call takes one source, not {len(sources)}", "give them one by one")
    return sources[0]


def read_roots(roots: object) -> bytes:
    """The PEM of the trusted roots."""
    return _read_pem(roots, "trusted roots")


def with_pem_read(settings: Settings) -> Settings:
    """`settings`, with the contents of the PEM files that they name in place of their paths."""
    read = settings.copy()
    if (roots := settings.get("trusted_roots")) is not None:
        read["trusted_roots"] = read_roots(roots)
    if (keys := settings.get("signed_by")) is not None and keys is not False:
        read["signed_by"] = _read_pem(keys, "keys of `signed_by`")
    return read


def _read_pem(given: object, subject: str) -> bytes:
    """PEM text or bytes as they are, else the file that they name. Errors call it `subject`."""
    if isinstance(given, bytes):
        return given
    if isinstance(given, str) and ("-----BEGIN" in given or not given):
        return given.encode()
    if not isinstance(given, (str, os.PathLike)):
        message = f"{subject} cannot be of type `{type(given).__name__}`"
        raise InvalidArgumentError(message, "give the path of a PEM file, or its contents")
    with os_errors(f"read the {subject}", given):
        return Path(given).expanduser().read_bytes()


def spell_device(device: object) -> str:
    """A device as `cpu`, `cuda` or `cuda:N`. A bare `cuda` is PyTorch's current device, once it has one."""
    if isinstance(device, int):
        return f"cuda:{device}"
    # megatensors has a class with `as_str`, and Paddle says `gpu`.
    text = str(device.as_str() if hasattr(device, "as_str") else device)
    text = text.strip().lower().replace("gpu", "cuda")
    torch = sys.modules.get("torch")
    if text == "cuda" and torch and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return text
