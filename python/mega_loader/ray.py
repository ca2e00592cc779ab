"""Warming the caches of a Ray cluster with one copy from the store.

`labels` chooses the nodes that have all those labels, and `resources` those that have at least so much of each. Each
node goes by its own environment, with the keywords for settings ahead of it. A node that shows no progress for
`timeout` seconds is left out.
"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ._core.arguments import FileChoice, Settings, Source, check_keywords, file_choice, one_source, with_pem_read
from ._core.errors import InvalidArgumentError, MegaWarning
from ._core.frameworks import require
from ._core.session import Session, log_left_out
from ._distributed.peer import PeerCounters

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._distributed.ray_driver import Fleet, Member

__all__ = ["prefetch", "status"]

_PURPOSE = "`mega_loader.ray`"


def _check_filter(name: str, given: object, value_types: tuple[type, ...]) -> None:
    if given is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(value, value_types) for value in given.values()):
        hint = 'write them like labels={"pool": "serving"} and resources={"GPU": 1}'
        raise InvalidArgumentError(f"`{name}` cannot be {given!r}", hint)


def _choose_nodes(labels: Mapping[str, str] | None, resources: Mapping[str, float] | None) -> list[dict[str, Any]]:
    """The rows of `ray.nodes()` that are alive and match. There is at least one."""
    ray = require("ray", _PURPOSE)
    if not ray.is_initialized():
        raise InvalidArgumentError("Ray is not connected", 'call `ray.init(address="auto")` first')
    _check_filter("labels", labels, (str,))
    _check_filter("resources", resources, (int, float))
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"]
        and all(node["Labels"].get(name) == value for name, value in (labels or {}).items())
        and all(node["Resources"].get(name, 0) >= least for name, least in (resources or {}).items())
    ]
    if not nodes:
        message = f"no live node has the labels {dict(labels or {})} and the resources {dict(resources or {})}"
        raise InvalidArgumentError(message, "`ray.nodes()` lists those of each")
    return sorted(nodes, key=lambda node: node["NodeID"])


def _start(
    source: Source, choice: FileChoice, nodes: list[dict[str, Any]], timeout: float, settings: Settings
) -> AbstractContextManager[Fleet]:
    """Checks the arguments, and then starts an actor on each of `nodes`."""
    require("numpy", _PURPOSE)
    # Imported late, so that this module can be imported without Ray and NumPy.
    from ._distributed.ray_driver import start_fleet

    check_keywords(settings, but=("stats", "trace"))
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidArgumentError(f"the timeout cannot be {timeout!r}", "give a number of seconds")
    # The other nodes need not have these files.
    settings = with_pem_read(settings)
    # A setting that is wrong here is wrong on every node, so it fails now.
    keys = Session(settings).loader.signed_by
    if keys is not None:
        # A signature that this process's environment demands is demanded on every node.
        settings["signed_by"] = keys
    return start_fleet(one_source(source), choice, nodes, timeout, settings)


def prefetch(
    source: Source,
    *,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    all: bool = False,
    files: str | Iterable[str] = (),
    exclude_files: str | Iterable[str] = (),
    pin: bool = False,
    timeout: float = 90,
    **settings: Unpack[Settings],
) -> list[dict[str, Any]]:
    """Brings one version of a model into each node's cache, and returns a report for each.

    `all`, `files` and `exclude_files` are those of `mega_loader.prefetch`. A node that fails has its `error` in its
    report, and causes a warning. If every node fails, the error is raised.
    """
    began = time.monotonic()
    choice = file_choice(all, files, exclude_files)
    with _start(source, choice, _choose_nodes(labels, resources), timeout, settings) as fleet:
        members = fleet.members
        fleet.fill(bool(pin), began)
        failures = {member: member.error for member in members if member.error}
        if len(failures) == len(members):
            # A node that has answered knows more about the cause than one that is lost.
            raise failures[min(members, key=lambda member: member.is_lost)]
        totals = fleet.totals()

    reports = []
    # Each warning is given once, with the first node that had it.
    warned_by: dict[str, Member] = {}
    for member in members:
        counts = {"bytes_fetched": 0, **PeerCounters().counts()}
        if member in totals:
            counts |= totals[member].counts
            for message in totals[member].warnings:
                warned_by.setdefault(message, member)
        reports.append(member.report(path=None, left_out=None, version=None, **counts, seconds=None))
    log_left_out(one_source(source), next(report["left_out"] for report in reports if not report["error"]))
    for message, member in warned_by.items():
        warnings.warn(f"on {member}: {message}", MegaWarning, stacklevel=2)
    if failures:
        member, error = next(iter(failures.items()))
        message = f"{len(failures)} of {len(members)} nodes lack the model; on {member}: {error.message}"
        warnings.warn(message, MegaWarning, stacklevel=2)
    return reports


def status(
    source: Source,
    *,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    timeout: float = 90,
    **settings: Unpack[Settings],
) -> list[dict[str, Any]]:
    """The versions of a model that each node's cache has. It does not ask the store."""
    with _start(source, file_choice(False, (), ()), _choose_nodes(labels, resources), timeout, settings) as fleet:
        for member, versions in fleet.ask(lambda member: member.actor.versions.remote()).items():
            is_ready = bool(versions) and versions[0]["cached"] == versions[0]["size"]
            member.result = {"ready": is_ready, "versions": versions}
    return [member.report(ready=False, versions=[]) for member in fleet.members]
