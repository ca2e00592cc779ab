"""A model that the ranks of a process group read together.

The group fills its caches with what a call needs, and each rank then reads from its own. Small tensors are read in
batches before they are asked for, so that most calls for them need no collective.

Whether a call has a collective must be the same on every rank. So all state that decides it is the same on every rank,
and changes only after all ranks have succeeded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import socket
import warnings
from collections.abc import Callable
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from .._core.dtypes import is_packed
from .._core.errors import ChangedError, MegaError, MegaWarning
from .._core.frameworks import Framework
from .._core.model import Model, TensorRequest
from .._core.session import Session
from .broadcast import Broadcaster, RankCache, cache_id, machine_id
from .peer import Peer, PeerCounters

if TYPE_CHECKING:
    from .. import _native
    from .group import Group

# Work ahead of the caller is at most this many times what it has asked for, so that one who wants little pays little.
_GROWTH = 4
# Tensors below this size are read in batches.
_SMALL_TENSOR = 8 << 20
# The bounds of a batch, in bytes.
_FIRST_BATCH = 1 << 20
_LARGEST_BATCH = 64 << 20
# A batch is chosen among this many tensors, from the one that was asked for.
_BATCH_CANDIDATES = 4096


@dataclasses.dataclass(frozen=True)
class _Opened:
    """What a rank tells the others once it has opened the model."""

    # A hash of the files' versions and of the tensors.
    version: str
    # Equal on ranks for which the same paths mean the same files.
    namespace: str
    # Changes when a local file does. It can be compared only within one namespace.
    local_stamp: str
    cache_id: str
    is_stale: bool
    checks_files: bool
    is_on_gpu: bool


class GroupModel(Model):
    """A `Model` whose reads are collective.

    `start` gives the arguments of `Model`. `checks_files` is whether this rank's reads check whole files.
    """

    def __init__(
        self, group: Group, start: Callable[[], tuple[Session, Framework, list[str]]], checks_files: bool
    ) -> None:
        self._group = group
        self._counters = PeerCounters()
        self._checks_files = checks_files
        # Tensors that a batch has read, and that the caller has yet to ask for.
        self._batched: dict[str, _native.Tensor] = {}
        self._delivered: set[str] = set()
        self._bytes_delivered = 0
        self._refusals_reported = 0

        group.note_call("mega_open")
        with group.sharing_failure():
            session, framework, sources = start()
        reports = self._open_one_version(session, framework, sources)
        self._rank = group.rank
        self._world_size = group.size

        # A model may have no pieces, and a collective cannot be empty.
        all_cached = [padded[:-1] for padded in group.gather(self._cached + b".")]
        ranks = [
            RankCache(report.cache_id, cached, is_online=not report.is_stale)
            for report, cached in zip(reports, all_cached, strict=True)
        ]
        self._broadcaster = Broadcaster(group, self._peer, ranks)
        whole_file = any(report.checks_files for report in reports)
        self._pieces_of = functools.cache(functools.partial(self._peer.model.pieces_of, whole_file=whole_file))
        if all(report.is_on_gpu for report in reports):
            group.prefer_nccl()

    def _open_one_version(self, session: Session, framework: Framework, sources: list[str]) -> list[_Opened]:
        """Opens the model on every rank, and once more if they have found different versions."""
        is_last_try = False
        while True:
            texts = self._group.run(lambda: self._open_on_this_rank(session, framework, sources))
            reports = [_Opened(**json.loads(text)) for text in texts]
            disagreeing = _find_disagreement(reports)
            if disagreeing is None:
                return reports
            if is_last_try:
                first, second = disagreeing
                hint = "give all ranks the same source; if it is being uploaded, run again when that has finished"
                raise ChangedError(f"ranks {first} and {second} have different versions of the model", hint)
            is_last_try = True

    def _open_on_this_rank(self, session: Session, framework: Framework, sources: list[str]) -> str:
        """Returns this rank's `_Opened`, as JSON."""
        session.count_too(self._counters.counts)
        super().__init__(session, framework, sources)
        model = self._open().model.for_peers()
        self._peer = Peer(model, self._counters)
        self._cached = model.cached_pieces()
        with session as loader:
            cache_dir = loader.cache().dir()
        tensors = [(info.name, info.dtype, info.shape, info.size) for info in self._tensors]
        report = _Opened(
            version=_digest(self._peer.version, self._peer.piece_sizes, tensors),
            namespace=_digest(machine_id(), socket.gethostname(), sources),
            local_stamp=model.local_stamp(),
            cache_id=cache_id(cache_dir),
            is_stale=model.is_stale(),
            checks_files=self._checks_files,
            is_on_gpu=session.device.startswith("cuda"),
        )
        return json.dumps(dataclasses.asdict(report))

    def _take(self, request: TensorRequest) -> list[Any]:
        self._open()
        names = [name for name, _ in request.wanted]
        self._group.note_call(f"get {request}")
        tensors = None
        with self._group.sharing_failure():
            framework = self._check(request)
            if self._is_batched(request):
                tensors = self._deliver(request, framework)
        if tensors is None:
            tensors = self._take_together(request, framework)
        for name in names:
            self._batched.pop(name, None)
            self._delivered.add(name)
            self._bytes_delivered += self._info(name).size
        return tensors

    def _is_batched(self, request: TensorRequest) -> bool:
        """Whether `request` can be served from memory, with no collective."""
        return all(name in self._batched and not self._cuts_blocks(name, dim) for name, dim in request.wanted)

    def _take_together(self, request: TensorRequest, framework: Framework) -> list[Any]:
        """Has the group cache what `request` needs, then reads that and the next batch."""
        needed = {piece for name, _ in request.wanted for piece in self._pieces_of(name)}
        self._broadcaster.fill(needed, bytes_ahead=_GROWTH * self._bytes_delivered)
        batch_names = self._choose_batch(request)
        tensors: list[Any] = []
        batch: list[_native.Tensor] = []

        def read() -> str:
            self._warn_of_refusals()
            tensors.extend(self._deliver(request, framework))
            # A tensor of the batch that cannot be read fails only the call that asks for it.
            with self._session, contextlib.suppress(MegaError):
                if batch_names:
                    batch.extend(self._open().model.read_all(batch_names))
            return "has batch" if batch else ""

        if all(self._group.run(read)):
            self._keep_batch(dict(zip(batch_names, batch, strict=True)))
        return tensors

    def _read_shares(self, wanted: list[tuple[str, int]], framework: Framework) -> list[Any]:
        model = self._open().model
        with self._session:
            whole = {name: self._batched[name] for name, _ in wanted if name in self._batched}
            # The others that are wanted whole are read in one go.
            unread = list(dict.fromkeys(name for name, dim in wanted if dim < 0 and name not in whole))
            if unread:
                whole.update(zip(unread, model.read_all(unread), strict=True))
            return [self._share(name, dim, whole.get(name), framework) for name, dim in wanted]

    def _share(self, name: str, dim: int, whole: _native.Tensor | None, framework: Framework) -> Any:
        """This rank's share of a tensor along `dim`. It is cut from `whole` if possible, and else read."""
        if dim < 0:
            assert whole
            return framework.tensor(whole)
        info = self._info(name)
        length = info.shape[dim]
        share_length = -(-length // self._world_size)
        start = min(length, share_length * self._rank)
        stop = min(length, start + share_length)
        # For a packed dtype, the framework's last dimension is shorter than the file's.
        shape = framework.shape(info)
        shape[dim] = shape[dim] * (stop - start) // (length or 1)
        if whole and 0 not in shape and not self._cuts_blocks(name, dim):
            pick = tuple(slice(start, stop) if axis == dim else slice(None) for axis in range(len(shape)))
            return framework.tensor(whole, pick, shape)
        cuts = [*map(range, info.shape[:dim]), range(start, stop)]
        return framework.tensor(self._open().model.read_slice(name, cuts), shape=shape)

    def _cuts_blocks(self, name: str, dim: int) -> bool:
        """Whether sharing along `dim` cuts rows of packed values, which only the native module can do."""
        info = self._info(name)
        return 0 <= dim == len(info.shape) - 1 and is_packed(info.dtype)

    def _choose_batch(self, request: TensorRequest) -> list[str]:
        """The small tensors to read with `request`: those that follow its own, and that every rank has cached."""
        names = {name for name, _ in request.wanted}
        small = [self._positions[name] for name in names if self._info(name).size < _SMALL_TENSOR]
        if not small:
            return []
        first = min(small)
        positions = chain(range(first, len(self._tensors)), range(first))
        room = min(max(_FIRST_BATCH, _GROWTH * self._bytes_delivered), _LARGEST_BATCH)
        chosen = []
        for position in islice(positions, _BATCH_CANDIDATES):
            name, size = self._tensors[position].name, self._tensors[position].size
            if name in names or name in self._delivered or name in self._batched:
                continue
            if size < min(_SMALL_TENSOR, room) and self._broadcaster.pending.isdisjoint(self._pieces_of(name)):
                chosen.append(name)
                room -= size
        return chosen

    def _keep_batch(self, batch: dict[str, _native.Tensor]) -> None:
        """Adds `batch`, and drops the oldest tensors beyond the size of two batches."""
        self._batched |= batch
        excess = sum(self._info(name).size for name in self._batched) - 2 * _LARGEST_BATCH
        while excess > 0:
            oldest = next(iter(self._batched))
            excess -= self._batched.pop(oldest).info.size

    def _warn_of_refusals(self) -> None:
        refusals = self._counters.counts()["refused"]
        if refusals > self._refusals_reported:
            self._refusals_reported = refusals
            message = "part of the model came damaged from another rank, and is taken from the store instead"
            warnings.warn(message, MegaWarning, stacklevel=2)

    def _close(self, failure: BaseException | None) -> None:
        if self._handles is None:
            return
        try:
            super()._close(failure)
        finally:
            # They keep the model from eviction.
            del self._peer, self._broadcaster, self._pieces_of
            self._batched.clear()
            self._group.close(failure)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def _find_disagreement(reports: list[_Opened]) -> tuple[int, int] | None:
    """Two ranks that have different versions, if there are any."""
    first_in_namespace: dict[str, int] = {}
    for rank, report in enumerate(reports):
        if report.version != reports[0].version:
            return 0, rank
        first = first_in_namespace.setdefault(report.namespace, rank)
        if report.local_stamp != reports[first].local_stamp:
            return first, rank
    return None
