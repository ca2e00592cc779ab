"""Loading a model's tensors in one call: all at once, one alone, or as a stream."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, overload

from .arguments import Settings, Sources, flatten
from .dtypes import DType
from .errors import InvalidArgumentError
from .frameworks import Framework
from .model import unknown_tensor
from .progress import Progress
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .._native import Model, TensorInfo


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
    offered: list[TensorInfo],
    framework: Framework,
    tensor_filter: Callable[[str], bool] | None,
    key_mapping: Callable[[str], str] | None,
) -> dict[str, str]:
    """The key of each tensor that passes the filter. Raises, before any is read, if the framework lacks a dtype."""
    keys = {}
    for info in offered:
        name = info.name
        if tensor_filter is None or tensor_filter(name):
            framework.layout(info)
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

    def choose(offered: list[TensorInfo]) -> list[str]:
        """The names to read. It is called again if the load starts over. With `chooses_all`, it only gets samples."""
        nonlocal keys
        keys = select(offered, maker, tensor_filter, key_mapping)
        names: dict[str, str] = {}
        for name, key in keys.items():
            if strict_unique and key in names:
                message = f"tensors {names[key]!r} and {name!r} are both mapped to {key!r}"
                raise InvalidArgumentError(message, "change `key_mapping`, or pass strict_unique=False")
            names[key] = name
        return list(names.values())

    chooses_all = tensor_filter is None and key_mapping is None
    with session as loader:
        loaded = loader.load(flatten(filenames), choose=choose, chooses_all=chooses_all)
    state: OrderedDict[str, Any] = BorrowedStateDict() if borrow else OrderedDict()
    # One at a time, so that a cast frees each original as it goes.
    loaded.reverse()
    while loaded:
        tensor = loaded.pop()
        name = tensor.info.name
        state[name if chooses_all else keys[name]] = maker.tensor(tensor)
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
    return stream_tensors(session, maker, model, select(model.tensors(), maker, tensor_filter, key_mapping))


def stream_tensors(session: Session, maker: Framework, model: Model, keys: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yields the tensors of an open model that `keys` names, each with its key."""
    stream = model.stream(list(keys))
    total = sum(info.size for info in model.tensors() if info.name in keys)

    def generate() -> Iterator[tuple[str, Any]]:
        done = 0
        # One bar for all the tensors, rather than one for each that takes long.
        bar = session.bar(lambda: Progress(done, total, "loading"))
        try:
            while True:
                with session.showing(bar):
                    tensor = stream.take()
                if tensor is None:
                    return
                info = tensor.info
                done += info.size
                bar.update()
                yield keys[info.name], maker.tensor(tensor)
        finally:
            bar.close()

    return generate()
