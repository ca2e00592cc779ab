"""Every place where mega patches vLLM, which has official hooks only for the loader and for finding adapters.

| patched | so that |
|---|---|
| `EngineArgs.create_engine_config`, `create_model_config` | a URL becomes an outline before vLLM reads the config |
| `get_model_path` in `arg_utils` | with HF_HUB_OFFLINE, a URL is not looked for in the hub's cache |
| `EngineCore.collective_rpc` | a reload is fetched and checked on every rank before any of them starts it |
| `AsyncLLM.add_lora` | an adapter's path may be a URL |

Without `--load-format mega`, each passes straight on, except that `get_model_path` returns a URL instead of failing.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import logging
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any

import vllm
import vllm.envs
from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry

from .._core.errors import InvalidArgumentError, MegaError, UnsupportedError
from .lora import Adapters
from .outline import Origin, Outline, fetch_whole
from .reload import check_can_replace
from .serving import Options, is_url, open_outlines, source_for
from .vllm_arguments import OUR_KEYS, VLLMS_KEYS, rewrite_arguments

TESTED_VERSIONS = "0.32 to 0.36"

# Below vLLM's logger, for its format and its level.
log = logging.getLogger("vllm.mega_loader")

# What this vLLM lacks. It is an error only for those who use the load format.
_misfits: list[str] = []
# In the API server.
_adapters: Adapters | None = None
# In a worker: the model that is ready to replace the one that it serves.
_staged: Outline | None = None


def install() -> None:
    patches: list[tuple[str, tuple[str, ...], Callable[..., Any]]] = [
        ("vllm.engine.arg_utils.EngineArgs.create_engine_config", (), _create_config),
        ("vllm.engine.arg_utils.EngineArgs.create_model_config", (), _create_config),
        ("vllm.engine.arg_utils.get_model_path", ("model",), _get_model_path),
        ("vllm.v1.engine.core.EngineCore.collective_rpc", ("method", "timeout", "args", "kwargs"), _collective_rpc),
        ("vllm.v1.engine.async_llm.AsyncLLM.add_lora", ("lora_request",), _add_lora),
    ]
    for target, parameters, replacement in patches:
        original = require(target, *parameters)
        if original is not None and not hasattr(original, "patched_by_mega"):
            owner, _, name = target.rpartition(".")
            setattr(pkgutil.resolve_name(owner), name, _wrap(original, replacement))
    require("vllm.v1.engine.core.EngineCore.reset_prefix_cache", "reset_running_requests", "reset_connector")
    require("vllm.v1.engine.core.EngineCore.reset_encoder_cache")


def require(target: str, *parameters: str) -> Any:
    """vLLM's function or class `target`, if it takes these parameters. Otherwise `None`, and `check_fit` will raise."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        found = None
    if found is not None and (not parameters or set(parameters) <= inspect.signature(found).parameters.keys()):
        return found
    _misfits.append(f"{target}({', '.join(parameters)})")
    # If the patch for the arguments is what is missing, vLLM refuses a URL before `check_fit` is reached.
    log.warning("--load-format mega will not work: this vLLM has no `%s`", _misfits[-1])
    return None


def check_fit() -> None:
    if _misfits:
        message = f"--load-format mega does not fit vLLM {vllm.__version__}, which has no `{_misfits[0]}`"
        hint = f"use vLLM {TESTED_VERSIONS} or a later mega; or leave --load-format out, and start with `mega run`"
        raise UnsupportedError(message, hint)


def options_of(config: Any) -> Options:
    """`config` is a `LoadConfig` or an `EngineArgs`."""
    keys = (*OUR_KEYS, *VLLMS_KEYS)
    return Options(config.model_loader_extra_config, keys, vllm.envs.VLLM_CACHE_ROOT, config.download_dir)


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    patched.patched_by_mega = True  # type: ignore[attr-defined]
    return patched


def _is_mega(config: Any) -> bool:
    return str(config.load_format).lower() == "mega"


# Starting


