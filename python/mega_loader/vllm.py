"""`--load-format mega` for vLLM, which imports this module through the entry point `vllm.general_plugins`."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from ._core.errors import ChangedError, InvalidArgumentError
from ._engines import vllm_hooks
from ._engines.outline import Outline, fetch_whole
from ._engines.serving import other_stages_layers
from ._engines.vllm_arguments import VLLMS_KEYS

__all__ = ["MegaModelLoader", "register"]

# What the loader uses of vLLM's internals.
_LOADERS = model_loader.__name__
vllm_hooks.require(f"{_LOADERS}.DefaultModelLoader._get_weights_iterator", "source")
vllm_hooks.require(f"{_LOADERS}.DefaultModelLoader._prepare_weights", "subfolder", "allow_patterns_overrides")
_is_other_ranks_expert = vllm_hooks.require(f"{_LOADERS}.ep_weight_filter.should_skip_weight")
_encoder_files = vllm_hooks.require(
    f"{_LOADERS}.weight_utils.filter_mm_encoder_only_safetensors_files", "weights_mapper"
)
_PLACEHOLDER = vllm_hooks.require("vllm.model_executor.models.utils.PPMissingLayer")
vllm_hooks.require("vllm.model_executor.models.utils.WeightsMapper.map_name")


def register() -> None:
    register_model_loader("mega")(MegaModelLoader)
    vllm_hooks.install()


class MegaModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, with its choice of files and its checks for missing weights, on tensors that mega streams.

    The tensors are in host memory, since vLLM takes each rank's share of them and copies that to its GPU.
    """

    # A process loads the main model first. Only some ranks may go on to load a draft.
    _has_loaded = False

    def __init__(self, load_config: Any) -> None:
        vllm_hooks.check_fit()
        self._options = vllm_hooks.options_of(load_config)
        extra = self._options.extra
        if extra.get("source") and not self._options.pins:
            message = "`source` works only in a config that is made from vLLM's arguments"
            raise InvalidArgumentError(message, "make the config with `EngineArgs.create_engine_config`")
        self._other_stages: tuple[str, ...] = ()
        self._mapper: Any = None
        # vLLM chooses the files as it does by default.
        plain = copy.copy(load_config)
        plain.load_format = "auto"
        plain.model_loader_extra_config = {name: extra[name] for name in VLLMS_KEYS if name in extra}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        verify = bool(self._options.extra.get("verify", True))
        fetch_whole(self._outline(model_config).origin, self._options.reading, verify).release()

    def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        # On another node this makes the folder, which some models read while they are built.
        outline = self._outline(model_config)
        if vllm_config.parallel_config.nnodes > 1 and not MegaModelLoader._has_loaded:
            _check_nodes_agree(outline)
        MegaModelLoader._has_loaded = True
        return super().load_model(vllm_config, model_config, *args, **kwargs)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            message = "vLLM reads torchao checkpoints in a way of its own, which --load-format mega lacks"
            raise InvalidArgumentError(message, "leave --load-format out, and start vLLM with `mega run`")
        # `auto` would give Mistral's tensors to a class that expects the names of transformers.
        self.load_config.load_format = "hf" if model_config.config_format == "hf" else "auto"
        self._other_stages = other_stages_layers(model, _PLACEHOLDER)
        self._mapper = getattr(model, "hf_to_vllm_mapper", None)
        self.counter_before_loading_weights = time.perf_counter()
        yield from super().get_all_weights(model_config, model)

    def _outline(self, model_config: Any) -> Outline:
        return self._options.outline(str(model_config.model), model_config.revision)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        outline = self._options.outline(str(source.model_or_path), source.revision)
        folder, files, are_safetensors, index = self._prepare_weights(
            outline.path, source.subfolder, None, source.fall_back_to_pt, source.allow_patterns_overrides
        )
        if self._encoder_only_lm_prefixes is not None and are_safetensors:
            prefixes, mapper = self._encoder_only_lm_prefixes, self._encoder_only_weights_mapper
            files = _encoder_files(files, folder, index, prefixes, weights_mapper=mapper)

        def is_wanted(name: str) -> bool:
            is_unused = source.is_unused_weight is not None and source.is_unused_weight(name)
            is_elsewhere = _is_other_ranks_expert(name, self.local_expert_ids)
            return not (is_unused or is_elsewhere or self._is_in_another_stage(source.prefix + name))

        return ((source.prefix + name, tensor) for name, tensor in outline.tensors(files, is_wanted))

    def _is_in_another_stage(self, name: str) -> bool:
        if not self._other_stages:
            return False
        mapped = name if self._mapper is None else self._mapper.map_name(name)
        return mapped is not None and mapped.startswith(self._other_stages)


def _check_nodes_agree(outline: Outline) -> None:
    """With `--nnodes`, each node parses its own arguments, and so asks the store for itself."""
    versions = {outline.origin.version}
    for group in (get_tp_group(), get_pp_group()):
        gathered: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(gathered, versions, group=group.cpu_group)
        versions = set().union(*gathered)
    if len(found := sorted(filter(None, versions))) > 1:
        message = f"the nodes have found different versions of `{outline}`: {', '.join(found)}"
        raise ChangedError(message, "start them again, or give them all one --revision")
