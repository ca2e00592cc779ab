"""Finding the bytes of the caller's own tensors and buffers. It imports no framework."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import sys
from typing import Any

from .dtypes import SAFETENSORS_NAMES
from .errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Memory:
    """Contiguous, little-endian memory of the caller's, which the native module reads or fills.

    The native module trusts that `address` has room for `shape` and `dtype` for as long as `owner` lives.
    """

    name: str
    # Spelled as in safetensors.
    dtype: str
    shape: list[int]
    device: str
    address: int
    owner: object


def is_a(value: object, module: str, name: str) -> bool:
    """Whether `value` is of the class `name` of `module`, which is not imported for this."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def _refuse(name: str, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name!r} is {what}", "give plain PyTorch, NumPy or CUDA arrays that have memory")


def locate(name: str, tensor: Any, writing: bool) -> Memory | None:
    """Where a tensor's bytes are, or `None` if they are not laid out as in a file."""
    if is_a(tensor, "torch", "Tensor"):
        torch = sys.modules["torch"]
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or is_wrapper:
            raise _refuse(name, f"a {type(tensor).__name__} on {tensor.device}, with the layout {tensor.layout}")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise _refuse(name, "a tensor whose storage has been freed")
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        dtype, device, address = str(tensor.dtype).removeprefix("torch."), str(tensor.device), tensor.data_ptr()
        shape, is_read_only = list(tensor.shape), False
    elif is_a(tensor, "numpy", "ndarray"):
        is_plain = tensor.flags.c_contiguous and tensor.dtype.isnative
        dtype, device, address = tensor.dtype.name, "cpu", tensor.ctypes.data
        shape, is_read_only = list(tensor.shape), not tensor.flags.writeable
    elif interface := getattr(tensor, "__cuda_array_interface__", None):
        order, kind, width = interface["typestr"][0], interface["typestr"][1], int(interface["typestr"][2:])
        if interface.get("strides") is not None or order == ">":
            raise _refuse(name, "a CUDA array that is not contiguous and little-endian")
        kinds = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
        dtype = "bool" if kind == "b" else f"{kinds.get(kind, kind)}{8 * width}"
        is_plain, device, shape = True, f"cuda:{tensor.__dlpack_device__()[1]}", list(interface["shape"])
        address, is_read_only = interface["data"]
    else:
        raise _refuse(name, f"of type `{type(tensor).__name__}`")
    if dtype not in SAFETENSORS_NAMES:
        raise _refuse(name, f"of dtype {dtype}, which safetensors lacks")
    if writing and is_read_only:
        raise _refuse(name, "read-only")
    if SAFETENSORS_NAMES[dtype] == "F4" and shape:
        shape[-1] *= 2
    return Memory(name, SAFETENSORS_NAMES[dtype], shape, device, address, tensor) if is_plain else None


def laid_out(name: str, tensor: Any) -> Memory:
    """Where a tensor's bytes are, or those of a copy that is laid out as in a file."""
    # The native module reads only the host's and CUDA's memory.
    if is_a(tensor, "torch", "Tensor") and tensor.device.type not in ("cpu", "cuda", "meta"):
        tensor = tensor.cpu()
    while (memory := locate(name, tensor, writing=False)) is None:
        if is_a(tensor, "torch", "Tensor"):
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        else:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="), order="C")
    return memory


def _refuse_buffer(what: str) -> InvalidArgumentError:
    hint = "give contiguous, writable memory: a bytearray, or an array of NumPy, PyTorch or CuPy"
    return InvalidArgumentError(f"the buffer is {what}", hint)


def locate_buffer(buffer: Any) -> Memory:
    """A writable buffer of any dtype and shape, as one row of bytes."""
    is_torch = is_a(buffer, "torch", "Tensor")
    if is_torch or hasattr(buffer, "__cuda_array_interface__"):
        if not hasattr(buffer, "__dlpack_device__"):
            raise _refuse_buffer("a CUDA array that has no `__dlpack_device__` to name its GPU")
        if (memory := locate("buffer", buffer, writing=True)) is None:
            raise _refuse_buffer("not contiguous")
        if is_torch:
            size = buffer.element_size() * math.prod(buffer.shape)
        else:
            size = int(buffer.__cuda_array_interface__["typestr"][2:]) * math.prod(memory.shape)
        return Memory("buffer", "U8", [size], memory.device, memory.address, buffer)
    if is_a(buffer, "numpy", "ndarray") and buffer.flags.c_contiguous and not buffer.dtype.hasobject:
        # The buffer protocol has no format for bfloat16 or dates.
        buffer = sys.modules["numpy"].asarray(buffer).reshape(-1).view("u1")
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise _refuse_buffer(f"of type `{type(buffer).__name__}`") from None
    if view.readonly or not view.c_contiguous:
        raise _refuse_buffer("read-only" if view.readonly else "not contiguous")
    if view.format.lstrip("<>@=") == "O" or (is_a(buffer, "numpy", "ndarray") and buffer.dtype.hasobject):
        raise _refuse_buffer("an array of Python objects")
    if not view.nbytes:
        return Memory("buffer", "U8", [0], "cpu", 0, view)
    # While this lives, a bytearray cannot be resized nor a mapping closed.
    first = ctypes.c_char.from_buffer(view)
    return Memory("buffer", "U8", [view.nbytes], "cpu", ctypes.addressof(first), first)
