"""One version of a model, as an inference engine is shown it before the weights have arrived.

An engine builds its model from a folder: the config, the tokenizer, and also the names and headers of the weight files,
which tell it about tied embeddings, quantised layers and the layout. So it is given an *outline* of the real folder.
That has links to all files but the shards, and for each shard a *stub*: a safetensors file with the header alone.

The engine chooses among the stubs by its own rules, and `Outline.tensors` streams what they stand for. Code that reads
a stub's tensors by itself fails, since the file is cut short.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from .. import _native
from .._core.arguments import Settings
from .._core.errors import InvalidArgumentError, MegaError, NoSpaceError, NotFoundError
from .._core.loading import iter_tensors, stream_tensors
from .._core.local import local_path
from .._core.session import Session
from .._core.urls import below, name_of, scheme_of, without_secrets
from .outline_folder import OutlineFolder

_log = logging.getLogger("mega_loader")
_T = TypeVar("_T")

# Bounds the cache that takes configs and tokenizers when mega's own has no room for them.
_SPARE_CACHE_LIMIT = "4GB"

# Mistral publishes its own layout under these names, beside that of transformers. `params.json` is its config.
_CONSOLIDATED = ("consolidated.safetensors.index.json", "consolidated.safetensors")
# Weights and indexes at the top of a folder, which would compete with the stubs.
_MAIN_WEIGHTS = re.compile(
    r"(model|pytorch_model|consolidated)([-.].*)?\.(safetensors|bin|pt|pth)|.*\.mega|.*\.index(\.\w+)?\.json"
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model comes from. It is passed between an engine's processes, so its fields are plain values."""

    source: str
    # What the user has asked for.
    revision: str | None = None
    # The id that this came to when it was first opened. A local source has none, since each node may have its own copy.
    version: str | None = None
    # Where the config and the tokenizer are, if they are not beside the weights.
    config_source: str | None = None
    # Whether to take Mistral's layout from a folder that has two.
    prefers_consolidated: bool = False

    @property
    def is_local(self) -> bool:
        return scheme_of(self.source) == "file"


@dataclasses.dataclass(frozen=True)
class Reading:
    """How an engine's models are read."""

    settings: Settings
    verify: bool
    # Where outlines are made.
    root: Path

    def session(self, origin: Origin, verify: bool) -> Session:
        revision = None if origin.is_local else origin.version or origin.revision
        return Session(self.settings | {"revision": revision}, verify=verify)

    def with_room(self, fetch: Callable[[Reading], _T]) -> _T:
        """Runs `fetch`, for small files that an engine must find on disk even if the weights cannot be cached."""
        try:
            return fetch(self)
        except NoSpaceError:
            spare: Settings = {"cache_dir": self.root.with_name("mega-companions"), "cache_limit": _SPARE_CACHE_LIMIT}
            return fetch(dataclasses.replace(self, settings=self.settings | spare))