def _get_model_path(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return model if is_url(str(model)) else original(model, *args, **kwargs)


def _create_config(original: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    # One of the two patched methods calls the other.
    if not _is_mega(engine_args) or hasattr(engine_args, "_rewritten_by_mega"):
        return original(engine_args, *args, **kwargs)
    check_fit()
    outlines = _prepare(engine_args)
    engine_args._rewritten_by_mega = True
    config = original(engine_args, *args, **kwargs)
    # The server may read the config and the tokenizer for as long as it runs.
    weakref.finalize(getattr(config, "model_config", config), outlines.clear)
    return config


def _prepare(engine_args: Any) -> list[Outline]:
    global _adapters
    # The pins go into this dictionary. Several API servers each build their config from the same parsed arguments,
    # which is how the pins reach them. Anyone else's dictionary is theirs, and may be used for another engine.
    if isinstance(engine_args.model_loader_extra_config, dict) and engine_args._api_process_count == 1:
        engine_args.model_loader_extra_config = dict(engine_args.model_loader_extra_config)
    options = options_of(engine_args)
    folder = options.extra.get("adapters")
    if folder and not (engine_args.enable_lora and vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING):
        hint = "add --enable-lora, and set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        raise InvalidArgumentError("vLLM would never look in the folder of `adapters`", hint)
    _adapters = Adapters(options.reading, folder)
    if folder:
        LoRAResolverRegistry.register_resolver("mega", _Resolver(_adapters))

    outlines = rewrite_arguments(engine_args, options)
    for outline in outlines:
        if outline.origin.version:
            # A handler may keep the record, which must not keep the model in use.
            log.info("Using version %s of %s", outline.origin.version, str(outline))
    return outlines


# Adapters. They are fetched in the API server, so that the engine goes on serving, and all ranks get one version.


class _Resolver(LoRAResolver):  # type: ignore[misc]
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> Any:
        path = await asyncio.to_thread(self._adapters.find, lora_name)
        # vLLM gives it an id of its own.
        return None if path is None else LoRARequest(lora_name=lora_name, lora_int_id=1, lora_path=path)


async def _add_lora(original: Callable[..., Any], engine: Any, lora_request: Any) -> Any:
    if _adapters and _is_mega(engine.vllm_config.load_config) and is_url(lora_request.lora_path):
        # The server keeps this object, and sends it along with each request for the adapter.
        path = await asyncio.to_thread(_adapters.fetch, lora_request.lora_name, lora_request.lora_path)
        lora_request.lora_path = path
    return await original(engine, lora_request)


# Reloading. vLLM takes its model apart before it asks for the first tensor, so a later failure kills the engine.


def _collective_rpc(
    original: Callable[..., Any],
    core: Any,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    if method != "reload_weights" or not _is_mega(core.vllm_config.load_config):
        return original(core, method, timeout, args, kwargs)
    asked = dict(zip(("weights_iterator", "weights_path", "is_checkpoint_format"), args, strict=False)) | (kwargs or {})
    if asked.get("weights_iterator") is not None:
        return original(core, method, timeout, args, kwargs)
    if unknown := asked.keys() - {"weights_iterator", "weights_path", "is_checkpoint_format", "revision"}:
        raise InvalidArgumentError(f"a reload does not take `{min(unknown)}`", "it takes `weights_path` and `revision`")

    options = options_of(core.vllm_config.load_config)
    origin = _origin_to_reload(core, options, asked.get("weights_path"), asked.pop("revision", None))
    new = Outline(origin, options.reading)
    # These calls have no timeout, and do not raise: either would leave replies in the queues that later calls read.
    failures = [error for errors in original(core, _stage, None, (new.origin, new.path)) for error in errors]
    original(core, _unstage, None, (not failures,))
    if failures:
        raise failures[0]

    results = original(core, method, timeout, (), asked | {"weights_path": new.path})
    core._mega_origin = new.origin
    # What has been computed with the old weights must not be reused. Requests under way are computed again.
    core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    core.reset_encoder_cache()
    log.info("Reloaded %s%s", str(new), f" at version {new.origin.version}" if new.origin.version else "")
    return results


def _origin_to_reload(core: Any, options: Options, path: str | None, revision: str | None) -> Origin:
    """Without a path, that is the same source as before, at whichever version it has now."""
    name = core.vllm_config.model_config.model
    served = getattr(core, "_mega_origin", None) or options.pins.get(name) or Origin(source_for(name))
    if path is not None:
        return Origin(source_for(str(path)), revision, prefers_consolidated=served.prefers_consolidated)
    return dataclasses.replace(served, version=None, revision=served.revision if revision is None else revision)


def _stage(worker: Any, origin: Origin, path: str) -> list[Exception]:
    """Runs in each worker. Fetches and checks the new model, and returns what is wrong with it.

    The error is in a list, since vLLM treats an exception that is returned like one that is raised.
    """
    global _staged
    try:
        config = worker.vllm_config
        options = options_of(config.load_config)
        served = options.outline(config.model_config.model, config.model_config.revision)
        check_can_replace(served, Outline(origin, options.reading, path))
        # One rank of each node reads what was cached already.
        held = fetch_whole(origin, options.reading, verify=worker.local_rank == 0)
        # A model that is whole when it is opened is read without another word with the store.
        _staged = Outline(origin, options.reading, path)
        check_can_replace(served, _staged)
        held.release()
    except MegaError as error:
        return [error]
    except Exception as error:
        log.exception("Cannot prepare the reload")
        return [RuntimeError(f"{type(error).__name__}: {error}")]
    return []


def _unstage(worker: Any, is_accepted: bool) -> None:
    """Runs in each worker. Hands the new model to the loader and lets go of the old one, or drops the new one."""
    global _staged
    if is_accepted and _staged is not None:
        open_outlines.pop(worker.vllm_config.model_config.model, None)
        open_outlines[_staged.path] = _staged
    _staged = None
