"""Publishing a model with its checksums."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ._session import Session, Settings, Source, one_source

if TYPE_CHECKING:
    from typing_extensions import Unpack


def push(
    folder: Source,
    dest: Source,
    *,
    base: Source | None = None,
    dry_run: bool = False,
    **settings: Unpack[Settings],
) -> dict[str, Any]:
    """Publishes a local folder to a bucket or to another folder, with a manifest, moving only what has changed.

    `base` is an earlier version in the store to copy unchanged data from. Returns the JSON of `mega push`.
    """
    with Session(settings) as loader:
        earlier = None if base is None else one_source(base)
        report: dict[str, Any] = json.loads(loader.push(one_source(folder), one_source(dest), earlier, bool(dry_run)))
    return report
