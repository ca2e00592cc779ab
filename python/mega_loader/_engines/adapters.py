"""PEFT adapters, whose config names the model that they adapt.

transformers and PEFT follow that name only to a local folder or the hub's own cache. So mega fetches the base, and
gives the library a temporary folder of links to the adapter's files, with a config that names the base's local folder.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from .._core.errors import InvalidArgumentError, InvalidFormatError, NotFoundError
from .._core.session import Session
from .._core.urls import SCHEMES_WITH_HOSTS, at_revision, origin_of, scheme_of, without_secrets
from .held import ADAPTER_CONFIG, HeldModel

_BASE = "base_model_name_or_path"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_GIVE_THE_BASE = "load the base yourself, and call from_pretrained(PeftModel, source, model=base)"


def takes_a_base(cls: type) -> bool:
    """Whether it is a class such as `PeftModel`, which is given a model that is loaded already."""
    return _derives_from(cls, "PeftModel", "PeftMixedModel")


def finds_its_base(cls: type) -> bool:
    """Whether it is a class such as `AutoPeftModelForCausalLM`."""
    return _derives_from(cls, "_BaseAutoPeftModel")


def _derives_from(cls: type, *names: str) -> bool:
    return any(base.__module__.startswith("peft.") and base.__name__ in names for base in cls.__mro__)


def load_onto(cls: Any, adapter: HeldModel, kwargs: dict[str, Any]) -> Any:
    """Loads `adapter` onto the `model` among `kwargs`."""
    return cls.from_pretrained(model_id=str(_folder_for_peft(adapter)), **kwargs)


def load_with_base(cls: Any, session: Session, adapter: HeldModel, source: str, kwargs: dict[str, Any]) -> Any:
    """Loads `adapter`, which has come from `source`, onto the base that its config names."""
    folder = _folder_for_peft(adapter)
    config = _read_config(folder / ADAPTER_CONFIG, source)
    base_source = _base_source(config, source)
    try:
        base = HeldModel.fetch(session, base_source, None, adapter.cleanup, is_base=True)
    except NotFoundError as error:
        raise NotFoundError(f"the adapter's base is missing: {error.message}", _GIVE_THE_BASE) from error
    if base.is_adapter():
        raise InvalidArgumentError(f"the base `{without_secrets(base_source)}` is an adapter too", _GIVE_THE_BASE)

    linked = adapter.temporary_folder()
    for path in folder.iterdir():
        # transformers would take a folder that has a config.json for the base itself.
        if path.name not in (ADAPTER_CONFIG, "config.json"):
            (linked / path.name).symlink_to(path)
    (linked / ADAPTER_CONFIG).write_text(json.dumps(config | {_BASE: str(base.for_transformers())}))
    loaded = cls.from_pretrained(str(linked), **kwargs)

    # What is saved from this model must name the base as the adapter did, not by this machine's folder.
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    name = config[_BASE] if _HUB_NAME.fullmatch(config[_BASE]) else without_secrets(config[_BASE])
    for peft_config in getattr(model, "peft_config", {}).values():
        peft_config.base_model_name_or_path = name
    inner = model.get_base_model() if finds_its_base(cls) else model
    inner.name_or_path, inner.config.name_or_path = name, str(base.folder)
    return loaded


def _folder_for_peft(adapter: HeldModel) -> Path:
    if not adapter.has(ADAPTER_CONFIG):
        raise NotFoundError(f"the source has no {ADAPTER_CONFIG}", "name the folder that the adapter was saved to")
    is_readable = any(map(adapter.has, ("adapter_model.safetensors", "adapter_model.bin")))
    if is_readable and (adapter.path == adapter.folder or adapter.path.stem == "adapter_model"):
        return adapter.folder
    # PEFT reads one file, of that name.
    return adapter.as_safetensors(basename="adapter_model", max_shard_size=1 << 50)


def _read_config(path: Path, source: str) -> dict[str, Any]:
    subject = f"the {ADAPTER_CONFIG} of `{without_secrets(source)}`"
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidFormatError(f"{subject} is not JSON: {error}", "save the adapter again") from None
    if not isinstance(config, dict) or not isinstance(config.get(_BASE), str) or not config[_BASE].strip():
        raise InvalidArgumentError(f"{subject} names no base model", _GIVE_THE_BASE)
    return config


def _base_source(config: dict[str, Any], adapter: str) -> str:
    """The source of the base that `config` names. Fails if an adapter from the source `adapter` may not name it."""
    name: str = config[_BASE]
    is_public = scheme_of(adapter) in ("hf", "http", "https")
    if _HUB_NAME.fullmatch(name) and (is_public or not os.path.isdir(name)):
        name = f"hf://{name}"
    if not _may_follow(adapter, name, is_public):
        message = f"the adapter names `{without_secrets(name)}` as its base, which mega does not follow from there"
        raise InvalidArgumentError(message, f"if you trust it, {_GIVE_THE_BASE}")
    if scheme_of(name) == "hf" and "@" not in name and isinstance(config.get("revision"), str):
        return at_revision(name, config["revision"])
    return name


def _may_follow(adapter: str, base: str, is_public: bool) -> bool:
    """A stranger's config must not make this machine read its own files and buckets, or call hosts on its network."""
    scheme = scheme_of(base)
    if scheme == "hf":
        return True
    if scheme in SCHEMES_WITH_HOSTS and scheme == scheme_of(adapter) and origin_of(base) == origin_of(adapter):
        return True
    # WEBHDFS_TOKEN would go to whichever host is named.
    return not is_public and scheme not in ("webhdfs", "swebhdfs")
