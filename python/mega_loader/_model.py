"""An open model, read tensor by tensor."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from ._errors import InvalidArgumentError, UnknownTensorError, UnsupportedError
from ._frameworks import Framework
from ._session import Session, Settings, Sources, flatten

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

    def _open_stream(self, start: int) -> _native.Stream | None:
        end, room = start + 1, self._bytes * self.GROWTH
        while end < len(self._tensors) and (room := room - self._tensors[end][3]) >= 0:
            end += 1
        self._stream_end = end
        try:
            return self._model.stream([name for name, *_ in self._tensors[start:end]])
        except UnsupportedError:
            # The tensor that cannot be read may never be asked for.
            return None


class Model:
    """One version of a model, from `mega_open`. Every read gives bytes of this version, or raises."""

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
        model, ahead = self._parts()
        if name not in self._places:
            raise unknown_tensor(name)
        self._framework.layout(self._tensors[self._places[name]])
        with self._session:
            if not self._reading.acquire(blocking=False):
                return self._framework.tensor(model.read(name))
            try:
                return self._framework.tensor(ahead.read(self._places[name]))
            finally:
                self._reading.release()

    def metadata(self) -> dict[str, dict[str, Any]]:
        """The metadata in each weight file's header, by the file's path or URL."""
        metadata: dict[str, dict[str, Any]] = json.loads(self._parts()[0].metadata_json())
        return metadata

    def close(self) -> None:
        """Lets go of the model's files. Tensors that were read stay valid."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parts(self) -> tuple[_native.Model, _ReadAhead]:
        if (parts := self._open) is None:
            raise InvalidArgumentError("the model is closed", "read inside the `with` block")
        return parts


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
    **settings: Unpack[Settings],
) -> Model:
    """Pins the current version of a model and reads its headers, but no tensors.

    `debug_log` prints the statistics to stderr after each call. `max_copy_block_size` has no effect: the
    configuration file's `gds.max_request_size` takes its place.
    """
    if pg is not None:
        raise UnsupportedError("this build has no process groups", "leave `pg` out; ranks on a node share its cache")
    session = Session(settings, device, nogds, debug_log=debug_log)
    return Model(session, session.framework(framework), flatten(filenames))
