"""The native module, whose source is in python/src. The Rust side documents the classes and methods."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypedDict, final

from ._core.folders import PushOptions

VERSION: str

# A dictionary with the fields of the command's JSON.
_Report: TypeAlias = dict[str, Any]

class _Memory(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def device(self) -> str: ...
    @property
    def address(self) -> int: ...
    @property
    def owner(self) -> object: ...

class _FileChoice(Protocol):
    @property
    def all(self) -> bool: ...
    @property
    def files(self) -> list[str]: ...
    @property
    def exclude_files(self) -> list[str]: ...

class _KvEntry(TypedDict):
    name: str
    data: bytes
    dtype: str
    shape: list[int]
    layer_id: int
    kv_role: int
    sequence_id: int
    token_start: int
    token_count: int
    flags: int
    codec: int
    shuffle_elem_size: int
    checksum_type: int
    checksum: bytes | None

@final
class TensorInfo:
    name: str
    dtype: str
    shape: list[int]
    size: int

@final
class Tensor:
    info: TensorInfo
    allocation: Any
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

@final
class Stream:
    def take(self) -> Tensor | None: ...

@final
class Model:
    def tensors(self) -> list[TensorInfo]: ...
    def metadata(self) -> dict[str, dict[str, Any]]: ...
    def index_metadata(self) -> dict[str, dict[str, Any]]: ...
    def file_of(self, name: str) -> str: ...
    def verify(self) -> None: ...
    def signatures(self, roots: bytes) -> list[_Report]: ...
    def read(self, name: str) -> Tensor: ...
    def read_all(self, names: list[str]) -> list[Tensor]: ...
    def read_slice(self, name: str, cuts: list[range]) -> Tensor: ...
    def read_into(self, tensors: Sequence[_Memory]) -> None: ...
    def stream(self, names: list[str]) -> Stream: ...
    def stream_slices(self, slices: Sequence[tuple[str, list[range]]]) -> Stream: ...
    def for_peers(self) -> PeerModel: ...

@final
class Piece:
    data: Tensor
    crc: int

@final
class PeerModel:
    def version(self) -> str: ...
    def local_stamp(self) -> str: ...
    def is_stale(self) -> bool: ...
    def piece_sizes(self) -> list[int]: ...
    def cached_pieces(self) -> bytes: ...
    def pieces_of(self, name: str, *, whole_file: bool) -> list[int]: ...
    def read(self, piece: int) -> Piece: ...
    def write(self, piece: int, data: _Memory, *, crc: int) -> None: ...
    def revalidate(self) -> None: ...
    def reserve(self) -> None: ...

@final
class File:
    size: int
    version: str
    def read_into(self, memory: _Memory, offset: int) -> None: ...

@final
class ListEntry:
    name: str
    size: int | None

@final
class Folder:
    path: Path
    version: str
    shards: list[str]
    indexes: list[str]
    left_out: list[str]
    def release(self) -> None: ...

@final
class Cache:
    def dir(self) -> Path: ...
    def list(self) -> _Report: ...
    def versions(self, source: str) -> Sequence[_Report]: ...
    def remove(self, models: Sequence[str], *, force: bool) -> _Report: ...
    def prune(self, *, to: str | None, older_than: str | None, dry_run: bool) -> _Report: ...
    def pin(self, models: Sequence[str]) -> _Report: ...
    def unpin(self, models: Sequence[str]) -> _Report: ...
    def verify(self, models: Sequence[str], *, repair: bool) -> _Report: ...
    def metrics(self) -> str: ...

@final
class Progress:
    done: int
    total: int
    phase: str

@final
class ReadSummary:
    revision: int
    fields: _Report

@final
class Loader:
    default_framework: str | None
    debug_log: bool
    shows_progress: bool
    checks_signatures: bool
    signed_by: bytes | None
    def __new__(
        cls,
        *,
        device: str,
        borrow: bool = False,
        cache_dir: str | PathLike[str] | None = None,
        offline: bool | None = None,
        backend: str | None = None,
        direct_io: str | None = None,
        endpoint_url: str | None = None,
        anonymous: bool = False,
        variant: str | None = None,
        trusted_roots: bytes | None = None,
        verify: bool = False,
        cache_limit: str | None = None,
        cache_local: bool | None = None,
        max_bandwidth: str | None = None,
        requester_pays: bool | None = None,
        trace: bool = False,
        no_stale: bool | None = None,
        revision: str | None = None,
        signed_by: bytes | None = None,
        ignores_signed_by: bool = False,
    ) -> Loader: ...
    def prepare(self) -> None: ...
    def allocate_with(self, allocate: Callable[[list[tuple[int, int]], str], list[tuple[int, Any]]]) -> None: ...
    def open(self, sources: list[str]) -> Model: ...
    def open_for_peers(self, source: str, *, choice: _FileChoice) -> PeerModel: ...
    def check_headers(self, model: PeerModel, source: str, *, choice: _FileChoice) -> None: ...
    def prefetch_rest(self, model: PeerModel, source: str, *, choice: _FileChoice, pin: bool) -> Folder: ...
    def open_file(self, source: str) -> File: ...
    def open_files(self, source: str, *, choice: _FileChoice) -> Model: ...
    def load(
        self, sources: list[str], *, choose: Callable[[list[TensorInfo]], list[str]], chooses_all: bool
    ) -> list[Tensor]: ...
    def prefetch(
        self,
        source: str,
        *,
        to: str | PathLike[str] | None,
        force: bool,
        choice: _FileChoice,
        include: list[str],
        verify: bool,
        pin: bool,
    ) -> Folder: ...
    def push(self, folder: str, to: str, options: PushOptions) -> _Report: ...
    def push_tensors(self, tensors: Sequence[_Memory], to: str, options: PushOptions) -> _Report: ...
    def companions(self, source: str) -> Path: ...
    def convert(
        self,
        sources: list[str],
        folder: str | PathLike[str],
        *,
        format: str,
        basename: str | None,
        shard_size: str,
        alignment: int,
        metadata: dict[str, Any],
        shard_metadata: str,
        zstd_level: int | None,
        zstd_min_ratio: float,
        force: bool,
    ) -> _Report: ...
    def hold(
        self, source: str, *, with_companions: bool, without_shards: bool = False, is_base: bool = False
    ) -> Folder: ...
    def save(self, tensors: Sequence[_Memory], path: str | PathLike[str], *, metadata: dict[str, str]) -> None: ...
    def cache(self) -> Cache: ...
    def progress(self) -> Progress: ...
    def take_warnings(self) -> list[str]: ...
    def stats(self) -> _Report: ...
    def version(self) -> str | None: ...
    def read_summary(self, *, known_revision: int | None) -> ReadSummary | None: ...
    def write_trace(self, path: str | PathLike[str]) -> None: ...
    def list(self, source: str) -> Sequence[ListEntry]: ...

@final
class FileWrite:
    offset: int
    data: bytes

@final
class MegaLayout:
    payload_start: int
    payload_end: int
    def __new__(cls, label: str, *, size: int, read: Callable[[int, int], bytes]) -> MegaLayout: ...
    def plan_append(self, metadata: dict[str, Any], *, generation: int) -> list[FileWrite]: ...

def encode_kv_cache(
    label: str, entries: list[_KvEntry], *, metadata: dict[str, Any], alignment: int
) -> list[bytes]: ...
def main(arguments: list[str]) -> int: ...
