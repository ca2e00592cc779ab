"""`--load-format mega` for SGLang, which imports this module through the entry point `sglang.srt.plugins`.

SGLang keeps its load formats in a closed enum, and much of its code asks which one is in use. So `mega` lasts only
until the arguments are resolved. It then becomes `auto` on an outline, which a hook on the default loader streams.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import logging
import os
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.choices import add_load_format_choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ._core.errors import InvalidArgumentError, UnsupportedError
from ._core.urls import scheme_of, without_secrets
from ._engines.outline import Origin, Outline, fetch_companions
from ._engines.serving import Options, is_url, source_for

__all__ = ["register"]

_log = logging.getLogger("sglang.mega_loader")

_LOADER = "sglang.srt.model_loader.loader.DefaultModelLoader"
# Takes the options and the pins to the schedulers. The default loader refuses keys that it does not know.
_HANDOVER = "SGLANG_PLUGIN_MEGA_LOADER"

# The server may read their configs and tokenizers for as long as it runs.
_served: list[Outline] = []


def register() -> None:
    add_load_format_choices(["mega"])
    register_resolution_hook("handle_model_source_paths")(_rewrite_arguments)
    HookRegistry.register(f"{_LOADER}._get_weights_iterator", _get_weights_iterator, HookType.AROUND)


def _options(extra: object, download_dir: str | None) -> Options:
    return Options(extra, (), envs.SGLANG_CACHE_DIR.get(), download_dir)


def _rewrite_arguments(server_args: Any, previous: Callable[[Any], None]) -> None:
    args = resolving_view(server_args)
    if args.load_format == "mega":
        _check_fit()
        extra = args.model_loader_extra_config or {}
        options = _options(json.loads(extra) if isinstance(extra, str) else dict(extra), args.download_dir)
        fields = {"load_format": "auto", "model_loader_extra_config": "{}"}
        declare_resolution(server_args, "mega_loader", **fields, **_model_fields(args, options))
        declare_resolution(server_args, "mega_loader", **_draft_fields(args, options))
        os.environ[_HANDOVER] = json.dumps({"extra": options.extra, "download_dir": args.download_dir})
    elif args.speculative_draft_load_format == "mega":
        raise InvalidArgumentError("mega loads a draft only along with its model", "add --load-format mega")
    previous(server_args)


def _check_fit() -> None:
    """SGLang only logs a hook that it cannot apply."""
    loader = pkgutil.resolve_name(_LOADER)
    is_hooked = hasattr(getattr(loader, "_get_weights_iterator", None), "__wrapped__")
    prepare = getattr(loader, "_prepare_weights", None)
    if not is_hooked or prepare is None or "safetensors_index_file" not in inspect.signature(prepare).parameters:
        message = "--load-format mega does not fit the default loader of this SGLang"
        hint = "use SGLang 1.0 or a later mega; or leave --load-format out, and start with `mega run`"
        raise UnsupportedError(message, hint)


def _model_fields(args: Any, options: Options) -> dict[str, Any]:
    from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint

    given = args.model_path
    origin = Origin(source_for(given), options.extra.get("revision", args.revision))
    outline = options.pin(origin)
    # SGLang takes Mistral's own layout for a few families, which it knows by their names.
    if is_mistral_native_checkpoint(outline.path, None):
        outline = options.pin(dataclasses.replace(origin, prefers_consolidated=True))
    _start(outline)

    fields = {"model_path": outline.path, "served_model_name": args.served_model_name or _served_name(given)}
    if args.tokenizer_path in (None, given):
        fields["tokenizer_path"] = outline.path
    elif is_url(args.tokenizer_path):
        fields["tokenizer_path"] = str(fetch_companions(args.tokenizer_path, options.reading))
    if is_url(given):
        fields["revision"] = None
    return fields


def _draft_fields(args: Any, options: Options) -> dict[str, Any]:
    given = args.speculative_draft_model_path
    if args.speculative_draft_load_format not in (None, "mega"):
        return {}
    fields: dict[str, Any] = {"speculative_draft_load_format": None}
    if given is not None:
        outline = options.pin(Origin(source_for(given), args.speculative_draft_model_revision))
        _start(outline)
        fields["speculative_draft_model_path"] = outline.path
    return fields


def _start(outline: Outline) -> None:
    _served.append(outline)
    outline.start_download()
    if outline.origin.version:
        _log.info("Using version %s of %s", outline.origin.version, outline)


def _served_name(given: str) -> str:
    """SGLang reads a colon as the start of an adapter's name, and allows one only in a bucket's URL."""
    name = without_secrets(given) if is_url(given) else given
    if scheme_of(name) in ("s3", "gs", "az"):
        return name
    return name.split("://")[-1].replace(":", "_")


def _get_weights_iterator(original: Callable[..., Any], loader: Any, source: Any, **kwargs: Any) -> Any:
    """Not a generator, so that SGLang sees a bad model before it touches its own."""
    if _HANDOVER not in os.environ:
        return original(loader, source, **kwargs)
    options = _options(**json.loads(os.environ[_HANDOVER]))
    name = source.model_or_path
    pinned = options.pins.get(name)
    if pinned and not pinned.is_local:
        return _stream(loader, source, options.outline(name))
    if is_url(name):
        message = "each rank would find a version of its own, so SGLang cannot update its weights from a URL"
        raise InvalidArgumentError(message, "give the folder that `mega prefetch` prints")
    # Local files are opened anew, since an update may have overwritten them.
    if pinned:
        return _stream(loader, source, Outline(pinned, options.reading, name))
    if any(Path(name).glob("*.mega")):
        return _stream(loader, source, Outline(Origin(name), options.reading))
    return original(loader, source, **kwargs)


def _stream(loader: Any, source: Any, outline: Outline) -> Iterator[tuple[str, Any]]:
    from sglang.srt.model_loader.weight_utils import maybe_add_mtp_safetensors

    folder, files, are_safetensors = loader._prepare_weights(
        outline.path, None, source.fall_back_to_pt, source.allow_patterns_overrides, source.safetensors_index_file
    )
    if are_safetensors and source.model_config is not None:
        files = maybe_add_mtp_safetensors(files, folder, "model.safetensors.index.json", source.model_config.hf_config)
    draft_layer = loader.load_config.draft_model_idx
    # The model's rule is for the names in the files, which a prefix or a draft's renumbering would change.
    is_unused = source.is_unused_weight if not source.prefix and draft_layer is None else None
    tensors = outline.tensors(files, lambda name: is_unused is None or not is_unused(name))
    if draft_layer is not None:
        return loader._filter_mtp_weights(tensors, source.prefix, draft_layer)  # type: ignore[no-any-return]
    return ((source.prefix + name, tensor) for name, tensor in tensors)
