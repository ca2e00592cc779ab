"""The classes of transformers and diffusers, from any source.

A library is given a folder in the cache, checked and held, if it would choose the weights there that mega chose.
Otherwise transformers is given the tensors, and any other library, or a class that reads more of the folder than
transformers does, a copy as safetensors.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import weakref
from pathlib import Path
from typing import Any, cast

from .._core.arguments import Settings, Source, one_source
from .._core.errors import InvalidArgumentError, NotFoundError
from .._core.in_place import load_into
from .._core.loading import load_state_dict
from .._core.session import Session
from .._core.urls import at_revision, below, without_secrets
from . import adapters
from .held import ADAPTER_CONFIG, HeldModel

_HUB_ONLY = {
    "token": "set HF_TOKEN, or log in",
    "proxies": "set HTTPS_PROXY",
    "force_download": "leave it out: a source that has changed is fetched again",
}
# A config would take these for its own values, where they are meant for the loading.
_NOT_FOR_CONFIGS = ("dtype", "torch_dtype", "quantization_config")


def from_pretrained(
    cls: Any, source: Source, *, device: object = None, nogds: bool = False, verify: bool = True, **kwargs: Any
) -> Any:
    """Calls `cls.from_pretrained` on a source, through the cache. Configs, tokenizers and processors fetch no weights.

    The keywords for settings are mega's, `cache_dir`, `variant` and `revision` among them. `subfolder` and `gguf_file`
    narrow the source, and the rest go to `cls`. With `device`, mega reads the weights into that device's memory.
    Without `verify`, only the size and time of cached files are checked. An adapter is loaded onto the base that its
    config names, or for `PeftModel` onto `model`.
    """
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        message = "the first argument must be a class that has `from_pretrained`"
        raise InvalidArgumentError(message, "call from_pretrained(AutoModelForCausalLM, source)")
    if device is not None and (not _has_weights(cls) or kwargs.get("device_map") is not None):
        raise InvalidArgumentError("`device` is for a model that has no `device_map`", "leave one out")
    if adapters.takes_a_base(cls) and kwargs.get("model") is None:
        message = f"`{cls.__name__}` needs the model that the adapter is for"
        raise InvalidArgumentError(message, "pass it as `model`, or use an AutoPeftModel class")
    settings = _take_settings(kwargs)
    root = one_source(source)
    subfolder = kwargs.pop("subfolder", None) or ""
    gguf_file = kwargs.pop("gguf_file", None) or ""
    kwargs["local_files_only"] = True
    if _is_transformers(cls) or adapters.finds_its_base(cls):
        # Left unset, the first asks at the terminal, and the second fetches code from the hub.
        kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
        if _has_weights(cls):
            kwargs.setdefault("use_kernels", "kernel_config" in kwargs)

    session = Session(settings, "cpu" if device is None else device, nogds, verify=verify)
    try:
        if device is not None:
            session.framework("pt")
        if not _has_weights(cls) and not gguf_file:
            return cls.from_pretrained(str(_companions(session, root, subfolder)), **kwargs)
        return _load(cls, session, below(root, subfolder, gguf_file), settings, device is not None, nogds, kwargs)
    finally:
        session.close()


def _is_transformers(cls: type) -> bool:
    # PEFT's models borrow a mixin from transformers.
    return any(base.__module__.startswith("transformers.") for base in cls.__mro__) and not adapters.takes_a_base(cls)


def _has_weights(cls: type) -> bool:
    bases = {base.__name__ for base in cls.__mro__}
    if _is_transformers(cls):
        return "PreTrainedModel" in bases or hasattr(cls, "_model_mapping")
    return "SchedulerMixin" not in bases


def _take_settings(kwargs: dict[str, Any]) -> Settings:
    """Removes mega's own keywords from `kwargs`, and returns them."""
    for name, hint in _HUB_ONLY.items():
        if kwargs.pop(name, None):
            raise InvalidArgumentError(f"`{name}` is for the hub's own client, which is not used", hint)
    settings = {name: kwargs.pop(name) for name in Settings.__annotations__ if name in kwargs}
    if kwargs.pop("local_files_only", None):
        settings["offline"] = True
    return cast(Settings, settings)


def _companions(session: Session, source: str, subfolder: str) -> Path:
    """A local folder with the model's config and tokenizer files, and no weights."""
    with session as loader:
        try:
            return loader.companions(below(source, subfolder))
        except NotFoundError:
            # A folder with no weights of its own, such as a pipeline's `tokenizer/`, belongs to the model above it.
            if subfolder and (folder := loader.companions(source) / subfolder).is_dir():
                return folder
            raise


def _load(
    cls: Any, session: Session, source: str, settings: Settings, has_device: bool, nogds: bool, kwargs: dict[str, Any]
) -> Any:
    """Loads a class that has weights. `has_device` is whether the caller has named a device for them."""
    with contextlib.ExitStack() as cleanup:
        held = HeldModel.fetch(session, source, settings.get("variant"), cleanup)
        state: dict[str, Any] = {}
        if adapters.takes_a_base(cls):
            loaded = adapters.load_onto(cls, held, kwargs)
        elif adapters.finds_its_base(cls) or (_is_transformers(cls) and held.is_adapter()):
            loaded = adapters.load_with_base(cls, session, held, source, kwargs)
        elif _is_transformers(cls):
            loaded, state = _for_transformers(cls, held, has_device, kwargs)
            # PEFT saves this as an adapter's base. The config keeps the folder, for code that reads files there.
            _model_in(loaded).name_or_path = without_secrets(at_revision(source, settings.get("revision")))
        else:
            loaded = _for_another_library(cls, held, kwargs)
        model = _model_in(loaded)
        if has_device:
            reading: Settings = {"backend": settings.get("backend"), "direct_io": settings.get("direct_io")}
            if destinations := _allocate_parameters(model, state, session.device):
                load_into(held.tensor_sources(), destinations, strict=False, nogds=nogds, **(held.settings | reading))
            model.to(session.device)
        if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
            # Layers that are offloaded are read from the folder at each step.
            weakref.finalize(model, cleanup.pop_all().close)
    return loaded