class Outline:
    """An open model, and the folder that shows it to an engine. The cache keeps the model for as long as this lives.

    A local folder that an engine can read as it is, is its own outline. `path` is for a process that has been told
    the path of another's outline, and may be on another node.
    """

    def __init__(self, origin: Origin, reading: Reading, path: str | None = None) -> None:
        self._reading = reading
        self._companions = _Companions.find(origin, reading)
        origin = self._companions.origin
        self._session = reading.session(origin, reading.verify)
        with self._session as loader:
            self._model = loader.open([origin.source])
        version = None if origin.is_local else self._session.stats()["version"]
        self.origin = dataclasses.replace(origin, version=version)
        self.infos = self._model.tensors()
        self.config = _read_config(self._companions.folder)

        # The file that the engine sees each tensor in, by its absolute path, and the tensor's name there.
        self._places: dict[str, tuple[str, str]] = {}
        shards = {info.name: self._model.file_of(info.name) for info in self.infos}
        self.shard_names = {name_of(shard) for shard in set(shards.values())}
        if any(name.lower().endswith(".gguf") for name in self.shard_names):
            message = f"`{self}` is a GGUF model, which --load-format mega does not load"
            raise InvalidArgumentError(message, "leave --load-format out, and start the server with `mega run`")
        if self._is_readable_in_place():
            self.path = os.fspath(self._companions.folder)
            self._places = {name: (os.path.abspath(shard), name) for name, shard in shards.items()}
        else:
            stubs = {name: _place_in_stubs(name, shard) for name, shard in shards.items()}
            self._folder = self._make_folder(stubs, path)
            self.path = os.fspath(self._folder.path)
            self._places = {name: (os.path.join(self.path, stub), key) for name, (stub, key) in stubs.items()}

    def __str__(self) -> str:
        return without_secrets(self.origin.source)

    def tensors(self, files: Iterable[str], is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
        """The wanted tensors of the weight `files` in this folder, for PyTorch in host memory."""
        chosen = set(map(os.path.abspath, files))
        keys = {name: key for name, (file, key) in self._places.items() if file in chosen and is_wanted(key)}
        yield from stream_tensors(self._session, self._session.framework("pt"), self._model, keys)
        # Weights that mega did not choose, such as an extra head, are real files in the folder.
        if others := sorted(chosen - {file for file, _ in self._places.values()}):
            settings = self._reading.settings | {"variant": None, "cache_local": False}
            yield from iter_tensors(others, framework="pt", tensor_filter=is_wanted, **settings)

    def start_download(self) -> None:
        """Fetches the weights into the cache in the background. Processes that stream them share this download."""

        def download() -> None:
            # Not in a `with` block: a progress bar on this thread could hold a lock when the engine forks.
            loader = self._reading.session(self.origin, verify=False).loader
            try:
                loader.hold(self.origin.source, with_companions=not self.origin.config_source).release()
            except MegaError as error:
                _log.warning("`%s` is not fetched ahead, but while it loads: %s", str(self), error.message)

        threading.Thread(target=download, name="mega-download", daemon=True).start()

    def _is_readable_in_place(self) -> bool:
        names_its_folder = self.origin.is_local and _local(self.origin.source).is_dir()
        is_narrowed = self.origin.config_source or self._reading.settings.get("variant")
        return names_its_folder and not is_narrowed and not any(name.endswith(".mega") for name in self.shard_names)

    def _make_folder(self, stubs: dict[str, tuple[str, str]], path: str | None) -> OutlineFolder:
        contents: dict[str, dict[str, _native.TensorInfo]] = {}
        for info in self.infos:
            stub, key = stubs[info.name]
            contents.setdefault(stub, {})[key] = info
        written = {stub: _header(infos) for stub, infos in contents.items()}

        # Without an index, an engine reads every safetensors file of the folder. That is right only if it would have
        # done so in the source, and the folder holds nothing but the source's files.
        needs_index = bool(self._model.index_metadata()) or self._companions.held is None
        weight_map = {key: stub for stub, key in stubs.values() if "/" not in stub}
        if needs_index and weight_map:
            is_consolidated = all(stub.startswith("consolidated") for stub in written)
            index = _CONSOLIDATED[0] if is_consolidated else "model.safetensors.index.json"
            size = sum(info.size for info in self.infos)
            written[index] = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}).encode()

        folder = self._companions.folder.absolute()
        linked = {name: folder / name for name in os.listdir(folder) if not _MAIN_WEIGHTS.fullmatch(name)}
        if path is not None:
            return OutlineFolder(Path(path), written, linked)
        identity = f"{self} {self.origin.version}"
        return OutlineFolder.below(self._reading.root, identity, _model_name(self.origin), written, linked)


def fetch_whole(origin: Origin, reading: Reading, verify: bool) -> _native.Folder:
    """Brings all of a model into the cache and holds it there. With `verify`, what was cached already is checked."""
    with reading.session(origin, verify) as loader:
        return loader.hold(origin.source, with_companions=not origin.config_source)


def fetch_companions(source: str, reading: Reading, revision: str | None = None) -> Path:
    """A local folder with the config and tokenizer files of `source`."""

    def fetch(reading: Reading) -> Path:
        with Session(reading.settings | {"revision": revision}) as loader:
            return loader.companions(source)

    return reading.with_room(fetch)


