"""Loading in one call."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ._dtypes import DType
from ._errors import InvalidArgumentError
from ._frameworks import Framework
from ._model import unknown_tensor
from ._session import Session, Settings, Source, Sources, file_choice, flatten, globs, one_source

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._native import _Description


class BorrowedStateDict(OrderedDict[str, Any]):
    """Copy-on-write views of a model's files. Each stays valid for as long as it is referred to."""

    def close(self) -> None:
        """Drops this dictionary's references."""
        self.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def select(
    offered: list[_Description],
    framework: Framework,
    tensor_filter: Callable[[str], bool] | None,
    key_mapping: Callable[[str], str] | None,
) -> dict[str, str]:
    """The key of each tensor that passes the filter. Raises, before any is read, if the framework lacks a dtype."""
    keys = {}
    for description in offered:
        name = description[0]
        if tensor_filter is None or tensor_filter(name):
            framework.layout(description)
            keys[name] = name if key_mapping is None else key_mapping(name)
    return keys


@overload
def load_state_dict(
    filenames: Sources,
    *,
    device: object = ...,
    dtype: object = ...,
    nogds: bool = ...,
    framework: str | None = ...,
    tensor_filter: Callable[[str], bool] | None = ...,
    key_mapping: Callable[[str], str] | None = ...,
    strict_unique: bool = ...,
    borrow: Literal[True],
    verify: bool = ...,
    **settings: Unpack[Settings],
) -> BorrowedStateDict: ...
@overload
def load_state_dict(
    filenames: Sources,
    *,
    device: object = ...,
    dtype: object = ...,
    nogds: bool = ...,
    framework: str | None = ...,
    tensor_filter: Callable[[str], bool] | None = ...,
    key_mapping: Callable[[str], str] | None = ...,
    strict_unique: bool = ...,
    borrow: bool = ...,
    verify: bool = ...,
    **settings: Unpack[Settings],
) -> OrderedDict[str, Any]: ...
def load_state_dict(
    filenames: Sources,
    *,
    device: object = "cpu",
    dtype: object = DType.AUTO,
    nogds: bool = False,
    framework: str | None = None,
    tensor_filter: Callable[[str], bool] | None = None,
    key_mapping: Callable[[str], str] | None = None,
    strict_unique: bool = True,
    borrow: bool = False,
    verify: bool = False,
    **settings: Unpack[Settings],
) -> OrderedDict[str, Any]:
    """Loads a model's tensors, all of one version.

    `tensor_filter` chooses by name, and what it leaves out is not fetched. `key_mapping` then renames; if two names
    collide, that is an error, or without `strict_unique` the later tensor wins. With `borrow`, tensors are
    copy-on-write views of the cache where they can be, and their bytes are not checked again unless `verify` is set.
    """
    session = Session(settings, device, nogds, borrow, verify=verify)
    maker = session.framework(framework, dtype)
    keys: dict[str, str] = {}

    def choose(offered: list[_Description]) -> list[str]:
        nonlocal keys
        keys = select(offered, maker, tensor_filter, key_mapping)
        names: dict[str, str] = {}
        for name, key in keys.items():
            if strict_unique and key in names:
                message = f"tensors {names[key]!r} and {name!r} are both mapped to {key!r}"
                raise InvalidArgumentError(message, "change `key_mapping`, or pass strict_unique=False")
            names[key] = name
        return list(names.values())

    with session as loader:
        loaded = loader.load(flatten(filenames), choose, tensor_filter is None and key_mapping is None)[::-1]
    state: OrderedDict[str, Any] = BorrowedStateDict() if borrow else OrderedDict()
    # One at a time, so that a cast frees each original as it goes.
    while loaded:
        tensor = loaded.pop()
        state[keys[tensor.describe()[0]]] = maker.tensor(tensor)
    return state


def load_tensor(
    filenames: Sources,
    name: str,
    *,
    device: object = "cpu",
    dtype: object = DType.AUTO,
    nogds: bool = False,
    framework: str | None = None,
    verify: bool = False,
    **settings: Unpack[Settings],
) -> Any:
    """Loads one tensor, fetching only the headers and the blocks that hold it."""
    state = load_state_dict(
        filenames,
        device=device,
        dtype=dtype,
        nogds=nogds,
        framework=framework,
        tensor_filter=lambda other: other == name,
        verify=verify,
        **settings,
    )
    if name not in state:
        raise unknown_tensor(name)
    return state[name]


def iter_tensors(
    filenames: Sources,
    *,
    device: object = "cpu",
    dtype: object = DType.AUTO,
    nogds: bool = False,
    framework: str | None = None,
    tensor_filter: Callable[[str], bool] | None = None,
    key_mapping: Callable[[str], str] | None = None,
    verify: bool = False,
    **settings: Unpack[Settings],
) -> Iterator[tuple[str, Any]]:
    """Yields names and tensors, reading ahead within the memory budget. The headers are read by the call itself."""
    session = Session(settings, device, nogds, verify=verify)
    maker = session.framework(framework, dtype)
    with session as loader:
        model = loader.open(flatten(filenames))
    keys = select(model.tensors(), maker, tensor_filter, key_mapping)
    stream = model.stream(list(keys))

    done, total = 0, sum(size for name, _, _, size in model.tensors() if name in keys)

    def generate() -> Iterator[tuple[str, Any]]:
        nonlocal done
        # One bar for all the tensors, rather than one for each that takes long.
        bar = session.bar(lambda: (done, total, "loading"))
        try:
            while True:
                with session.showing(bar):
                    tensor = stream.take()
                if tensor is None:
                    return
                name, _, _, size = tensor.describe()
                done += size
                bar.update()
                yield keys[name], maker.tensor(tensor)
        finally:
            bar.close()

    return generate()


def prefetch(
    source: Source,
    *,
    to: str | os.PathLike[str] | None = None,
    force: bool = False,
    all: bool = False,
    files: str | Iterable[str] = (),
    exclude_files: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    verify: bool = True,
    no_verify: bool = False,
    pin: bool = False,
    max_bandwidth: str | int | None = None,
    **settings: Unpack[Settings],
) -> Path:
    """Brings a model's folder onto local disk, and returns one that any tool can read.

    The folder is in the cache, with read-only files, unless `to` names one to copy into. There, files that mega did
    not write, or that have been edited, are replaced only with `force`. Other copies of the weights, training leftovers
    and hidden files are left out, unless `all` is set. `files` and `exclude_files` hold globs of the paths to take and
    to leave out, and `include` of the tensors to fetch. What is cached already is read, and fetched again if it is
    damaged, unless `no_verify` is set (or `verify` is false). `pin` keeps the model from eviction. `max_bandwidth` is
    bytes a second, or a rate such as `"200MB/s"`.
    """
    address = one_source(source)
    session = Session(settings, max_bandwidth=max_bandwidth)
    with session as loader:
        folder, left_out = loader.prefetch(
            address,
            to=to,
            force=bool(force),
            choice=file_choice(all, files, exclude_files),
            include=globs(include),
            verify=bool(verify and not no_verify),
            pin=bool(pin),
        )
    session.note_left_out(address, left_out)
    return folder
