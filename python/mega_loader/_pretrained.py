"""The classes of transformers and diffusers, from any source.

A library is given a folder in the cache, checked and held, if it would choose the weights there that mega chose.
Otherwise transformers is given the tensors, and any other library a copy as safetensors.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
import json
import re
import tempfile
import weakref
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

from ._convert import convert_model
from ._errors import InvalidArgumentError, NotFoundError
from ._functions import load_state_dict
from ._placing import load_into
from ._session import Session, Settings, Source, one_source

# In the order in which transformers looks for them.
_READABLE = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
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

    The keywords for settings are mega's, `cache_dir` and `variant` among them. `revision`, `subfolder` and `gguf_file`
    narrow the source, and the rest go to `cls`. With `device`, mega reads the weights into that device's memory.
    Without `verify`, only the size and time of cached files are checked.
    """
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        message = "the first argument must be a class that has `from_pretrained`"
        raise InvalidArgumentError(message, "call from_pretrained(AutoModelForCausalLM, source)")
    if device is not None and (not _has_weights(cls) or kwargs.get("device_map") is not None):
        raise InvalidArgumentError("`device` is for a model that has no `device_map`", "leave one out")
    settings = _take_settings(kwargs)
    root = _at_revision(one_source(source), kwargs.pop("revision", None))
    subfolder, gguf_file = kwargs.pop("subfolder", None) or "", kwargs.pop("gguf_file", None) or ""
    kwargs["local_files_only"] = True
    if _is_transformers(cls):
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
        return _load(cls, session, _below(root, subfolder, gguf_file), settings, device is not None, nogds, kwargs)
    finally:
        session.close()


def _is_transformers(cls: type) -> bool:
    return any(base.__module__.startswith("transformers.") for base in cls.__mro__)


def _has_weights(cls: type) -> bool:
    bases = {base.__name__ for base in cls.__mro__}
    if _is_transformers(cls):
        return "PreTrainedModel" in bases or hasattr(cls, "_model_mapping")
    return "SchedulerMixin" not in bases


def _take_settings(kwargs: dict[str, Any]) -> Settings:
    for name, hint in _HUB_ONLY.items():
        if kwargs.pop(name, None):
            raise InvalidArgumentError(f"`{name}` is for the hub's own client, which is not used", hint)
    settings = {name: kwargs.pop(name) for name in Settings.__annotations__ if name in kwargs}
    if kwargs.pop("local_files_only", None):
        settings["offline"] = True
    return cast(Settings, settings)


def _at_revision(source: str, revision: str | None) -> str:
    if revision is None:
        return source
    if not (found := re.fullmatch(r"(hf://[^/@]+/[^/@]+)(/.*)?", source)):
        raise InvalidArgumentError("`revision` is for an `hf://` source that names none itself", "leave it out")
    return f"{found[1]}@{quote(revision, safe='')}{found[2] or ''}"


def _is_url(source: str) -> bool:
    """Whether it is percent-encoded and may have a query, unlike a path or a bucket's key."""
    return source.startswith(("http://", "https://", "file://"))


def _name_of(source: str) -> str:
    return (unquote(source.partition("?")[0]) if _is_url(source) else source).rpartition("/")[2]


def _below(source: str, *names: str) -> str:
    path = "/".join(name.strip("/") for name in names if name)
    if not path:
        return source
    base, mark, query = source.partition("?") if _is_url(source) else (source, "", "")
    return f"{base.removesuffix('/')}/{quote(path) if _is_url(source) else path}{mark}{query}"


def _companions(session: Session, source: str, subfolder: str) -> Path:
    with session as loader:
        try:
            return loader.companions(_below(source, subfolder))
        except NotFoundError:
            # A folder with no weights of its own, such as a pipeline's `tokenizer/`, belongs to the model above it.
            if subfolder and (folder := loader.companions(source) / subfolder).is_dir():
                return folder
            raise


@dataclasses.dataclass(frozen=True)
class _Weights:
    """The weights in a held folder. `path` and `settings` open them in place."""

    folder: Path
    path: Path
    settings: Settings
    files: list[Path]
    indexes: list[Path]

    @classmethod
    def find(cls, folder: Path, source: str, given: Settings) -> _Weights:
        name = _name_of(source)
        path = folder / name if (folder / name).is_file() else folder
        settings: Settings = {"variant": given.get("variant"), "cache_local": False}
        with Session(settings) as loader:
            model = loader.open([str(path)])
        files, indexes = json.loads(model.metadata_json()), json.loads(model.index_metadata_json())
        return cls(folder, path, settings, list(map(Path, files)), list(map(Path, indexes)))

    def have_a_config(self) -> bool:
        return any((self.folder / name).is_file() for name in ("config.json", "adapter_config.json"))

    def are_an_adapter(self) -> bool:
        return self.files[0].name == "adapter_model.safetensors"

    def are_what_transformers_reads(self) -> bool:
        theirs = next((name for name in _READABLE if (self.folder / name).is_file()), None)
        return self.have_a_config() and [theirs] == [path.name for path in self.indexes or self.files]


def _load(
    cls: Any, session: Session, source: str, settings: Settings, is_placed: bool, nogds: bool, kwargs: dict[str, Any]
) -> Any:
    with session as loader:
        # A GGUF file has its config inside. Any other must come with the config of its own version.
        held = loader.hold(source, not _name_of(source).lower().endswith(".gguf"))
    try:
        weights = _Weights.find(held.path(), source, settings)
        state: dict[str, Any] = {}
        if not _is_transformers(cls):
            loaded = _from_folder(cls, weights, kwargs)
        elif weights.files[0].suffix == ".gguf":
            loaded = cls.from_pretrained(str(weights.files[0].parent), gguf_file=weights.files[0].name, **kwargs)
        elif weights.are_what_transformers_reads() and (not is_placed or weights.are_an_adapter()):
            loaded = cls.from_pretrained(str(weights.folder), **kwargs)
        else:
            state = load_state_dict(weights.path, framework="pt", borrow=True, **weights.settings)
            loaded = _from_tensors(cls, weights.folder, state, kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if is_placed:
            reading: Settings = {"backend": settings.get("backend"), "direct_io": settings.get("direct_io")}
            if destinations := _make_room(model, state, session.device):
                load_into(weights.path, destinations, strict=False, nogds=nogds, **(weights.settings | reading))
            model.to(session.device)
    except BaseException:
        held.release()
        raise
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        # Layers that are offloaded are read from the folder at each step.
        weakref.finalize(model, held.release)
    else:
        held.release()
    return loaded


def _from_folder(cls: Any, weights: _Weights, kwargs: dict[str, Any]) -> Any:
    if all(file.suffix != ".mega" for file in weights.files):
        variant = weights.settings["variant"]
        return cls.from_pretrained(str(weights.folder), **({"variant": variant} if variant else {}), **kwargs)
    with tempfile.TemporaryDirectory(prefix="mega-") as converted:
        convert_model(weights.path, converted, format="safetensors", **weights.settings)
        return cls.from_pretrained(converted, **kwargs)


def _from_tensors(cls: Any, folder: Path, state: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """transformers takes tensors only in place of a folder, so what it would read beside the weights is read here."""
    transformers = importlib.import_module("transformers")
    kwargs, is_trusted = dict(kwargs), kwargs["trust_remote_code"]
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

    loaded = cls.from_pretrained(None, config=config, state_dict=dict(state), **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = str(folder)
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
        hollow = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(hollow), config if type(hollow.config) is type(config) else hollow.config


def _make_room(model: Any, state: dict[str, Any], device: str) -> dict[str, Any]:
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
