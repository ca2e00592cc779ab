"""What the plug-ins for vLLM and SGLang share: their options, and the models that a process has open.

The process that parses the arguments opens each model, and puts the path of its outline in place of the URL. It hands
`Options.pins` on to the others, so that each of them opens the same version under the same path.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from .._core.arguments import Settings
from .._core.errors import InvalidArgumentError
from .._core.urls import scheme_of
from .outline import Origin, Outline, Reading

# The key under which the pins travel in `--model-loader-extra-config`.
PINS = "pins"

# What this process has loaded, by the engine's names. Each keeps its model in the cache until it is replaced.
open_outlines: dict[str, Outline] = {}
# A forked child cannot use what its parent has opened.
os.register_at_fork(after_in_child=open_outlines.clear)


class Options:
    """A view of `--model-loader-extra-config`. `more_keys` are those that only this engine takes."""

    def __init__(self, extra: object, more_keys: Iterable[str], engine_cache: str, download_dir: str | None) -> None:
        known = [*more_keys, "verify", *Settings.__annotations__]
        if not isinstance(extra, dict) or extra.keys() - {*known, PINS}:
            unknown = sorted(extra.keys() - {*known, PINS}) if isinstance(extra, dict) else [type(extra).__name__]
            message = f"--load-format mega does not know this in --model-loader-extra-config: {', '.join(unknown)}"
            raise InvalidArgumentError(message, f"its keys are {', '.join(known)}")
        self.extra: dict[str, Any] = extra
        # A revision belongs to one model, while the settings are for drafts and adapters too.
        settings = {name: extra[name] for name in Settings.__annotations__ if name in extra and name != "revision"}
        if download_dir and not os.environ.get("MEGA_CACHE_DIR"):
            settings.setdefault("cache_dir", os.path.join(download_dir, "mega"))
        root = Path(engine_cache, "mega-outlines").expanduser()
        self.reading = Reading(cast(Settings, settings), bool(extra.get("verify")), root)

    @property
    def pins(self) -> dict[str, Origin]:
        """Where each outline is from, by its path."""
        return {path: Origin(**fields) for path, fields in self.extra.get(PINS, {}).items()}

    def pin(self, origin: Origin) -> Outline:
        """Opens a model at the version that is pinned for it, or else pins its current one. The caller keeps it."""
        for path, pinned in self.pins.items():
            if dataclasses.replace(pinned, version=None) == origin:
                return Outline(pinned, self.reading, path)
        outline = Outline(origin, self.reading)
        # An earlier engine in this process may have opened the same local folder, when that held other weights.
        open_outlines.pop(outline.path, None)
        self.extra[PINS] = self.extra.get(PINS, {}) | {outline.path: dataclasses.asdict(outline.origin)}
        return outline

    def outline(self, name: str, revision: str | None = None) -> Outline:
        """The model that the engine calls `name`: an outline's path, a local path, a URL or a name on the hub."""
        if name not in open_outlines:
            if pinned := self.pins.get(name):
                open_outlines[name] = Outline(pinned, self.reading, name)
            else:
                open_outlines[name] = Outline(Origin(source_for(name), revision), self.reading)
        return open_outlines[name]


def is_url(name: str) -> bool:
    return scheme_of(name) != "file" or name.startswith("file://")


def source_for(name: str) -> str:
    """To an engine, `org/name` is on the hub unless there is such a path."""
    is_path = os.path.exists(name) or name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1
    return name if is_url(name) or is_path else f"hf://{name}"


def other_stages_layers(model: Any, placeholder: type) -> tuple[str, ...]:
    """The prefixes of the names in the numbered layers that other stages of a pipeline have.

    Embeddings and heads have placeholders too, but a stage may fill its own from those of another if they are tied.
    """
    modules = model.named_modules(remove_duplicate=False)
    missing = [name for name, module in modules if isinstance(module, placeholder)]
    return tuple(f"{name}." for name in missing if name.rpartition(".")[2].isdigit())
