"""A model's local folder, as `from_pretrained` hands it to a library."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from .._core.arguments import Settings
from .._core.errors import InvalidFormatError
from .._core.session import Session
from .._core.urls import name_of
from .._megatensors.convert import convert_model

ADAPTER_CONFIG = "adapter_config.json"
# In the order in which transformers looks for them.
_READABLE = ("model.safetensors", "model.safetensors.index.json")


@dataclasses.dataclass(frozen=True)
class HeldModel:
    """A model's folder in the cache.

    It is not evicted until `cleanup` is closed, which also removes the temporary folders that were made for it.
    """

    folder: Path
    # The folder, or the file in it that the source names.
    path: Path
    # The weights that mega chose. There are none if it cannot read their format.
    shards: list[Path]
    indexes: list[Path]
    # For reading `path` in place.
    settings: Settings
    cleanup: contextlib.ExitStack

    @classmethod
    def fetch(
        cls, session: Session, source: str, variant: str | None, cleanup: contextlib.ExitStack, is_base: bool = False
    ) -> HeldModel:
        """Prefetches `source`, and holds its folder. The session's revision does not apply to an adapter's base."""
        name = name_of(source)
        with session as loader:
            # A GGUF file has its config inside. Any other must come with the config of its own version.
            held = loader.hold(source, with_companions=not name.lower().endswith(".gguf"), is_base=is_base)
            cleanup.callback(held.release)
        session.note_left_out(source, held.left_out)
        folder = held.path
        shards = [folder / shard for shard in held.shards]
        indexes = [folder / index for index in held.indexes]
        path = folder / name if (folder / name).is_file() else folder
        # The folder has just been held to its signature, if the session asks for one.
        settings: Settings = {"variant": variant, "cache_local": False, "signed_by": False}
        return cls(folder, path, shards, indexes, settings, cleanup)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def is_adapter(self) -> bool:
        """Whether it is a PEFT adapter alone, without the model that it adapts."""
        are_named_so = all(shard.name.startswith("adapter_model.") for shard in self.shards)
        return self.has(ADAPTER_CONFIG) and (are_named_so or not self.has("config.json"))

    def is_what_transformers_reads(self) -> bool:
        """Whether transformers, given the folder, would load the weights that mega chose and checked."""
        theirs = next((name for name in _READABLE if self.has(name)), None)
        return self.has("config.json") and [theirs] == [path.name for path in self.indexes or self.shards]

    def tensor_sources(self) -> list[Path]:
        """What to read the tensors of the chosen weights from."""
        if self.indexes and not self._index_names_too_much():
            return self.indexes
        return self.shards

    def _index_names_too_much(self) -> bool:
        """Whether the index names a tensor that no shard has.

        mega's own loads refuse that, while transformers takes what there is. So such a model is read from its shards.
        """
        if len(self.indexes) != 1:
            return False
        try:
            with Session(self.settings) as loader:
                loader.open([str(self.indexes[0])])
        except InvalidFormatError:
            return True
        return False

    def temporary_folder(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mega-")))

    def as_safetensors(self, **options: Any) -> Path:
        """A temporary copy of the folder, with the weights converted. `options` are those of `convert_model`."""
        copy = self.temporary_folder()
        sources = self.shards if self._index_names_too_much() else [self.path]
        convert_model(sources, copy, format="safetensors", **options, **self.settings)
        return copy

    def for_transformers(self) -> Path:
        """A folder from which transformers loads the weights that mega chose."""
        if self.is_what_transformers_reads() or not self.shards:
            return self.folder
        return self.as_safetensors()
