"""Load model weights from object storage into memory, through a checked cache on local disk."""

from ._errors import (
    AccessDeniedError,
    ChangedError,
    ConflictError,
    CorruptError,
    DeviceError,
    InvalidArgumentError,
    InvalidFormatError,
    IoError,
    MegaError,
    MegaWarning,
    NoSpaceError,
    NotFoundError,
    OfflineError,
    ThrottledError,
    UnreachableError,
    UnsupportedError,
)
from ._frameworks import DType
from ._functions import BorrowedStateDict, iter_tensors, load_state_dict, load_tensor, prefetch
from ._model import Model, mega_open
from ._native import VERSION as __version__
from ._placing import load_into, save_file

__all__ = [
    "AccessDeniedError",
    "BorrowedStateDict",
    "ChangedError",
    "ConflictError",
    "CorruptError",
    "DType",
    "DeviceError",
    "InvalidArgumentError",
    "InvalidFormatError",
    "IoError",
    "MegaError",
    "MegaWarning",
    "Model",
    "NoSpaceError",
    "NotFoundError",
    "OfflineError",
    "ThrottledError",
    "UnreachableError",
    "UnsupportedError",
    "__version__",
    "iter_tensors",
    "load_into",
    "load_state_dict",
    "load_tensor",
    "mega_open",
    "prefetch",
    "save_file",
]
