"""Load model weights from object storage into memory, through a checked cache on local disk."""

from . import cache
from ._artifact import MegaTensorsMetadata, resolve_artifacts
from ._convert import ConvertResult, convert_model
from ._dtypes import DType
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
from ._file import File, open_file
from ._footer import append_footer_overlay
from ._functions import BorrowedStateDict, iter_tensors, load_state_dict, load_tensor, prefetch
from ._kv_cache import load_kv_tensor, open_kv_cache, write_kv_cache
from ._model import Model, mega_open
from ._modules import load_model
from ._native import VERSION as __version__
from ._placing import load_into, save_file
from ._pretrained import from_pretrained
from ._publishing import push
from ._signing import SigningConfig, sign_artifact
from ._tokenizer import load_tokenizer

__all__ = [
    "AccessDeniedError",
    "BorrowedStateDict",
    "ChangedError",
    "ConflictError",
    "ConvertResult",
    "CorruptError",
    "DType",
    "DeviceError",
    "File",
    "InvalidArgumentError",
    "InvalidFormatError",
    "IoError",
    "MegaError",
    "MegaTensorsMetadata",
    "MegaWarning",
    "Model",
    "NoSpaceError",
    "NotFoundError",
    "OfflineError",
    "SigningConfig",
    "ThrottledError",
    "UnreachableError",
    "UnsupportedError",
    "__version__",
    "append_footer_overlay",
    "cache",
    "convert_model",
    "from_pretrained",
    "iter_tensors",
    "load_into",
    "load_kv_tensor",
    "load_model",
    "load_state_dict",
    "load_tensor",
    "load_tokenizer",
    "mega_open",
    "open_file",
    "open_kv_cache",
    "prefetch",
    "push",
    "resolve_artifacts",
    "save_file",
    "sign_artifact",
    "write_kv_cache",
]
