"""From loaded bytes to a framework's tensors. No framework is imported until it is asked for."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from .dtypes import FRAMEWORK_NAMES, SAFETENSORS_NAMES, DType, block_shape, is_quantised
from .errors import DeviceError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from .._native import Tensor, TensorInfo

# Takes the size and the element's width of each tensor, in bytes, and a device. Returns each tensor's address, with
# what keeps its memory alive.
Allocator = Callable[[list[tuple[int, int]], str], list[tuple[int, Any]]]


def require(module: str, purpose: str, alternative: str = "") -> ModuleType:
    """Imports an optional dependency, or says that `purpose` needs it. `alternative` ends the hint."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        message = f"{purpose} needs `{module}`, which is not installed"
        package = "paddlepaddle" if module == "paddle" else module
        raise UnsupportedError(message, f"run `pip install {package}`{alternative}") from None


def make_framework(name: str, dtype: object = DType.AUTO) -> Framework:
    kind = _KINDS.get(str(name).strip().lower())
    if kind is None:
        error = UnsupportedError if name in ("tf", "tensorflow", "mlx") else InvalidArgumentError
        raise error(f"the framework cannot be `{name}`", "use `pt`, `numpy`, `jax` or `paddle`")
    alternative = ', or pass framework="numpy"' if kind is _Torch else ""
    return kind(require(kind.MODULE, f"the framework `{name}`", alternative), dtype)


