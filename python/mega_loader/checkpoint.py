"""A storage reader for torch.distributed.checkpoint. PyTorch plans the resharding, and each rank reads its share."""

from __future__ import annotations

import dataclasses
import os
from io import BytesIO
from typing import TYPE_CHECKING, Any

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ._checkpoint.distcp import METADATA, Distcp
from ._checkpoint.reading import Checkpoint
from ._checkpoint.weights import Weights
from ._core.arguments import Settings, Sources, check_keywords, file_choice, flatten
from ._core.errors import ChangedError, InvalidArgumentError, MegaError, NotFoundError, OfflineError, UnreachableError
from ._core.session import Session
from ._core.urls import without_secrets

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Loader

__all__ = ["MegaStorageReader"]

_DATA_SUFFIX = ".distcp"
# What PyTorch's writers put in a folder, in their own format and as sharded safetensors.
_PYTORCH_FILES = file_choice(
    all=False, files=[METADATA, f"*{_DATA_SUFFIX}", "shard-[0-9]*-model-*-of-*.safetensors"], exclude_files="*/*"
)


class MegaStorageReader(StorageReader):
    """Reads a checkpoint or a model from any source, for `torch.distributed.checkpoint.load`.

    The source may be a folder that `torch.distributed.checkpoint.save` has written, in its own format or as sharded
    safetensors, or a model in any format that mega loads. All ranks get one version, or the load fails on all of them.
    No code in the checkpoint is run. The keywords are those of `load_state_dict`.
    """

    def __init__(self, source: Sources, *, verify: bool = False, **settings: Unpack[Settings]) -> None:
        check_keywords(settings)
        self._sources = flatten(source)
        self._verify = verify
        self._settings = settings
        # Set from `read_metadata` to the end of `read_data`, and keeps the checkpoint from eviction meanwhile.
        self._opened: tuple[Session, Checkpoint] | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Lets go of the checkpoint. A `checkpoint_id` takes the place of the source."""
        self._opened = None
        if checkpoint_id:
            self._sources = flatten(checkpoint_id)

    # With `**kwargs`, a rank that fails here would be asked for metadata of its own, and leave the others waiting.
    def read_metadata(self) -> Metadata:
        """Opens the source's current version, and lists what it holds."""
        self._opened = None
        session = Session(self._settings, verify=self._verify)
        with session as loader:
            checkpoint = _open(loader, self._sources)
        self._opened = session, checkpoint
        return checkpoint.metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Adds the version that this rank has opened."""
        session, _ = self._require_opened()
        return dataclasses.replace(plan, storage_data=session.stats()["version"])

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Raises unless all ranks have opened one version. No tensor has been written to yet."""
        first = plans[0].storage_data
        for rank, plan in enumerate(plans):
            if plan.storage_data != first:
                message = f"rank 0 has version {first} of the checkpoint, and rank {rank} has {plan.storage_data}"
                hint = (
                    "if it was being replaced, load again; "
                    "copies on local disks are one version only with equal modification times, or with a manifest"
                )
                raise ChangedError(message, hint)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Reads this rank's items, ahead of the planner within the memory budget. They are in place on return."""
        session, checkpoint = self._require_opened()
        self._opened = None
        items = [item for item in plan.items if item.type == LoadItemType.BYTE_IO or 0 not in item.lengths]
        try:
            with session:
                for item, value in checkpoint.read(items):
                    if isinstance(value, BytesIO):
                        planner.load_bytes(item, value)
                        continue
                    target = planner.resolve_tensor(item).detach()
                    if target.shape != value.shape:
                        name, given = item.storage_index.fqn, list(target.shape)
                        message = f"a part of {name!r} is {list(value.shape)}, and its destination is {given}"
                        raise InvalidArgumentError(message, "give a destination of the same shape")
                    target.copy_(value)
                    planner.commit_tensor(item, target)
        finally:
            session.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike))

    def _require_opened(self) -> tuple[Session, Checkpoint]:
        if self._opened is None:
            raise InvalidArgumentError("the checkpoint is not open", "call `read_metadata` first")
        return self._opened


def _open(loader: Loader, sources: list[str]) -> Checkpoint:
    """PyTorch's own files come first, since a `.pt` file beside them would be taken for a model."""
    if len(sources) != 1:
        return Weights(loader.open(sources), is_by_file=False)
    try:
        files = loader.open_files(sources[0], choice=_PYTORCH_FILES)
    except (NotFoundError, OfflineError, UnreachableError) as first_error:
        # Even without the store, the cache may have a model from this source.
        try:
            model = loader.open(sources)
        except MegaError as error:
            # If it is a checkpoint after all, the first error says what is wrong, such as the revision.
            raise (first_error if _DATA_SUFFIX in error.message else error) from None
        return Weights(model, is_by_file=False)

    label = without_secrets(sources[0])
    names = {info.name.partition("/")[0] for info in files.tensors()}
    if METADATA in names:
        return Distcp(files, label)
    if any(name.endswith(_DATA_SUFFIX) for name in names):
        raise NotFoundError(f"`{label}` has no `{METADATA}`", "that is written last, so the save has not finished")
    return Weights(files, is_by_file=True)
