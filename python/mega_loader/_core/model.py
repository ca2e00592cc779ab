"""An open model, read tensor by tensor.

The calls that return tensors each make a `TensorRequest`, which is checked in full before anything is read.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .arguments import spell_device
from .dtypes import DType
from .errors import InvalidArgumentError, UnknownTensorError
from .frameworks import Framework
from .session import Session
from .slices import TensorSlice

if TYPE_CHECKING:
    from typing_extensions import Self

    from .. import _native


class _InOrderReader:
    """Turns a loop of `get_tensor` over `keys()` into a native stream, which does the reading ahead.

    After a few tensors in order, it streams the ones that follow, up to a multiple of the bytes taken so far. So a
    caller who wants few tensors fetches little else.
    """

    # How many tensors in order start a stream.
    STREAM_AFTER = 4
    # A stream covers up to this many times the bytes that have been taken in order.
    GROWTH = 4

    def __init__(self, model: _native.Model, tensors: list[_native.TensorInfo]) -> None:
        self._model = model
        self._tensors = tensors
        self._stream: _native.Stream | None = None
        self._stream_end = 0
        self._next_position = 0
        self._tensors_in_order = 0
        self._bytes_in_order = 0

    def read(self, position: int) -> _native.Tensor:
        """Reads the tensor at `position` in the model's order."""
        # The stream is put back only after a success, so one that has failed is never used again.
        stream, self._stream = self._stream, None
        if position != self._next_position:
            stream = None
            self._tensors_in_order = 0
            self._bytes_in_order = 0
        if self._tensors_in_order >= self.STREAM_AFTER and (stream is None or position == self._stream_end):
            stream = self._open_stream(position)

        info = self._tensors[position]
        tensor = stream.take() if stream else None
        if tensor is None:
            tensor = self._model.read(info.name)
        self._stream = stream
        self._next_position = position + 1
        self._tensors_in_order += 1
        self._bytes_in_order += info.size
        return tensor

    def _open_stream(self, start: int) -> _native.Stream:
        room = self._bytes_in_order * self.GROWTH
        end = start + 1
        while end < len(self._tensors) and self._tensors[end].size <= room:
            room -= self._tensors[end].size
            end += 1
        self._stream_end = end
        return self._model.stream([info.name for info in self._tensors[start:end]])


@dataclasses.dataclass(frozen=True)
class _Handles:
    """What keeps an open model's files from eviction."""

    model: _native.Model
    reader: _InOrderReader


@dataclasses.dataclass
class TensorRequest:
    """What one call of `Model` or `FileBuffer` asks for."""

    # Each tensor's name, with the dimension along which the ranks share it, or -1 for all of it.
    wanted: list[tuple[str, int]]
    # The dimension along which the shares are joined into one tensor.
    joined: int | None = None
    # The only rank that gets the result.
    rank: int | None = None
    device: object = None
    dtype: object = DType.AUTO

    def __str__(self) -> str:
        """The part that the ranks of a group must agree on."""
        text = ", ".join(f"{name}" if dim == -1 else f"{name} by dim {dim}" for name, dim in self.wanted)
        if self.joined is not None:
            text += f", joined by dim {self.joined}"
        if self.rank is not None:
            text += f", for rank {self.rank}"
        return text


