"""Building a PyTorch module and loading its weights."""

from __future__ import annotations

import functools
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from .._core.arguments import Settings, Sources, flatten
from .._core.dtypes import DType
from .._core.errors import ChangedError, InvalidArgumentError, StateMismatchError
from .._core.frameworks import require
from .._core.loading import load_state_dict, select
from .._core.session import Session
from .metadata import merged_metadata

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._native import TensorInfo

ModelClass: TypeAlias = "str | Callable[..., Any]"


def load_model(
    filenames: Sources,
    *,
    device: object = "cpu",
    dtype: object = DType.AUTO,
    tensor_filter: Callable[[str], bool] | None = None,
    key_mapping: Callable[[str], str] | None = None,
    model_class: ModelClass | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    strict: bool = True,
    assign: bool = False,
    nogds: bool = False,
    allowed_classes: Iterable[ModelClass] = (),
    verify: bool = False,
    **settings: Unpack[Settings],
) -> Any:
    """Calls `model_class` with the model's `model.init.*` values and `model_kwargs`, and loads the weights into it.

    Without `model_class`, the class that the model's `model.class` names is used if it is in `allowed_classes`. With
    `assign`, the module takes borrowed tensors as its own, so that there is one copy of the weights.
    """
    torch = require("torch", "`load_model`")
    sources = flatten(filenames)
    session = Session(settings, device, nogds)
    framework = session.framework("pt", dtype)
    recipe, offered = _describe(session, sources)
    constructor = _import(model_class or _permitted(recipe.get("class"), allowed_classes))
    arguments = {key.removeprefix("init."): value for key, value in recipe.items() if key.startswith("init.")}
    build = functools.partial(_build, torch, constructor, arguments | dict(model_kwargs or {}))
    prefix = str(recipe.get("state_dict.prefix", ""))
    keys = select(offered, framework, tensor_filter, key_mapping or (lambda name: name.removeprefix(prefix)))

    module = _build_without_weights(torch, build, set(keys.values())) if assign else build()
    chosen = _choose_among_ties(module, set(keys.values()))
    state = load_state_dict(
        sources,
        device=device,
        dtype=dtype,
        nogds=nogds,
        framework="pt",
        tensor_filter=lambda name: name in keys and chosen.get(keys[name], keys[name]) == keys[name],
        key_mapping=keys.__getitem__,
        borrow=assign,
        verify=verify,
        **settings,
    )
    if _describe(session, sources) != (recipe, offered):
        raise ChangedError("the model changed while its module was being built", "load it again")
    if assign:
        # PyTorch adopts a Parameter as it is, which keeps ties, and lets `module.to` free what `state` refers to.
        for key in state.keys() & dict(module.named_parameters(remove_duplicate=False)).keys():
            state[key] = torch.nn.Parameter(state[key], requires_grad=False)
    state.update({key: state[source] for key, source in chosen.items()})
    try:
        module.load_state_dict(state, strict=strict, **({"assign": True} if assign else {}))
    except RuntimeError as error:
        hint = "check `model_kwargs`; for names that differ, pass `key_mapping` or strict=False"
        raise StateMismatchError(str(error), hint) from None
    if assign:
        module._mega_state_owner = state
    return module.to(session.device)


def _describe(session: Session, sources: list[str]) -> tuple[dict[str, Any], list[TensorInfo]]:
    """The model's `model.*` keys, without that prefix, and its tensors."""
    with session as loader:
        model = loader.open(sources)
    metadata = merged_metadata(model)
    recipe = {key.removeprefix("model."): value for key, value in metadata.items() if key.startswith("model.")}
    return recipe, model.tensors()


def _permitted(name: object, allowed: Iterable[ModelClass]) -> ModelClass:
    """The member of `allowed` that `name` names, or an error.

    A file chose `name`, so this imports nothing and calls no module's `__getattr__`.
    """
    if not isinstance(name, str):
        raise InvalidArgumentError("the model's metadata has no `model.class`", "pass `model_class`")
    module, _, attribute = name.rpartition(".")
    known = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    is_one = isinstance(allowed, str) or not isinstance(allowed, Iterable)
    candidates: Iterable[Any] = [allowed] if is_one else allowed
    for candidate in candidates:
        if candidate == name or (callable(candidate) and candidate is known):
            return cast(ModelClass, candidate)
    message = f"the model asks to import and call {name!r}, which has not been allowed"
    raise InvalidArgumentError(message, f"if you trust it, pass allowed_classes=[{name!r}]; or pass `model_class`")


def _import(model_class: ModelClass) -> Callable[..., Any]:
    hint = "give a callable, or a dotted name such as `torch.nn.Linear`"
    try:
        found = pkgutil.resolve_name(model_class) if isinstance(model_class, str) else model_class
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgumentError(f"the class {model_class!r} cannot be imported: {error}", hint) from error
    if not callable(found):
        raise InvalidArgumentError(f"the class {model_class!r} cannot be called", hint)
    return found


def _build(torch: Any, constructor: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    module = constructor(**arguments)
    if not isinstance(module, torch.nn.Module):
        message = f"the class made a `{type(module).__name__}`, not a torch.nn.Module"
        raise InvalidArgumentError(message, "for other objects, use `load_state_dict`")
    return module


def _choose_among_ties(module: Any, keys: Collection[str]) -> dict[str, str]:
    """Which of `keys` fills each of the module's tensors. Of tied weights it is the last, as PyTorch would have it."""
    tensors = module.state_dict(keep_vars=True)
    last = {id(tensor): key for key, tensor in tensors.items() if key in keys}
    return {key: last[id(tensor)] for key, tensor in tensors.items() if id(tensor) in last}


def _build_without_weights(torch: Any, build: Callable[[], Any], keys: Collection[str]) -> Any:
    """The module, with no memory behind the parameters that `keys` will replace."""
    try:
        module = _build_on_meta(torch, build)
    except (RuntimeError, NotImplementedError):
        pass
    else:
        replaced = {id(tensor) for key, tensor in module.state_dict(keep_vars=True).items() if key in keys}
        attributes = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
        tensors = [*module.parameters(), *module.buffers(), *attributes]
        if all(id(tensor) in replaced or not tensor.is_meta for tensor in tensors):
            return module
    # The constructor needs its parameters' values, or the model lacks some.
    module = build()
    for key, parameter in module.named_parameters(remove_duplicate=False):
        if key in keys and not torch.nn.parameter.is_lazy(parameter):
            parameter.data = parameter.new_empty(()).expand(parameter.shape)
    return module


def _build_on_meta(torch: Any, build: Callable[[], Any]) -> Any:
    """Builds the module with its parameters on the meta device.

    Buffers stay in memory: those that are not saved, such as rotary tables, need their values.
    """
    thread = threading.get_ident()
    twins: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def replace(_module: Any, _name: str, parameter: Any) -> Any:
        # The hook is global, and another thread may be building a module of its own.
        if threading.get_ident() != thread or type(parameter) is not torch.nn.Parameter or parameter.is_meta:
            return None
        if id(parameter) not in twins or twins[id(parameter)][0]() is not parameter:
            twin = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(twin).update(vars(parameter))
            twins[id(parameter)] = weakref.ref(parameter), twin
        return twins[id(parameter)][1]

    with torch.nn.modules.module.register_module_parameter_registration_hook(replace):
        return build()
