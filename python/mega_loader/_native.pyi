from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, final

VERSION: str

_Description: TypeAlias = tuple[str, str, list[int], int]

@final
class Tensor:
    def describe(self) -> _Description: ...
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
    def tensors(self) -> list[_Description]: ...
    def metadata_json(self) -> str: ...
    def read(self, name: str) -> Tensor: ...
    def stream(self, names: list[str]) -> Stream: ...

@final
class Loader:
    def __new__(
        cls,
        device: str,
        borrow: bool,
        *,
        cache_dir: str | PathLike[str] | None = None,
        offline: bool | None = None,
        backend: str | None = None,
        direct_io: str | None = None,
        endpoint_url: str | None = None,
        anonymous: bool = False,
    ) -> Loader: ...
    def open(self, sources: list[str]) -> Model: ...
    def load(self, sources: list[str], keep: Callable[[list[_Description]], list[str]]) -> list[Tensor]: ...
    def prefetch(self, source: str, to: str | PathLike[str] | None, include: list[str], verify: bool) -> Path: ...
    def take_warnings(self) -> list[str]: ...
    def stats_json(self) -> str: ...

def main(arguments: list[str]) -> int: ...
