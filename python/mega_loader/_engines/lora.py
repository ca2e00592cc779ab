"""LoRA adapters that a server fetches while it runs."""

from __future__ import annotations

import re

from .. import _native
from .._core.errors import InvalidArgumentError, NotFoundError
from .._core.session import Session
from .._core.urls import below, without_secrets
from .held import ADAPTER_CONFIG
from .outline import Reading

# A client chooses the name, so it must not lead out of the folder.
_PLAIN_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class Adapters:
    """The adapters that have been fetched, by name. Each stays in the cache until another takes its name."""

    def __init__(self, reading: Reading, folder: str | None) -> None:
        self._settings = reading.settings | {"variant": None}
        self._folder = folder
        self._held: dict[str, _native.Folder] = {}

    def fetch(self, name: str, source: str) -> str:
        """The local path of the current version of `source`. Each version has its own."""
        with Session(self._settings, verify=True) as loader:
            held = loader.hold(source, with_companions=True)
        if not (held.path / ADAPTER_CONFIG).is_file():
            message = f"`{without_secrets(source)}` has no {ADAPTER_CONFIG}"
            raise InvalidArgumentError(message, "name a folder that PEFT has saved an adapter in")
        self._held[name] = held
        return str(held.path)

    def find(self, name: str) -> str | None:
        """The local path of the adapter `name` in the folder of adapters, if that has one."""
        if self._folder is None or not _PLAIN_NAME.fullmatch(name):
            return None
        try:
            return self.fetch(name, below(self._folder, name))
        except NotFoundError:
            return None
