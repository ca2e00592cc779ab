"""An open model, read tensor by tensor."""

from __future__ import annotations

import dataclasses
import json
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._dtypes import DType
from ._errors import InvalidArgumentError, UnknownTensorError
from ._frameworks import Framework
from ._group import Group, size_of
from ._session import Session, Settings, Sources, flatten, spell_device
from ._slices import TensorSlice

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from . import _native


class _ReadAhead:
    """Gives a loop over `keys()` the speed of a stream.

    After a few tensors in order, it streams the ones that follow, up to a multiple of the bytes taken so far. So a
    caller who wants few tensors fetches little else.
    """

    AFTER = 4
    GROWTH = 4

    def __init__(self, model: _native.Model, tensors: list[_native._Description]) -> None:
        self._model, self._tensors = model, tensors
        self._stream: _native.Stream | None = None
        self._expected = self._streak = self._bytes = self._stream_end = 0

    def read(self, place: int) -> _native.Tensor:
        stream, self._stream = self._stream, None
        if place != self._expected:
            stream, self._streak, self._bytes = None, 0, 0
        if self._streak >= self.AFTER and (stream is None or place == self._stream_end):
            stream = self._open_stream(place)
        tensor = (stream.take() if stream else None) or self._model.read(self._tensors[place][0])
        self._stream, self._expected = stream, place + 1
        self._streak, self._bytes = self._streak + 1, self._bytes + self._tensors[place][3]
        return tensor

    def _open_stream(self, start: int) -> _native.Stream:
        end, room = start + 1, self._bytes * self.GROWTH
        while end < len(self._tensors) and (room := room - self._tensors[end][3]) >= 0:
            end += 1
        self._stream_end = end
        return self._model.stream([name for name, *_ in self._tensors[start:end]])


@dataclasses.dataclass
class Order:
    """What one call asks for."""

    # Each tensor with the dimension that ranks share it along, or -1.
    wanted: list[tuple[str, int]]
    # The dimension that the shares are joined along.
    joined: int | None = None
    # The only rank that gets it.
    rank: int | None = None
    device: object = None
    dtype: object = DType.AUTO

    def __str__(self) -> str:
        """The part that the ranks of a group must agree on."""
        names = ", ".join(f"{name}" if dim == -1 else f"{name} by dim {dim}" for name, dim in self.wanted)
        joined = "" if self.joined is None else f", joined by dim {self.joined}"
        return names + joined + ("" if self.rank is None else f", for rank {self.rank}")


