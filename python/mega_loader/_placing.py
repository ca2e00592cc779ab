"""Tensors that are the caller's: loading into them, and saving them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ._dtypes import block_shape, is_quantised
from ._errors import ChangedError, CorruptError, InvalidArgumentError, UnsupportedError
from ._frameworks import make_framework
from ._memory import is_a, laid_out, locate
from ._session import Session, Settings, Sources, flatten

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Model, _Description, _Memory


def _place_of(name: str, tensor: Any) -> object:
    """Equal for tied weights."""
    memory = locate(name, tensor, writing=False)
    return repr(memory[1:5]) if memory and 0 not in memory[2] else id(tensor)


def _match(
    destinations: dict[str, Any], stored: Collection[str], strict: bool
) -> tuple[list[str], list[str], list[str]]:
    """The keys to load, those that the model lacks, and those that have no destination."""
    # Of tied weights, one is loaded: the last, as PyTorch would have it.
    chosen = {_place_of(key, tensor): key for key, tensor in destinations.items() if key in stored}
    missing = [
        key for key, tensor in destinations.items() if key not in stored and _place_of(key, tensor) not in chosen
    ]
    unexpected = [key for key in stored if key not in destinations]
    for keys, problem in [(missing, "the model has no tensor for"), (unexpected, "there is no destination for")]:
        if strict and keys:
            more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
            message = f"{problem} {', '.join(map(repr, keys[:5]))}{more}"
            raise InvalidArgumentError(message, "pass `key_mapping`, or strict=False")
    return list(chosen.values()), missing, unexpected


def _divide(pairs: list[tuple[_Description, Any]]) -> tuple[dict[str, list[_Memory]], dict[str, Any]]:
    """The destinations that can be read straight into, by device, and those that need converting, by name."""
    direct: defaultdict[str, list[_Memory]] = defaultdict(list)
    converted = {}
    for description, tensor in pairs:
        name, dtype, shape, _ = description
        memory = locate(name, tensor, writing=True)
        if is_quantised(dtype):
            if not memory or memory[1] != "U8":
                message = f"tensor {name!r} is raw blocks of {dtype}, which cannot be cast"
                raise UnsupportedError(message, "give a contiguous uint8 destination, its last dimension in bytes")
            shape = block_shape(description)
        given = memory[2] if memory else list(tensor.shape)
        if given != shape:
            message = f"tensor {name!r} is {shape} in the model, and its destination is {given}"
            raise InvalidArgumentError(message, "give a destination of the same shape")
        if memory and memory[1] == dtype:
            direct[memory[3]].append(memory)
        else:
            converted[name] = tensor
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
    sources, is_last_try = flatten(filenames), False
    while True:
        with session as loader:
            model = loader.open(sources)
        offered = model.tensors()
        stored = {(key_mapping or str)(description[0]): description for description in offered}
        if len(stored) < len(offered):
            raise InvalidArgumentError("two tensors are mapped to one key", "change `key_mapping`")
        chosen, missing, unexpected = _match(destinations, stored, strict)
        try:
            with session:
                _fill(model, [(stored[key], destinations[key]) for key in chosen])
            return missing, unexpected
        except (ChangedError, CorruptError):
            if is_last_try:
                raise
            is_last_try = True


def _fill(model: Model, pairs: list[tuple[_Description, Any]]) -> None:
    direct, converted = _divide(pairs)
    for memories in direct.values():
        model.read_into(memories)
    stream = model.stream(list(converted))
    while loaded := stream.take():
        tensor = converted[loaded.describe()[0]]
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
        loader.save(memories, path, dict(metadata or {}))
