"""Load model weights from object storage into memory, through a checked cache on local disk."""

# Each sub-package imports only those before it: `_core`, `_megatensors`, `_engines`, `_distributed`, `_checkpoint`. The
# public modules beside them import whichever they need.

from . import cache
from ._core.dtypes import DType
from ._core.errors import (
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
from ._core.file import File, open_file
from ._core.folders import prefetch, push
from ._core.in_place import load_into, save_file
from ._core.loading import BorrowedStateDict, iter_tensors, load_state_dict, load_tensor
from ._core.model import Model
from ._engines.pretrained import from_pretrained
from ._megatensors.convert import ConvertResult, convert_model
from ._megatensors.footer import append_footer_overlay
from ._megatensors.kv_cache import load_kv_tensor, open_kv_cache, write_kv_cache
from ._megatensors.metadata import MegaTensorsMetadata, resolve_artifacts
from ._megatensors.modules import load_model
from ._megatensors.signing import SigningConfig, sign_artifact
from ._megatensors.tokenizer import load_tokenizer
from ._native import VERSION as __version__
from ._open import mega_open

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
