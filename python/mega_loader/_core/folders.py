"""Moving a model's whole folder: onto local disk with `prefetch`, and into a store with `push`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import FileChoice, Settings, Source, file_choice, globs, one_source
from .errors import InvalidArgumentError
from .memory import laid_out
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        folder = loader.prefetch(
            address,
            to=to,
            force=bool(force),
            choice=file_choice(all, files, exclude_files),
            include=globs(include),
            verify=bool(verify and not no_verify),
            pin=bool(pin),
        )
    session.note_left_out(address, folder.left_out)
    return folder.path


@dataclasses.dataclass(frozen=True)
class PushOptions:
    """The keywords of `push`, as the library takes them."""

    base: str | None
    choice: FileChoice
    dry_run: bool
    delete: bool
    force: bool
    follow_links: bool
    pack: bool
    patch_only: bool
    no_patch: bool


def push(
    folder: Source | Mapping[str, Any],
    dest: Source,
    *,
    base: Source | None = None,
    pack: bool = False,
    patch_only: bool = False,
    no_patch: bool = False,
    dry_run: bool = False,
    all: bool = False,
    files: str | Iterable[str] = (),
    exclude_files: str | Iterable[str] = (),
    delete: bool = False,
    force: bool = False,
    follow_links: bool = False,
    **settings: Unpack[Settings],
) -> dict[str, Any]:
    """Publishes a model to a bucket or to a local folder, with a manifest, moving only what has changed.

    `folder` is any source: a local folder, a repository on the hub, or a folder in a store. Of a local folder, hidden
    files and training leftovers are left out. A remote one with a manifest goes whole, and of any other source, what
    `prefetch` takes. `all` takes everything; `files` and `exclude_files` hold globs of the paths to take and to leave
    out. `folder` may also be a state dict on any device, which is pushed as safetensors files.

    `base` is an earlier version in the store, to copy unchanged data from and to make patches against. `pack` also
    writes the weights entropy-coded. `patch_only` writes them only as patches, and `no_patch` writes no patches.
    `delete` removes what an earlier push wrote and the source lacks. `force` replaces files that the manifest does not
    know as they are now. `follow_links` follows links that lead out of a local folder. Returns the JSON of `mega push`.
    """
    options = PushOptions(
        base=None if base is None else one_source(base),
        choice=file_choice(all, files, exclude_files),
        dry_run=bool(dry_run),
        delete=bool(delete),
        force=bool(force),
        follow_links=bool(follow_links),
        pack=bool(pack),
        patch_only=bool(patch_only),
        no_patch=bool(no_patch),
    )
    session = Session(settings)
    if isinstance(folder, Mapping):
        if any(not isinstance(name, str) for name in folder):
            raise InvalidArgumentError("the names of tensors must be strings", "convert them with str()")
        memories = [laid_out(name, tensor) for name, tensor in folder.items()]
        with session as loader:
            return loader.push_tensors(memories, one_source(dest), options)
    source = one_source(folder)
    with session as loader:
        report = loader.push(source, one_source(dest), options)
    session.note_left_out(source, report["left_out"])
    return report