class Model:
    """One version of a model, from `mega_open`. Every read gives bytes of this version, or raises."""

    _rank, _ranks = 0, 1

    def __init__(self, session: Session, framework: Framework, sources: list[str]) -> None:
        self._session, self._framework = session, framework
        with session as loader:
            model = loader.open(sources)
        self._tensors = model.tensors()
        self._places = {description[0]: place for place, description in enumerate(self._tensors)}
        self._open: tuple[_native.Model, _ReadAhead] | None = (model, _ReadAhead(model, self._tensors))
        self._reading = threading.Lock()

    def keys(self) -> list[str]:
        """The tensors' names, file by file. Reading them in this order is fastest."""
        return list(self._places)

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor. It is the caller's, and stays valid after `close`."""
        return self._take(Order([(name, -1)]))[0]

    def get_sharded(self, name: str, dim: int) -> Any:
        """This rank's share of a tensor along `dim`; with -1, or with no process group, all of it."""
        return self._take(Order([(name, dim)]))[0]

    def get_tensor_wrapped(self, name: str) -> WrappedTensor:
        """As `get_tensor`, in a wrapper whose `get_raw()` is the tensor."""
        return WrappedTensor(self.get_tensor(name))

    def get_slice(self, name: str) -> TensorSlice:
        """Reads nothing yet. Indexing the result reads what the index covers."""

        def read(cuts: list[tuple[int, int, int]]) -> _native.Tensor:
            with self._session:
                return self._parts()[0].read_slice(name, cuts)

        return TensorSlice(self._describe(name), self._framework, read)

    @property
    def fb(self) -> FileBuffer:
        """The calls of megatensors' file buffer."""
        return FileBuffer(self)

    def metadata(self) -> dict[str, dict[str, Any]]:
        """The metadata in each weight file's header, by the file's path or URL."""
        metadata: dict[str, dict[str, Any]] = json.loads(self._parts()[0].metadata_json())
        return metadata

    def index_metadata(self) -> dict[str, dict[str, Any]]:
        """The metadata in each index file, by the file's path or URL. Empty if the model has no index."""
        metadata: dict[str, dict[str, Any]] = json.loads(self._parts()[0].index_metadata_json())
        return metadata

    def stats(self) -> dict[str, Any]:
        """What has been done for this model so far, as the `stats` of `mega load --json`."""
        return self._session.stats()

    def close(self) -> None:
        """Lets go of the model's files. Tensors that were read stay valid."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        self._close(failure)

    def _close(self, failure: BaseException | None) -> None:
        self._open = None
        self._session.close()

    def _parts(self) -> tuple[_native.Model, _ReadAhead]:
        if (parts := self._open) is None:
            raise InvalidArgumentError("the model is closed", "read inside the `with` block")
        return parts

    def _describe(self, name: str) -> _native._Description:
        self._parts()
        if name not in self._places:
            raise unknown_tensor(name)
        return self._tensors[self._places[name]]

    def _take(self, order: Order) -> list[Any]:
        return self._deliver(order, self._check(order))

    def _check(self, order: Order) -> Framework:
        """Refuses what cannot be done, before anything is read. Returns the maker of its tensors."""
        framework = self._framework if order.dtype is DType.AUTO else self._framework.casting_to(order.dtype)
        shapes = [self._describe(name)[2] for name, _ in order.wanted]
        if order.rank is not None and order.rank not in range(self._ranks):
            hint = f"the ranks are 0 to {self._ranks - 1}" if self._ranks > 1 else "without a group the only rank is 0"
            raise InvalidArgumentError(f"there is no rank {order.rank}", hint)
        if (dim := order.joined) is not None:
            fits = all(-len(shape) <= dim < len(shape) for shape in shapes)
            if not fits or len({(*shape[:dim], -1, *shape[dim:][1:]) for shape in shapes}) != 1:
                message = f"tensors of the shapes {shapes} cannot be joined along dimension {dim}"
                raise InvalidArgumentError(message, "name tensors that differ in that dimension alone")
            order.wanted = [(name, dim % len(shapes[0])) for name, _ in order.wanted]
        for (name, dim), shape in zip(order.wanted, shapes, strict=True):
            if not -1 <= dim < len(shape):
                raise InvalidArgumentError(f"tensor {name!r} has no dimension {dim}", "-1 gives the whole tensor")
            framework.layout(self._describe(name))
        if order.device is not None and spell_device(order.device) != self._session.device:
            # A session of its own refuses a device that is misspelt or out of the framework's reach.
            Session({}, order.device).check_reach(framework)
        return framework

    def _deliver(self, order: Order, framework: Framework) -> list[Any]:
        if order.rank not in (None, self._rank):
            return [None]
        tensors = self._shares(order.wanted, framework)
        if order.device is not None and (device := spell_device(order.device)) != self._session.device:
            tensors = [framework.move(tensor, device) for tensor in tensors]
        return tensors if order.joined is None else [framework.concatenate(tensors, order.joined)]

    def _shares(self, wanted: list[tuple[str, int]], framework: Framework) -> list[Any]:
        return [self._read(name, framework) for name, _ in wanted]

    def _read(self, name: str, framework: Framework) -> Any:
        model, ahead = self._parts()
        with self._session:
            if not self._reading.acquire(blocking=False):
                return framework.tensor(model.read(name))
            try:
                return framework.tensor(ahead.read(self._places[name]))
            finally:
                self._reading.release()


class WrappedTensor:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def get_raw(self) -> Any:
        return self._tensor


class FileBuffer:
    """`Model.fb`. Without a process group, the calls that share a tensor among ranks give all of it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def get_shape(self, tensor_name: str) -> list[int]:
        """The shape in the file, which counts values even where they are packed."""
        return list(self._model._describe(tensor_name)[2])

    def get_filename(self, tensor_name: str) -> str:
        self._model._describe(tensor_name)
        return self._model._parts()[0].file_of(tensor_name)

    def get_tensor(self, tensor_name: str, device: object = None, dtype: object = DType.AUTO) -> Any:
        return self.get_sharded(tensor_name, -1, device, dtype)

    def get_tensor_wrapped(self, tensor_name: str, device: object = None, dtype: object = DType.AUTO) -> WrappedTensor:
        return WrappedTensor(self.get_tensor(tensor_name, device, dtype))

    def get_sharded(self, tensor_name: str, dim: int, device: object = None, dtype: object = DType.AUTO) -> Any:
        return self._model._take(Order([(tensor_name, dim)], device=device, dtype=dtype))[0]

    def get_sharded_wrapped(
        self, tensor_name: str, dim: int, device: object = None, dtype: object = DType.AUTO
    ) -> WrappedTensor:
        return WrappedTensor(self.get_sharded(tensor_name, dim, device, dtype))

    def push_tensor(self, tensor_name: str, dst_rank: int, device: object = None, dtype: object = DType.AUTO) -> Any:
        """The tensor on `dst_rank`, and `None` on the others."""
        return self._model._take(Order([(tensor_name, -1)], rank=dst_rank, device=device, dtype=dtype))[0]

    def get_multi_cols(
        self, tensor_names: Iterable[str], dim: int, device: object = None, dtype: object = DType.AUTO
    ) -> WrappedTensor:
        """This rank's shares of the tensors along `dim`, joined in the order given."""
        order = Order([(name, dim) for name in tensor_names], joined=dim, device=device, dtype=dtype)
        return WrappedTensor(self._model._take(order)[0])

    def as_dict(self, tensor_shard_dim: Mapping[str, int]) -> dict[str, WrappedTensor]:
        shares = self._model._take(Order(list(tensor_shard_dim.items())))
        return dict(zip(tensor_shard_dim, map(WrappedTensor, shares), strict=True))

    def close(self) -> None:
        """Closes the model."""
        self._model.close()


