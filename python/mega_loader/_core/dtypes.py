"""The dtypes' names, and the shapes of those whose values are packed."""

from __future__ import annotations

import enum
import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._native import TensorInfo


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


# From the names in safetensors to those that the frameworks and ml_dtypes agree on.
FRAMEWORK_NAMES = {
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
SAFETENSORS_NAMES = {framework_name: name for name, framework_name in FRAMEWORK_NAMES.items()}


def is_quantised(dtype: str) -> bool:
    """Whether it is one of ggml's block types."""
    return re.match(r"[IT]?Q\d|(MX|NV)FP", dtype) is not None


def is_packed(dtype: str) -> bool:
    """Whether a row can be cut only between groups of values."""
    return dtype == "F4" or is_quantised(dtype)


def block_shape(info: TensorInfo) -> list[int]:
    """The shape of a quantised tensor, with its last dimension counted in bytes."""
    rows = info.shape[:-1]
    return [*rows, info.size // (math.prod(rows) or 1)]