class Model:
    """One version of a model, from `mega_open`. Every read gives bytes of this version, or raises."""

    # A subclass for process groups sets these, and overrides `_take` and `_read_shares`.
    _rank = 0
    _world_size = 1

    def __init__(self, session: Session, framework: Framework, sources: list[str]) -> None:
        self._session = session
        self._framework = framework
        with session as loader:
            model = loader.open(sources)
        self._tensors = model.tensors()
        self._positions = {info.name: position for position, info in enumerate(self._tensors)}
        self._handles: _Handles | None = _Handles(model, _InOrderReader(model, self._tensors))
        self._reader_lock = threading.Lock()

    def keys(self) -> list[str]:
        """The tensors' names, file by file. Reading them in this order is fastest."""
        return list(self._positions)

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor. It is the caller's, and stays valid after `close`."""
        return self._take(TensorRequest([(name, -1)]))[0]

    def get_sharded(self, name: str, dim: int) -> Any:
        """This rank's share of a tensor along `dim`; with -1, or with no process group, all of it."""
        return self._take(TensorRequest([(name, dim)]))[0]

    def get_tensor_wrapped(self, name: str) -> WrappedTensor:
        """As `get_tensor`, in a wrapper whose `get_raw()` is the tensor."""
        return WrappedTensor(self.get_tensor(name))

    def get_slice(self, name: str) -> TensorSlice:
        """Reads nothing yet. Indexing the result reads what the index covers."""

        def read(cuts: list[range]) -> _native.Tensor:
            with self._session:
                return self._open().model.read_slice(name, cuts)

        return TensorSlice(self._info(name), self._framework, read)

    @property
    def fb(self) -> FileBuffer:
        """The calls of megatensors' file buffer."""
        return FileBuffer(self)

    def metadata(self) -> dict[str, dict[str, Any]]:
        """The metadata in each weight file's header, by the file's path or URL."""
        return self._open().model.metadata()

    def index_metadata(self) -> dict[str, dict[str, Any]]:
        """The metadata in each index file, by the file's path or URL. Empty if the model has no index."""
        return self._open().model.index_metadata()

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
        self._handles = None
        self._session.close()

    def _open(self) -> _Handles:
        if (handles := self._handles) is None:
            raise InvalidArgumentError("the model is closed", "read inside the `with` block")
        return handles

    def _info(self, name: str) -> _native.TensorInfo:
        self._open()
        if name not in self._positions:
            raise unknown_tensor(name)
        return self._tensors[self._positions[name]]

    def _take(self, request: TensorRequest) -> list[Any]:
        """One tensor for each that is wanted, or a single one if they are joined."""
        return self._deliver(request, self._check(request))

    def _check(self, request: TensorRequest) -> Framework:
        """Refuses what cannot be done, before anything is read. Returns the framework that makes its tensors."""
        framework = self._framework if request.dtype is DType.AUTO else self._framework.casting_to(request.dtype)
        shapes = [self._info(name).shape for name, _ in request.wanted]
        if request.rank is not None and request.rank not in range(self._world_size):
            last = self._world_size - 1
            hint = f"the ranks are 0 to {last}" if last else "without a group the only rank is 0"
            raise InvalidArgumentError(f"there is no rank {request.rank}", hint)
        if request.joined is not None:
            _check_join(shapes, request.joined)
            # The dimension may count from the end, while in `wanted` -1 means the whole tensor.
            request.wanted = [(name, request.joined % len(shapes[0])) for name, _ in request.wanted]
        for (name, dim), shape in zip(request.wanted, shapes, strict=True):
            if not -1 <= dim < len(shape):
                raise InvalidArgumentError(f"tensor {name!r} has no dimension {dim}", "-1 gives the whole tensor")
            framework.layout(self._info(name))
        if request.device is not None and spell_device(request.device) != self._session.device:
            # A session of its own refuses a device that is misspelt or out of the framework's reach.
            Session({}, request.device).check_reach(framework)
        return framework

    def _deliver(self, request: TensorRequest, framework: Framework) -> list[Any]:
        """Reads, moves and joins the tensors of a request that has been checked."""
        if request.rank not in (None, self._rank):
            return [None]
        tensors = self._read_shares(request.wanted, framework)
        if request.device is not None and (device := spell_device(request.device)) != self._session.device:
            tensors = [framework.move(tensor, device) for tensor in tensors]
        if request.joined is not None:
            return [framework.concatenate(tensors, request.joined)]
        return tensors

    def _read_shares(self, wanted: list[tuple[str, int]], framework: Framework) -> list[Any]:
        """This rank's share of each tensor. Without a group, that is all of it."""
        return [self._read(name, framework) for name, _ in wanted]

    def _read(self, name: str, framework: Framework) -> Any:
        handles = self._open()
        with self._session:
            # The reader follows one thread. Another that reads meanwhile goes round it, rather than wait.
            if not self._reader_lock.acquire(blocking=False):
                return framework.tensor(handles.model.read(name))
            try:
                return framework.tensor(handles.reader.read(self._positions[name]))
            finally:
                self._reader_lock.release()


def _check_join(shapes: list[list[int]], dim: int) -> None:
    """Raises unless there is a tensor, each has the dimension `dim`, and they agree in all others."""
    have_dim = all(-len(shape) <= dim < len(shape) for shape in shapes)
    if have_dim:
        others = {(*shape[: dim % len(shape)], *shape[dim % len(shape) + 1 :]) for shape in shapes}
        if len(others) == 1:
            return
    message = f"tensors of the shapes {shapes} cannot be joined along dimension {dim}"
    raise InvalidArgumentError(message, "name tensors that differ in that dimension alone")


class WrappedTensor:
    """The wrapper in which megatensors returns a tensor."""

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
        return self._model._info(tensor_name).shape

    def get_filename(self, tensor_name: str) -> str:
        self._model._info(tensor_name)
        return self._model._open().model.file_of(tensor_name)

    def get_tensor(self, tensor_name: str, device: object = None, dtype: object = DType.AUTO) -> Any:
        return self.get_sharded(tensor_name, -1, device, dtype)

    def get_tensor_wrapped(self, tensor_name: str, device: object = None, dtype: object = DType.AUTO) -> WrappedTensor:
        return WrappedTensor(self.get_tensor(tensor_name, device, dtype))

    def get_sharded(self, tensor_name: str, dim: int, device: object = None, dtype: object = DType.AUTO) -> Any:
        return self._model._take(TensorRequest([(tensor_name, dim)], device=device, dtype=dtype))[0]

    def get_sharded_wrapped(
        self, tensor_name: str, dim: int, device: object = None, dtype: object = DType.AUTO
    ) -> WrappedTensor:
        return WrappedTensor(self.get_sharded(tensor_name, dim, device, dtype))

    def push_tensor(self, tensor_name: str, dst_rank: int, device: object = None, dtype: object = DType.AUTO) -> Any:
        """The tensor on `dst_rank`, and `None` on the others."""
        return self._model._take(TensorRequest([(tensor_name, -1)], rank=dst_rank, device=device, dtype=dtype))[0]

    def get_multi_cols(
        self, tensor_names: Iterable[str], dim: int, device: object = None, dtype: object = DType.AUTO
    ) -> WrappedTensor:
        """This rank's shares of the tensors along `dim`, joined in the order given."""
        request = TensorRequest([(name, dim) for name in tensor_names], joined=dim, device=device, dtype=dtype)
        return WrappedTensor(self._model._take(request)[0])

    def as_dict(self, tensor_shard_dim: Mapping[str, int]) -> dict[str, WrappedTensor]:
        shares = self._model._take(TensorRequest(list(tensor_shard_dim.items())))
        return dict(zip(tensor_shard_dim, map(WrappedTensor, shares), strict=True))

    def close(self) -> None:
        """Closes the model."""
        self._model.close()


def unknown_tensor(name: str) -> UnknownTensorError:
    return UnknownTensorError(f"the model has no tensor {name!r}", "`mega inspect` lists the names")
