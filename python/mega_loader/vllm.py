"""`--load-format mega` for vLLM, which imports this module through the entry point `vllm.general_plugins`."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Iterator
from typing import Any, cast
from urllib.parse import quote

from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from ._core.arguments import Settings
from ._core.errors import InvalidArgumentError
from ._core.folders import prefetch
from ._core.loading import iter_tensors

__all__ = ["MegaModelLoader", "register"]

# Keys of `--model-loader-extra-config`.
_OURS = ("source", "source_for", "verify")
_THEIRS = ("enable_weights_track",)


def register() -> None:
    register_model_loader("mega")(MegaModelLoader)


class MegaModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, with its checks for missing weights, on a stream of tensors from mega.

    The tensors are in host memory, since vLLM takes each rank's share of them and copies that to its GPU.
    """

    def __init__(self, load_config: Any) -> None:
        extra = load_config.model_loader_extra_config
        known = [*_OURS, *_THEIRS, *Settings.__annotations__]
        if not isinstance(extra, dict) or extra.keys() - set(known):
            given = ", ".join(sorted(extra.keys() - set(known))) if isinstance(extra, dict) else type(extra).__name__
            message = f"--load-format mega does not know this in --model-loader-extra-config: {given}"
            raise InvalidArgumentError(message, f"its keys are {', '.join(known)}")
        self._extra = extra
        self._settings = cast(Settings, {name: extra[name] for name in Settings.__annotations__ if name in extra})
        # What is left to vLLM, it must read in a format that it knows.
        plain = copy.copy(load_config)
        plain.load_format = "auto"
        plain.model_loader_extra_config = {name: extra[name] for name in _THEIRS if name in extra}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        prefetch(self._source(model_config), verify=bool(self._extra.get("verify", True)), **self._settings)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        source = self._source(model_config)
        if getattr(model, "allow_patterns_overrides", None) or self.load_config.safetensors_load_strategy == "torchao":
            message = f"vLLM reads {type(model).__name__} in a way of its own, which --load-format mega lacks"
            raise InvalidArgumentError(message, "leave --load-format out, and start vLLM with `mega run`")
        is_unused = getattr(model, "is_unused_checkpoint_weight", None) or (lambda name: False)
        self.counter_before_loading_weights = time.perf_counter()
        yield from iter_tensors(
            source,
            framework="pt",
            tensor_filter=lambda name: not is_unused(name) and not should_skip_weight(name, self.local_expert_ids),
            verify=bool(self._extra.get("verify")),
            **self._settings,
        )
        for secondary in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(secondary)

    def _source(self, model_config: Any) -> str:
        name = str(model_config.model)
        # A draft model, or a reload from another path, comes with the same keys. `source` is for the first model alone.
        if self._extra.get("source") and self._extra.setdefault("source_for", name) == name:
            return str(self._extra["source"])
        if os.path.exists(name):
            return name
        return f"hf://{name}@{quote(str(model_config.revision), safe='')}" if model_config.revision else f"hf://{name}"
