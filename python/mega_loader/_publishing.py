"""Publishing a model with its checksums."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._session import Session, Settings, Source, file_choice, one_source

if TYPE_CHECKING:
    from typing_extensions import Unpack


def push(
    folder: Source,
    dest: Source,
    *,
    base: Source | None = None,
    dry_run: bool = False,
    all: bool = False,
    files: str | Iterable[str] = (),
    exclude_files: str | Iterable[str] = (),
    delete: bool = False,
    force: bool = False,
    follow_links: bool = False,
    **settings: Unpack[Settings],
) -> dict[str, Any]:
    """Publishes a local folder to a bucket or to another folder, with a manifest, moving only what has changed.

    `base` is an earlier version in the store to copy unchanged data from. Hidden files and training leftovers are left
    out, unless `all` is set; `files` and `exclude_files` hold globs of the paths to take and to leave out. `delete`
    removes what an earlier push wrote and the folder lacks. `force` replaces files that the manifest does not know as
    they are now. `follow_links` follows links that lead out of the folder. Returns the JSON of `mega push`.
    """
    source = one_source(folder)
    session = Session(settings)
    with session as loader:
        text = loader.push(
            source,
            one_source(dest),
            base=None if base is None else one_source(base),
            dry_run=bool(dry_run),
            choice=file_choice(all, files, exclude_files),
            delete=bool(delete),
            force=bool(force),
            follow_links=bool(follow_links),
        )
    report: dict[str, Any] = json.loads(text)
    session.note_left_out(source, report["left_out"])
    return report
