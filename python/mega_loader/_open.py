"""`mega_open`, which chooses between a model that one process reads and one that a process group reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._core.arguments import Settings, Sources, flatten, spell_device
from ._core.frameworks import Framework
from ._core.model import Model
from ._core.session import Session
from ._distributed.group import Group, size_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        """Checks the arguments. A group calls this itself, so that it can tell the other ranks of a failure."""
        session = Session(settings, device, nogds, debug_log=debug_log, verify=verify)
        return session, session.framework(framework), flatten(filenames)

    if pg is None or size_of(pg) == 1:
        return Model(*start())
    # Imported late, since it brings in modules that would slow every `import mega_loader`.
    from ._distributed.group_model import GroupModel

    checks_files = bool(verify) or settings.get("trusted_roots") is not None
    return GroupModel(Group(pg, spell_device(device)), start, checks_files)
