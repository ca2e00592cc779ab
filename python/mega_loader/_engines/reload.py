"""Whether a running engine can take another version's weights, and then answer as if it had started with them."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

from .._core.errors import InvalidArgumentError
from .outline import Outline

# An engine casts any of these to the type that it computes in.
_CASTABLE = {"F16", "BF16", "F32", "F64"}
# Keys of a config that a training run changes, and that an engine's model does not depend on.
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "pad_token_id"}
_MOST_NAMED = 3


def check_can_replace(served: Outline, new: Outline) -> None:
    """Raises unless `new` has the same tensors as `served`, and the same config if it has one."""
    differences = [*_tensor_differences(served, new), *_config_differences(served, new)]
    if differences:
        shown = "; ".join(differences[:_MOST_NAMED])
        if len(differences) > _MOST_NAMED:
            shown += f"; and {len(differences) - _MOST_NAMED} more"
        raise InvalidArgumentError(f"`{new}` does not fit the running model: {shown}", "start a new server for it")


def _tensor_differences(served: Outline, new: Outline) -> Iterator[str]:
    offered = {info.name: info for info in new.infos}
    for old in served.infos:
        info = offered.pop(old.name, None)
        if info is None:
            yield f"it lacks `{old.name}`"
        elif info.shape != old.shape or not (info.dtype == old.dtype or {info.dtype, old.dtype} <= _CASTABLE):
            yield f"`{old.name}` is {info.dtype} {info.shape}, not {old.dtype} {old.shape}"
    for name in offered:
        yield f"it adds `{name}`"


def _config_differences(served: Outline, new: Outline) -> Iterator[str]:
    if served.config is None or new.config is None or served.config == new.config:
        return
    before = dict(_flatten(_with_defaults(served.config)))
    after = dict(_flatten(_with_defaults(new.config)))
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            yield f"its config has `{key}` {after.get(key)!r}, not {before.get(key)!r}"


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """As transformers understands it, since each release writes other keys for the same model."""
    transformers = importlib.import_module("transformers")
    # A config that it does not know, or rejects with errors of any class, is compared as it is written.
    with contextlib.suppress(Exception):
        return dict(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config)).to_dict())
    return config


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key not in _INCIDENTAL:
            yield f"{prefix}{key}", value
