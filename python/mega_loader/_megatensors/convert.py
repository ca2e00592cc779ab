"""Writing a model in another format."""

from __future__ import annotations

import dataclasses
import json
import numbers
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.arguments import Settings, Source, Sources, flatten, one_source
from .._core.errors import InvalidArgumentError
from .._core.local import local_path
from .._core.session import Session
from .signing import Signer, SigningConfig
from .values import whole_number

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclasses.dataclass(frozen=True)
class ConvertResult:
    """`index_path` opens the result: it is the index or, where there is not exactly one, the weight file or folder."""

    index_path: Path
    shard_paths: list[Path]
    tensor_count: int
    payload_nbytes: int
    elapsed_seconds: float


def convert_model(
    model_dir: Sources,
    output_dir: Source | None = None,
    *,
    basename: str | None = None,
    max_shard_size: int | str = "5GB",
    alignment: int = 4096,
    metadata: Mapping[str, Any] | None = None,
    shard_metadata: str = "first",
    compression: str = "none",
    compression_level: int = 3,
    compression_min_ratio: float = 0.98,
    signing: SigningConfig | None = None,
    format: str = "mega",
    force: bool = False,
    **settings: Unpack[Settings],
) -> ConvertResult:
    """Writes a model from any source as MEGA or safetensors, with its other files, into a local folder.

    `output_dir` defaults to the folder of a local model. Files there that no conversion wrote, or that have been
    edited, are replaced only with `force`.
    """
    began = time.perf_counter()
    sources = flatten(model_dir)
    if output_dir is None:
        source = local_path(one_source(sources), "pass `output_dir`")
        folder = source.parent if source.is_file() else source
    else:
        folder = local_path(output_dir, "convert into a local folder, then publish it with `push`")
    if signing is not None and format != "mega":
        raise InvalidArgumentError(f"a model in the format `{format}` cannot be signed", 'pass format="mega"')
    signer = None if signing is None else Signer(signing)
    session = Session(settings)
    with session as loader:
        written = loader.convert(
            sources,
            folder.absolute(),
            format=format,
            basename=basename,
            shard_size=str(max_shard_size),
            alignment=whole_number(alignment, "`alignment`", 32, least=1),
            metadata=_json_values(metadata or {}),
            shard_metadata=shard_metadata,
            zstd_level=_zstd_level(compression, compression_level),
            zstd_min_ratio=compression_min_ratio,
            force=bool(force),
        )
    session.note_left_out(sources[0], written["left_out"])
    shards = [Path(shard) for shard in written["shards"]]
    if signer:
        for shard in shards:
            signer.sign(shard)
    entries = written["indexes"] or written["shards"]
    entry = Path(entries[0]) if len(entries) == 1 else folder.absolute()
    return ConvertResult(entry, shards, written["tensors"], written["bytes"], time.perf_counter() - began)


def _json_values(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`metadata` as it will read back from the index, which is JSON: tuples are lists, and keys are text."""
    try:
        values: dict[str, Any] = json.loads(json.dumps(dict(metadata), allow_nan=False), parse_int=_json_integer)
    except (TypeError, ValueError) as error:
        message = f"`metadata` cannot be written as JSON: {error}"
        raise InvalidArgumentError(message, "use text, finite numbers, bools and lists") from None
    return values


def _json_integer(digits: str) -> int | float:
    """An integer as the native module reads it from JSON: as a float, if it does not fit in 64 bits."""
    integer = int(digits)
    return integer if -1 << 63 <= integer < 1 << 64 else float(digits)


def _zstd_level(name: str, level: int) -> int | None:
    """The level for the compression `name`, or `None` for no compression."""
    name = str(name).strip().lower()
    if name not in ("none", "zstd", "auto"):
        raise InvalidArgumentError(f"`compression` cannot be `{name}`", "use `none`, `zstd` or `auto`")
    if name == "none":
        return None
    if not isinstance(level, numbers.Integral) or not -(1 << 17) <= level <= 22:
        raise InvalidArgumentError(f"`compression_level` cannot be {level!r}", "give a zstd level, at most 22")
    return level
