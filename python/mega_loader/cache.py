"""Looking after the cache. Most functions return the JSON of their namesakes in `mega cache`.

A model is a source, which means all its cached versions, or a `version` from `ls`.
"""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._core.arguments import Settings, Sources, flatten
from ._core.session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["dir", "ls", "metrics", "pin", "prune", "rm", "unpin", "verify"]


def dir(**settings: Unpack[Settings]) -> Path:
    """The cache's folder, which may not exist yet."""
    with Session(settings) as loader:
        return loader.cache().dir()


def ls(**settings: Unpack[Settings]) -> dict[str, Any]:
    """The cache's size and limit, and its models, the most recently used first."""
    with Session(settings) as loader:
        return loader.cache().list()


def rm(*models: Sources, force: bool = False, **settings: Unpack[Settings]) -> dict[str, Any]:
    """Removes models. One that is pinned or open raises `ConflictError`, unless `force` is set."""
    with Session(settings) as loader:
        return loader.cache().remove(flatten(models), force=bool(force))


def prune(
    *,
    to: str | int | None = None,
    older_than: str | datetime.timedelta | None = None,
    dry_run: bool = False,
    **settings: Unpack[Settings],
) -> dict[str, Any]:
    """Removes old versions, partly cached models and those unused for `older_than`, and evicts down to `to` or else
    the limit. It spares what is pinned or in use."""
    if isinstance(older_than, datetime.timedelta):
        older_than = f"{older_than // datetime.timedelta(milliseconds=1)}ms"
    size = None if to is None else str(to)
    age = None if older_than is None else str(older_than)
    with Session(settings) as loader:
        return loader.cache().prune(to=size, older_than=age, dry_run=bool(dry_run))


def pin(*models: Sources, **settings: Unpack[Settings]) -> dict[str, Any]:
    """Keeps cached models from eviction."""
    with Session(settings) as loader:
        return loader.cache().pin(flatten(models))


def unpin(*models: Sources, **settings: Unpack[Settings]) -> dict[str, Any]:
    """Lets models be evicted again."""
    with Session(settings) as loader:
        return loader.cache().unpin(flatten(models))


def verify(*models: Sources, repair: bool = False, **settings: Unpack[Settings]) -> dict[str, Any]:
    """Reads the cached blocks of these models, or of all, and lists the damage. `repair` fetches bad blocks again."""
    with Session(settings) as loader:
        return loader.cache().verify(flatten(models), repair=bool(repair))


def metrics(**settings: Unpack[Settings]) -> str:
    """Hits, misses, bytes, evictions and repairs, in Prometheus's text format."""
    with Session(settings) as loader:
        return loader.cache().metrics()