def _model_in(loaded: Any) -> Any:
    """With `output_loading_info`, a library returns a report too."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _for_another_library(cls: Any, held: HeldModel, kwargs: dict[str, Any]) -> Any:
    if any(shard.suffix == ".mega" for shard in held.shards):
        return cls.from_pretrained(str(held.as_safetensors()), **kwargs)
    variant = held.settings["variant"]
    return cls.from_pretrained(str(held.folder), **({"variant": variant} if variant else {}), **kwargs)


def _for_transformers(
    cls: Any, held: HeldModel, has_device: bool, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """What `cls` loads, and the borrowed tensors that it was given, if any."""
    if held.shards and held.shards[0].suffix == ".gguf":
        return cls.from_pretrained(str(held.shards[0].parent), gguf_file=held.shards[0].name, **kwargs), {}
    needs_tensors = bool(held.shards) and (has_device or not held.is_what_transformers_reads())
    if needs_tensors and not held.has(ADAPTER_CONFIG):
        model_class, config, unused = _configure(cls, held.folder, kwargs)
        if not _reads_its_folder(model_class):
            state = load_state_dict(held.tensor_sources(), framework="pt", borrow=True, **held.settings)
            return _from_tensors(model_class, config, held.folder, state, unused), state
    loaded = cls.from_pretrained(str(held.for_transformers()), **kwargs)
    _model_in(loaded).config.name_or_path = str(held.folder)
    return loaded, {}


def _reads_its_folder(model_class: type) -> bool:
    """Whether it has a `from_pretrained` of its own, as Qwen2.5-Omni does to read its speakers' voices."""
    owner = next(base for base in model_class.__mro__ if "from_pretrained" in vars(base))
    return owner.__name__ != "PreTrainedModel"


def _configure(cls: Any, folder: Path, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's own class, its config, and the keywords that the config has not taken."""
    transformers = importlib.import_module("transformers")
    kwargs = dict(kwargs)
    is_trusted = kwargs["trust_remote_code"]
    config = kwargs.pop("config", None) or folder
    if not isinstance(config, transformers.PretrainedConfig):
        if not Path(config).is_file() and not (Path(config) / "config.json").is_file():
            raise NotFoundError("the model has no config.json", "put one beside the weights, or pass `config`")
        kept = {name: kwargs.pop(name) for name in _NOT_FOR_CONFIGS if name in kwargs}
        config_class = getattr(cls, "config_class", None) or transformers.AutoConfig
        config, unused = config_class.from_pretrained(str(config), return_unused_kwargs=True, **kwargs)
        kwargs = unused | kept | {"local_files_only": True, "trust_remote_code": is_trusted}
    if hasattr(cls, "_model_mapping"):
        cls, config = _behind_auto(cls, config, folder, is_trusted)
    return cls, config, kwargs


def _from_tensors(cls: Any, config: Any, folder: Path, state: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """transformers takes tensors only in place of a folder, so what it would read beside the weights is read here."""
    transformers = importlib.import_module("transformers")
    loaded = cls.from_pretrained(None, config=config, state_dict=dict(state), **kwargs)
    model = _model_in(loaded)
    model.config.name_or_path = str(folder)
    if model.can_generate() and kwargs.get("generation_config") is None:
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(str(folder), local_files_only=True)
        elif (folder / "config.json").is_file():
            # Older models keep these values in their config, which drops them when it is loaded.
            values = json.loads((folder / "config.json").read_bytes())
            model.generation_config = transformers.GenerationConfig.from_model_config(values)
    return loaded


def _behind_auto(auto: Any, config: Any, folder: Path, is_trusted: bool) -> tuple[Any, Any]:
    """The class that an Auto class stands for, and its config, which may be only the text part of `config`."""
    if is_trusted and (name := (getattr(config, "auto_map", None) or {}).get(auto.__name__)):
        modules = importlib.import_module("transformers.dynamic_module_utils")
        return modules.get_class_from_dynamic_module(name, str(folder), local_files_only=True), config
    # An Auto class cannot load without a folder, and tells its choice only by making a model.
    with importlib.import_module("torch").device("meta"):
        on_meta = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(on_meta), config if type(on_meta.config) is type(config) else on_meta.config


def _allocate_parameters(model: Any, state: dict[str, Any], device: str) -> dict[str, Any]:
    """Gives empty memory on `device` to each parameter that is still a tensor of `state`, and returns it by that name.

    A parameter that transformers has cast, merged or quantised cannot be read from the file, and is left as it is.
    """
    if not state or getattr(model, "hf_quantizer", None) is not None:
        return {}

    def place(tensor: Any) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    # PyTorch counts the changes that are made to a tensor in place.
    names = {place(tensor): name for name, tensor in state.items() if tensor.numel() and not tensor._version}
    destinations = {}
    for parameter in model.parameters():
        if (name := names.pop(place(parameter), None)) is not None:
            parameter.data = destinations[name] = parameter.detach().new_empty(parameter.shape, device=device)
    return destinations
