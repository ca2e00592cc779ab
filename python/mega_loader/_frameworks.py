"""From loaded bytes to a framework's tensors. No framework is imported until it is asked for."""

from __future__ import annotations

import enum
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ._errors import DeviceError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from ._native import Tensor, _Description


class DType(enum.Enum):
    """A type to cast tensors to, spelled as in safetensors. `AUTO` leaves each as it is stored."""

    AUTO = "AUTO"
    BOOL = "BOOL"
    U8 = "U8"
    I8 = "I8"
    U16 = "U16"
    I16 = "I16"
    U32 = "U32"
    I32 = "I32"
    U64 = "U64"
    I64 = "I64"
    F4 = "F4"
    F8_E4M3 = "F8_E4M3"
    F8_E5M2 = "F8_E5M2"
    F8_E8M0 = "F8_E8M0"
    F16 = "F16"
    BF16 = "BF16"
    F32 = "F32"
    F64 = "F64"


# PyTorch, NumPy and ml_dtypes agree on these names.
NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_MODULES = {"pt": "torch", "pytorch": "torch", "torch": "torch", "np": "numpy", "numpy": "numpy"}


def _require(module: str, purpose: str, alternative: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        message = f"{purpose} needs `{module}`, which is not installed"
        raise UnsupportedError(message, f"run `pip install {module}`{alternative}") from None


class Framework:
    """Makes tensors of one framework, cast to `dtype`."""

    def __init__(self, name: str, dtype: object = DType.AUTO) -> None:
        module = _MODULES.get(str(name).strip().lower())
        if module is None:
            error = UnsupportedError if name in ("jax", "flax", "paddle", "tf") else InvalidArgumentError
            raise error(f"the framework cannot be `{name}`", "use `pt` or `numpy`")
        self._is_torch = module == "torch"
        self._module = _require(module, f"the framework `{name}`", ', or pass framework="numpy"' * self._is_torch)
        self._cast = self._cast_target(dtype)

    def check_gpu(self) -> None:
        if not self._is_torch:
            raise InvalidArgumentError("NumPy has no arrays on a GPU", "use the framework `pt`, or the device `cpu`")
        if not self._module.cuda.is_available():
            message = f"PyTorch {self._module.__version__} cannot use CUDA here"
            raise DeviceError(message, "install a build of it for this driver's CUDA version")

    def _cast_target(self, dtype: object) -> Any:
        if self._is_torch and isinstance(dtype, self._module.dtype):
            return dtype
        # By name, so that the enum of megatensors works too.
        name = "AUTO" if dtype is None else str(getattr(dtype, "name", getattr(dtype, "__name__", dtype))).upper()
        name = next((ours for ours, theirs in NAMES.items() if theirs.upper() == name), name)
        if name != "AUTO" and name not in NAMES:
            raise InvalidArgumentError(f"the dtype cannot be `{dtype}`", "use a member of mega_loader.DType")
        return None if name == "AUTO" else self._dtype(name, "the cast")

    def _dtype(self, dtype: str, user: str) -> Any:
        name, module = NAMES.get(dtype, ""), self._module
        if not self._is_torch and name.startswith(("bfloat", "float8")):
            module = _require("ml_dtypes", f"{user} is {dtype}, for which NumPy")
        found = getattr(module, "bool_" if name == "bool" and not self._is_torch else name, None)
        if found is None:
            message = f"{user} is {dtype}, which {module.__name__} {module.__version__} does not have"
            raise UnsupportedError(message, "leave the tensor out, or use a framework that has the dtype")
        return found

    def layout(self, description: _Description) -> tuple[Any, list[int]]:
        """The framework's dtype and shape for a tensor. Raises if it has none."""
        name, dtype, shape, _ = description
        found = self._dtype(dtype, f"tensor `{name}`")
        if dtype != "F4":
            return found, shape
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"tensor `{name}` is F4 with the shape {shape}", "its last dimension must be even")
        return found, [*shape[:-1], shape[-1] // 2]

    def tensor(self, loaded: Tensor) -> Any:
        description = loaded.describe()
        dtype, shape = self.layout(description)
        if not self._is_torch:
            array = self._module.asarray(loaded).view(dtype).reshape(shape)
            return array if self._cast is None else array.astype(self._cast, copy=False)
        tensor = self._module.from_dlpack(loaded)
        if 0 in shape:
            tensor = tensor.new_empty(shape, dtype=dtype)
        elif description[1] == "F4":
            tensor = tensor.view(shape)
        tensor = tensor.view(dtype)
        return tensor if self._cast is None else tensor.to(self._cast)