class Framework(abc.ABC):
    """Makes tensors of one framework, cast to `dtype`.

    Bytes arrive as integers of the element's width. They are shaped and cut as such, and only then viewed as their
    dtype, because frameworks have few kernels for the rarer dtypes.
    """

    MODULE: str

    def __init__(self, module: ModuleType, dtype: object) -> None:
        self._module = module
        self._cast = self._cast_target(dtype)

    def casting_to(self, dtype: object) -> Framework:
        return type(self)(self._module, dtype)

    def shape(self, info: TensorInfo) -> list[int]:
        """The shape that the framework gives a tensor: for a packed dtype, the last dimension counts bytes."""
        if is_quantised(info.dtype):
            return block_shape(info)
        shape = info.shape
        if info.dtype != "F4":
            return shape
        if not shape or shape[-1] % 2:
            message = f"tensor `{info.name}` is F4 with the shape {shape}"
            raise UnsupportedError(message, "its last dimension must be even")
        return [*shape[:-1], shape[-1] // 2]

    def layout(self, info: TensorInfo) -> tuple[Any, list[int]]:
        """The framework's dtype and shape for a tensor, before any cast. Raises if it cannot be handed over."""
        name, dtype = info.name, info.dtype
        if is_quantised(dtype) and self._cast is not None:
            message = f"tensor `{name}` is raw blocks of {dtype}, which cannot be cast"
            raise UnsupportedError(message, "leave `dtype` out, or leave the tensor out with `tensor_filter`")
        found = self._dtype("U8" if is_quantised(dtype) else dtype, f"tensor `{name}`")
        self._check(name, found)
        return found, self.shape(info)

    def tensor(self, loaded: Tensor, pick: tuple[slice, ...] = (), shape: list[int] | None = None) -> Any:
        """The framework's tensor for `loaded`, sharing its memory unless it is cast or `pick` is given.

        `pick` is an index to apply first. The result is given `shape`, by default the whole tensor's.
        """
        dtype, whole = self.layout(loaded.info)
        shape = whole if shape is None else shape
        integers = self._import(loaded)
        if 0 in shape:
            return self._finish(self._empty(integers, shape, dtype), dtype)
        if pick:
            integers = self._pick(integers.reshape(whole), pick)
        # In PyTorch a reshaped tensor keeps its original, which doubles the cost of a small one.
        return self._finish(integers if list(integers.shape) == shape else integers.reshape(shape), dtype)

    @abc.abstractmethod
    def check_gpu(self) -> None:
        """Raises unless this framework can take tensors on a GPU here."""

    def gpu_allocator(self) -> Allocator | None:
        """What allocates this framework's tensors on a GPU, or `None` if mega does."""
        return None

    @abc.abstractmethod
    def move(self, tensor: Any, device: str) -> Any:
        """`tensor` on another device."""

    def concatenate(self, tensors: list[Any], dim: int) -> Any:
        return self._module.concat(tensors, dim)

    def _cast_target(self, dtype: object) -> Any:
        """The framework's dtype that tensors are cast to, or `None` if they stay as they are stored."""
        if dtype is None:
            return None
        # By name, so that the enum of megatensors works too.
        name = str(getattr(dtype, "name", getattr(dtype, "__name__", dtype)))
        name = SAFETENSORS_NAMES.get(name.lower(), name.upper())
        if name != "AUTO" and name not in FRAMEWORK_NAMES:
            raise InvalidArgumentError(f"the dtype cannot be `{dtype}`", "use a member of mega_loader.DType")
        return None if name == "AUTO" else self._dtype(name, "the cast")

    def _dtype(self, dtype: str, user: str) -> Any:
        """The framework's dtype of that name. If it has none, the error names `user` as what needs it."""
        found = self._find(dtype, user) if dtype in FRAMEWORK_NAMES else None
        if found is None:
            message = f"{user} is {dtype}, which cannot be loaded into {self.MODULE} {self._module.__version__}"
            raise UnsupportedError(message, "leave the tensor out, or use a framework that has the dtype")
        return found

    def _find(self, dtype: str, user: str) -> Any:
        return getattr(self._module, FRAMEWORK_NAMES[dtype], None)

    def _check(self, name: str, dtype: Any) -> None:  # noqa: B027
        """Raises if the framework has the dtype, and yet could not give the tensor as asked."""

    def _import(self, loaded: Tensor) -> Any:
        return self._module.from_dlpack(loaded)

    @abc.abstractmethod
    def _empty(self, beside: Any, shape: list[int], dtype: Any) -> Any:
        """A tensor with no elements, on the device of `beside`."""

    def _pick(self, integers: Any, pick: tuple[slice, ...]) -> Any:
        return integers[pick].copy()

    def _finish(self, integers: Any, dtype: Any) -> Any:
        tensor = integers if integers.dtype == dtype else integers.view(dtype)
        return tensor if self._cast is None or self._cast == dtype else self._convert(tensor)

    def _convert(self, tensor: Any) -> Any:
        return tensor.astype(self._cast)


class _TorchAllocation(NamedTuple):
    integers: Any
    # The stream that was current when it was allocated.
    stream: Any


class _Torch(Framework):
    MODULE = "torch"

    def check_gpu(self) -> None:
        if not self._module.cuda.is_available():
            message = f"PyTorch {self._module.__version__} cannot use CUDA here"
            raise DeviceError(message, "install a build of it for this driver's CUDA version")

    def gpu_allocator(self) -> Allocator:
        return self._allocate

    def _allocate(self, layouts: list[tuple[int, int]], device: str) -> list[tuple[int, Any]]:
        torch = self._module
        dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        place = torch.device(device)
        try:
            tensors = [torch.empty(size // width, dtype=dtypes[width], device=place) for size, width in layouts]
        except torch.cuda.OutOfMemoryError as error:
            message = f"cannot allocate {sum(size for size, _ in layouts)} bytes on {device}: {error}"
        else:
            stream = torch.cuda.current_stream(place)
            return [(tensor.data_ptr(), _TorchAllocation(tensor, stream)) for tensor in tensors]
        # Raised outside the handler, so that no traceback keeps the tensors that did fit.
        raise DeviceError(message, "free some GPU memory, or take fewer tensors at once with `iter_tensors`")

    def _import(self, loaded: Tensor) -> Any:
        if loaded.allocation is None:
            return super()._import(loaded)
        integers, allocated_on = loaded.allocation
        # A tensor that was read ahead may be taken on another stream. Once freed, it must wait for that one too.
        if (stream := self._module.cuda.current_stream(integers.device)) != allocated_on:
            integers.record_stream(stream)
        return integers

    def move(self, tensor: Any, device: str) -> Any:
        return tensor.to(device)

    def _cast_target(self, dtype: object) -> Any:
        return dtype if isinstance(dtype, self._module.dtype) else super()._cast_target(dtype)

    def _check(self, name: str, dtype: Any) -> None:
        if self._cast not in (None, dtype) and self._find("F4", name) in (dtype, self._cast):
            message = f"tensor `{name}` cannot be cast from {dtype} to {self._cast}"
            raise UnsupportedError(message, "leave `dtype` out, or leave the tensor out with `tensor_filter`")

    def _empty(self, beside: Any, shape: list[int], dtype: Any) -> Any:
        return beside.new_empty(shape, dtype=dtype)

    def _pick(self, integers: Any, pick: tuple[slice, ...]) -> Any:
        spans = [range(length)[cut] for length, cut in zip(integers.shape, pick, strict=True)]
        forwards = tuple(slice(min(span[0], span[-1]), max(span[0], span[-1]) + 1, abs(span.step)) for span in spans)
        # PyTorch has no negative steps. `flip` copies even if it has nothing to flip.
        return integers[forwards].flip([dim for dim, span in enumerate(spans) if span.step < 0]).contiguous()

    def _convert(self, tensor: Any) -> Any:
        return tensor.to(self._cast)


class _NumPy(Framework):
    MODULE = "numpy"

    def check_gpu(self) -> None:
        raise InvalidArgumentError("NumPy has no arrays on a GPU", "use the framework `pt`, or the device `cpu`")

    def move(self, tensor: Any, device: str) -> Any:
        return tensor

    def concatenate(self, tensors: list[Any], dim: int) -> Any:
        return self._module.concatenate(tensors, dim)

    def _find(self, dtype: str, user: str) -> Any:
        if dtype.startswith(("BF", "F8")):
            return getattr(require("ml_dtypes", f"{user} is {dtype}, for which NumPy"), FRAMEWORK_NAMES[dtype], None)
        return self._module.bool_ if dtype == "BOOL" else super()._find(dtype, user)

    def _import(self, loaded: Tensor) -> Any:
        return self._module.asarray(loaded)

    def _empty(self, beside: Any, shape: list[int], dtype: Any) -> Any:
        return self._module.empty(shape, dtype)


class _Jax(Framework):
    """JAX cannot view an array as another dtype without a copy, so in host memory NumPy does that and JAX adopts it."""

    MODULE = "jax"

    def __init__(self, module: ModuleType, dtype: object) -> None:
        self._numpy = importlib.import_module("numpy")
        super().__init__(module, dtype)

    def shape(self, info: TensorInfo) -> list[int]:
        # JAX gives each F4 value an element of its own. The base class still refuses an odd row.
        packed = super().shape(info)
        return info.shape if info.dtype == "F4" else packed

    def tensor(self, loaded: Tensor, pick: tuple[slice, ...] = (), shape: list[int] | None = None) -> Any:
        self.layout(loaded.info)
        if _is_on_host(loaded):
            host = self._module.local_devices(backend="cpu")[0]
            return self._module.device_put(super().tensor(loaded, pick, shape), host, may_alias=True)
        # The integers may be 64 bits wide even where the result is not.
        with self._module.enable_x64(True):
            return super().tensor(loaded, pick, shape)

    def check_gpu(self) -> None:
        try:
            self._module.devices("cuda")
        except RuntimeError:
            message = f"JAX {self._module.__version__} cannot use CUDA here"
            raise DeviceError(message, "install its CUDA plugin, and check JAX_PLATFORMS") from None

    def move(self, tensor: Any, device: str) -> Any:
        backend, _, ordinal = device.partition(":")
        return self._module.device_put(tensor, self._module.local_devices(backend=backend)[int(ordinal or 0)])

    def concatenate(self, tensors: list[Any], dim: int) -> Any:
        return self._module.numpy.concatenate(tensors, dim)

    def _find(self, dtype: str, user: str) -> Any:
        found = getattr(self._module.numpy, FRAMEWORK_NAMES[dtype].removesuffix("_x2"), None)
        return None if found is None else self._numpy.dtype(found)

    def _check(self, name: str, dtype: Any) -> None:
        result = dtype if self._cast is None else self._cast
        if (narrowed := self._module.dtypes.canonicalize_dtype(result)) != result:
            message = f"tensor `{name}` would be {result}, which JAX narrows to {narrowed}"
            raise UnsupportedError(message, "set JAX_ENABLE_X64=1, cast it with `dtype`, or leave the tensor out")

    def _import(self, loaded: Tensor) -> Any:
        arrays = self._numpy if _is_on_host(loaded) else self._module.numpy
        integers = arrays.asarray(loaded) if _is_on_host(loaded) else arrays.from_dlpack(loaded)
        if loaded.info.dtype != "F4":
            return integers
        halves = arrays.stack([integers & 15, (integers >> 4) & 15], -1)
        return halves if _is_on_host(loaded) else halves.astype(arrays.uint4)

    def _empty(self, beside: Any, shape: list[int], dtype: Any) -> Any:
        return beside.astype(dtype).reshape(shape)


def _is_on_host(loaded: Tensor) -> bool:
    return loaded.__dlpack_device__()[0] == 1


class _Paddle(Framework):
    MODULE = "paddle"

    def check_gpu(self) -> None:
        if not self._module.is_compiled_with_cuda():
            message = f"Paddle {self._module.__version__} cannot use CUDA here"
            raise DeviceError(message, "install `paddlepaddle-gpu` for this driver's CUDA version")

    def move(self, tensor: Any, device: str) -> Any:
        return tensor.to(device.replace("cuda", "gpu"))

    def _empty(self, beside: Any, shape: list[int], dtype: Any) -> Any:
        # `reshape` reads a 0 as "keep this dimension", and `empty` lacks the unsigned types.
        width = self._module.base.core.size_of_dtype(dtype)
        return self._module.empty(shape, f"int{8 * width}").to(beside.place)

    def _pick(self, integers: Any, pick: tuple[slice, ...]) -> Any:
        return integers[pick].contiguous().clone()


_KINDS: dict[str, type[Framework]] = {
    **dict.fromkeys(["pt", "pytorch", "torch"], _Torch),
    **dict.fromkeys(["np", "numpy"], _NumPy),
    **dict.fromkeys(["jax", "flax"], _Jax),
    "paddle": _Paddle,
}