@dataclasses.dataclass(frozen=True)
class _Companions:
    """The files that go with a model's weights."""

    # With the weights that the engine would choose, at the version that these files are of.
    origin: Origin
    folder: Path
    # Set if the folder is the cache's, for this very version.
    held: _native.Folder | None = None

    @classmethod
    def find(cls, origin: Origin, reading: Reading) -> _Companions:
        if origin.config_source and scheme_of(origin.config_source) == "file":
            _check_signature(origin.config_source, reading)
            return cls(origin, _local(origin.config_source))
        if origin.config_source:
            return cls(origin, fetch_companions(origin.config_source, reading))
        if origin.is_local:
            _check_signature(origin.source, reading)
            path = _local(origin.source)
            return cls(origin, path if path.is_dir() else path.parent)

        found = cls._fetch(origin, reading)
        assert found.held
        consolidated = next((name for name in _CONSOLIDATED if name in found.held.left_out), None)
        names_a_file = name_of(origin.source) in (*found.held.shards, *found.held.indexes)
        has_params = (found.folder / "params.json").is_file()
        if names_a_file or not (origin.prefers_consolidated and consolidated and has_params):
            return found
        narrowed = dataclasses.replace(found.origin, source=below(origin.source, consolidated))
        # A single file that no manifest lists has another id than its folder.
        if origin.revision is None:
            with contextlib.suppress(NotFoundError):
                return cls._fetch(narrowed, reading)
            narrowed = dataclasses.replace(narrowed, version=None)
        return cls._fetch(narrowed, reading)

    @classmethod
    def _fetch(cls, origin: Origin, reading: Reading) -> _Companions:
        def hold(reading: Reading) -> _native.Folder:
            with reading.session(origin, verify=True) as loader:
                return loader.hold(origin.source, with_companions=True, without_shards=True)

        held = reading.with_room(hold)
        return cls(dataclasses.replace(origin, version=held.version), held.path, held)


def _check_signature(source: str, reading: Reading) -> None:
    """Holds the folder of the local `source` to its signature, if one is asked for. Engines read any file there."""
    with Session(reading.settings | {"cache_local": False}) as loader:
        if loader.checks_signatures:
            loader.companions(source)


def _local(source: str) -> Path:
    return local_path(source, "give a path").expanduser()


def _read_config(folder: Path) -> dict[str, Any] | None:
    """`None` if there is none that can be read, which the engine will have its own words for."""
    for name in ("config.json", "params.json"):
        with contextlib.suppress(OSError, ValueError):
            if isinstance(config := json.loads((folder / name).read_bytes()), dict):
                return config
    return None


def _place_in_stubs(name: str, shard: str) -> tuple[str, str]:
    """The path of the stub for the tensor `name` of the file at `shard`, and the tensor's name in that stub."""
    stub = PurePosixPath(name_of(shard).rpartition("/")[2]).with_suffix(".safetensors").name
    # mega names a pipeline's tensors `component/name`.
    component, _, key = name.partition("/")
    if key and component not in (".", "..") and shard.partition("?")[0].split("/")[-2:-1] == [component]:
        return f"{component}/{stub}", key
    return stub, name


def _header(infos: dict[str, _native.TensorInfo]) -> bytes:
    """The start of a safetensors file with these tensors."""
    entries = {}
    offset = 0
    for key, info in infos.items():
        entries[key] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": [offset, offset + info.size]}
        offset += info.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text


def _model_name(origin: Origin) -> str:
    """The name of the model's folder. Engines guess from it, as SGLang does at chat templates."""
    parts = without_secrets(origin.config_source or origin.source).rstrip("/").split("/")
    name = parts[-2] if _MAIN_WEIGHTS.fullmatch(parts[-1]) and len(parts) > 1 else parts[-1]
    return re.sub(r"[^A-Za-z0-9._-]", "_", name.partition("@")[0]).strip(".")[:100] or "model"
