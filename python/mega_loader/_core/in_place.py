"""Tensors that are the caller's: loading into them, and saving them."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from .arguments import Settings, Sources, flatten
from .dtypes import block_shape, is_quantised
from .errors import ChangedError, CorruptError, InvalidArgumentError, UnsupportedError
from .frameworks import make_framework
from .memory import Memory, is_a, laid_out, locate
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._native import Model, TensorInfo

# How many keys an error names.
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class _Match:
    """How a model's keys and the destinations' fit together."""

    to_load: list[str]
    # Destinations that nothing fills.
    missing: list[str]
    # The model's keys that have no destination.
    unexpected: list[str]


def _identity(name: str, tensor: Any) -> object:
    """A value that is equal for tied weights."""
    memory = locate(name, tensor, writing=False)
    if memory is None or 0 in memory.shape:
        return id(tensor)
    return memory.dtype, tuple(memory.shape), memory.device, memory.address


def _match(destinations: dict[str, Any], stored: Collection[str]) -> _Match:
    # Of tied weights, one is loaded: the last, as PyTorch would have it.
    chosen = {_identity(key, tensor): key for key, tensor in destinations.items() if key in stored}
    missing = [
        key for key, tensor in destinations.items() if key not in stored and _identity(key, tensor) not in chosen
    ]
    unexpected = [key for key in stored if key not in destinations]
    return _Match(list(chosen.values()), missing, unexpected)


def _refuse_any(keys: list[str], problem: str) -> None:
    if not keys:
        return
    message = f"{problem} {', '.join(map(repr, keys[:_MOST_NAMED]))}"
    if len(keys) > _MOST_NAMED:
        message += f" and {len(keys) - _MOST_NAMED} more"
    raise InvalidArgumentError(message, "pass `key_mapping`, or strict=False")


def _divide(pairs: list[tuple[TensorInfo, Any]]) -> tuple[dict[str, list[Memory]], dict[str, Any]]:
    """The destinations that can be read straight into, by device, and those that need converting, by name."""
    direct: defaultdict[str, list[Memory]] = defaultdict(list)
    converted = {}
    for info, tensor in pairs:
        memory = locate(info.name, tensor, writing=True)
        shape = info.shape
        if is_quantised(info.dtype):
            if not memory or memory.dtype != "U8":
                message = f"tensor {info.name!r} is raw blocks of {info.dtype}, which cannot be cast"
                raise UnsupportedError(message, "give a contiguous uint8 destination, its last dimension in bytes")
            shape = block_shape(info)
        given = memory.shape if memory else list(tensor.shape)
        if given != shape:
            message = f"tensor {info.name!r} is {shape} in the model, and its destination is {given}"
            raise InvalidArgumentError(message, "give a destination of the same shape")
        if memory and memory.dtype == info.dtype:
            direct[memory.device].append(memory)
        else:
            converted[info.name] = tensor
    return direct, converted


def load_into(
    filenames: Sources,
    tensors: Any,
    *,
    strict: bool = True,
    key_mapping: Callable[[str], str] | None = None,
    nogds: bool = False,
    verify: bool = False,
    **settings: Unpack[Settings],
) -> tuple[list[str], list[str]]:
    """Overwrites `tensors`, a mapping or a `torch.nn.Module`, with a model's, with no second copy of the model.

    Returns the keys that the model lacks, and its keys that have no destination; with `strict`, either is an error.
    Names and shapes are checked before anything is written. After a later failure, the contents are unspecified.
    If the model is replaced or arrives damaged, it starts over once.
    """
    destinations = dict(tensors.state_dict() if hasattr(tensors, "state_dict") else tensors)
    session = Session(settings, nogds=nogds, verify=verify)
    sources = flatten(filenames)
    is_last_try = False
    while True:
        with session as loader:
            model = loader.open(sources)
        offered = model.tensors()
        stored = {info.name if key_mapping is None else key_mapping(info.name): info for info in offered}
        if len(stored) < len(offered):
            raise InvalidArgumentError("two tensors are mapped to one key", "change `key_mapping`")
        match = _match(destinations, stored)
        if strict:
            _refuse_any(match.missing, "the model has no tensor for")
            _refuse_any(match.unexpected, "there is no destination for")
        try:
            with session:
                _fill(model, [(stored[key], destinations[key]) for key in match.to_load])
            return match.missing, match.unexpected
        except (ChangedError, CorruptError):
            if is_last_try:
                raise
            is_last_try = True


def _fill(model: Model, pairs: list[tuple[TensorInfo, Any]]) -> None:
    direct, converted = _divide(pairs)
    for memories in direct.values():
        model.read_into(memories)
    stream = model.stream(list(converted))
    while loaded := stream.take():
        tensor = converted[loaded.info.name]
        if is_a(tensor, "torch", "Tensor"):
            tensor.detach().copy_(make_framework("pt").tensor(loaded))
        elif is_a(tensor, "numpy", "ndarray"):
            tensor[...] = make_framework("numpy").tensor(loaded)
        else:
            tensor.set(make_framework("numpy", tensor.dtype).tensor(loaded))


def save_file(
    tensors: Mapping[str, Any],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    nogds: bool = False,
    **settings: Unpack[Settings],
) -> None:
    """Writes tensors in host or GPU memory as one safetensors file, which appears whole and synced, or not at all."""
    if "://" in os.fsdecode(path):
        raise InvalidArgumentError("`save_file` writes only to a local path", "save it locally, then upload it")
    if not all(isinstance(text, str) for text in [*tensors, *(metadata or {}), *(metadata or {}).values()]):
        raise InvalidArgumentError("names and metadata must be strings", "convert them with str()")
    memories = [laid_out(name, tensor) for name, tensor in tensors.items()]
    with Session(settings, nogds=nogds) as loader:
        loader.save(memories, path, metadata=dict(metadata or {}))