def unknown_tensor(name: str) -> UnknownTensorError:
    return UnknownTensorError(f"the model has no tensor {name!r}", "`mega inspect` lists the names")


def mega_open(
    filenames: Sources,
    framework: str | None = None,
    pg: object = None,
    device: object = "cpu",
    nogds: bool = False,
    debug_log: bool = False,
    max_copy_block_size: int = 256 << 20,
    *,
    verify: bool = False,
    **settings: Unpack[Settings],
) -> Model:
    """Pins the current version of a model and reads its headers, but no tensors.

    With `pg`, a group of torch.distributed, its ranks take one copy from the store between them. All must then make
    the same calls in the same order, and an error on one is raised on all.

    `debug_log` prints the statistics to stderr after each call. `max_copy_block_size` has no effect: the
    configuration file's `gds.max_request_size` takes its place.
    """

    def start() -> tuple[Session, Framework, list[str]]:
        session = Session(settings, device, nogds, debug_log=debug_log, verify=verify)
        return session, session.framework(framework), flatten(filenames)

    if pg is None or size_of(pg) == 1:
        return Model(*start())
    from ._ranks import GroupModel

    checks_files = bool(verify) or settings.get("trusted_roots") is not None
    return GroupModel(Group(pg, spell_device(device)), start, checks_files)
