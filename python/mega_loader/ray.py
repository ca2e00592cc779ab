"""Warming the caches of a Ray cluster with one copy from the store.

`labels` chooses the nodes that have all those labels, and `resources` those that have at least so much of each. Each
node goes by its own environment, with the keywords for settings ahead of it. A node that shows no progress for
`timeout` seconds is left out.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._errors import ChangedError, CorruptError, InvalidArgumentError, InvalidFormatError, MegaError, MegaWarning
from ._frameworks import require
from ._pieces import Tally
from ._session import (
    FileChoice,
    Session,
    Settings,
    Source,
    check_keywords,
    file_choice,
    log_left_out,
    one_source,
    read_roots,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["prefetch", "status"]

_PURPOSE = "`mega_loader.ray`"


class _Member:
    def __init__(self, node: dict[str, Any], actor: Any) -> None:
        self.actor = actor
        self.names = {
            "node": node["NodeID"],
            "address": node["NodeManagerAddress"],
            "hostname": node["NodeManagerHostname"],
        }
        self.error: MegaError | None = None
        self.is_lost = False
        self.result: dict[str, Any] = {}

    def row(self, **fields: Any) -> dict[str, Any]:
        error = self.error and {"kind": self.error.kind, "message": self.error.message, "hint": self.error.hint}
        return {**self.names, **fields, **self.result, "error": error}

    def __str__(self) -> str:
        return f"node {self.names['node'][:8]} at {self.names['address']}"


class _Fleet:
    def __init__(self, members: list[_Member], timeout: float) -> None:
        self.members, self.timeout = members, timeout

    def ask(self, call: Callable[[_Member], Any], members: list[_Member] | None = None) -> dict[_Member, Any]:
        """The answers of the members that work. One that fails keeps its error, and is not asked again."""
        from ._node import outcomes

        members = [member for member in (self.members if members is None else members) if not member.error]
        answers = outcomes([(member.actor, call(member)) for member in members], self.timeout)
        for member, answer in zip(members, answers, strict=True):
            member.error, member.is_lost = answer.error, answer.is_lost
        return {member: answer.value for member, answer in zip(members, answers, strict=True) if not answer.error}

    def agree(self) -> dict[_Member, bytes]:
        """The pieces that each member has, of the one version that the store gives them all."""
        found = self.ask(lambda member: member.actor.open.remote())
        versions = [version for version, is_recalled, _ in found.values() if not is_recalled]
        versions = versions or [version for version, _, _ in found.values()]
        for member, (version, _, _) in found.items():
            if len(set(versions)) > 1:
                hint = "if it is being uploaded, run again when that has finished; else compare the nodes' endpoints"
                member.error = ChangedError("the nodes have found different versions of the model", hint)
            elif version != versions[0]:
                hint = "check that it can reach the store, and that MEGA_OFFLINE is not set"
                member.error = ChangedError("the node has only another version of the model than the rest", hint)
        return {member: held for member, (_, _, held) in found.items() if not member.error}

    def accounts(self) -> dict[_Member, tuple[dict[str, int], list[str]]]:
        """The counts and warnings of each member that still answers, even if it has failed."""
        from ._node import outcomes

        members = [member for member in self.members if not member.is_lost]
        answers = outcomes([(member.actor, member.actor.account.remote()) for member in members], self.timeout)
        return {member: answer.value for member, answer in zip(members, answers, strict=True) if not answer.error}

    def fill(self, pin: bool, began: float) -> None:
        """Starts over once if a member has met another version, or damage."""
        self._fill_once(pin, began)
        if passing := [member for member in self.members if isinstance(member.error, ChangedError | CorruptError)]:
            for member in passing:
                member.error = None
            for member in self.members:
                member.result = {}
            self._fill_once(pin, began)

    def _fill_once(self, pin: bool, began: float) -> None:
        ray, held = require("ray", _PURPOSE), self.agree()
        # What is wrong with a header is found before weights move, by the node for which that costs least.
        warmest = sorted(held, key=lambda member: -sum(held[member]))[:1]
        self.ask(lambda member: member.actor.read_headers.remote(), warmest)
        for first in warmest:
            if isinstance(first.error, InvalidFormatError):
                raise first.error
        team = list(self.ask(lambda member: member.actor.reserve.remote()))
        plan = ray.put(([member.actor for member in team], [held[member] for member in team]))
        places = {member: place for place, member in enumerate(team)}
        self.ask(lambda member: member.actor.join.remote(places[member], plan, self.timeout))
        before = time.monotonic() - began
        filled = self.ask(lambda member: member.actor.fill.remote(pin))
        for member, (path, left_out, rows, seconds) in filled.items():
            version = next((row["version"] for row in json.loads(rows)), None)
            member.result = {"path": path, "left_out": left_out, "version": version, "seconds": before + seconds}


def _choose(labels: Mapping[str, str] | None, resources: Mapping[str, float] | None) -> list[dict[str, Any]]:
    ray = require("ray", _PURPOSE)
    if not ray.is_initialized():
        raise InvalidArgumentError("Ray is not connected", 'call `ray.init(address="auto")` first')
    for name, given in [("labels", labels), ("resources", resources)]:
        kind = (str,) if name == "labels" else (int, float)
        if not isinstance(given, Mapping | None) or not all(isinstance(v, kind) for v in (given or {}).values()):
            hint = 'write them like labels={"pool": "serving"} and resources={"GPU": 1}'
            raise InvalidArgumentError(f"`{name}` cannot be {given!r}", hint)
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


@contextlib.contextmanager
def _start(
    source: Source, choice: FileChoice, nodes: list[dict[str, Any]], timeout: float, settings: Settings
) -> Iterator[_Fleet]:
    ray, _ = require("ray", _PURPOSE), require("numpy", _PURPOSE)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from ._node import Node

    check_keywords(settings, but=("stats", "trace"))
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidArgumentError(f"the timeout cannot be {timeout!r}", "give a number of seconds")
    if settings.get("trusted_roots") is not None:
        settings = {**settings, "trusted_roots": read_roots(settings["trusted_roots"])}
    # A setting that is wrong is so on every node.
    Session(settings)
    members, actors = [], ray.remote(concurrency_groups=Node.THREADS)(Node)
    try:
        for node in nodes:
            place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            actor = actors.options(num_cpus=0, scheduling_strategy=place).remote(one_source(source), choice, settings)
            members.append(_Member(node, actor))
        yield _Fleet(members, timeout)
    finally:
        for member in members:
            ray.kill(member.actor)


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
    with _start(source, file_choice(all, files, exclude_files), _choose(labels, resources), timeout, settings) as fleet:
        members = fleet.members
        fleet.fill(bool(pin), began)
        failures = {member: member.error for member in members if member.error}
        if len(failures) == len(members):
            raise failures[min(members, key=lambda member: member.is_lost)]
        accounts = fleet.accounts()

    reports, zeros = [], {"bytes_fetched": 0, **Tally().counts()}
    said: dict[str, _Member] = {}
    for member in members:
        counts, messages = accounts.get(member, ({}, []))
        said |= {message: member for message in messages if message not in said}
        reports.append(member.row(path=None, left_out=None, version=None, **(zeros | counts), seconds=None))
    log_left_out(one_source(source), next(report["left_out"] for report in reports if not report["error"]))
    for message, member in said.items():
        warnings.warn(f"on {member}: {message}", MegaWarning, stacklevel=2)
    for member, error in list(failures.items())[:1]:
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
    with _start(source, file_choice(False, (), ()), _choose(labels, resources), timeout, settings) as fleet:
        for member, rows in fleet.ask(lambda member: member.actor.versions.remote()).items():
            versions = json.loads(rows)
            is_ready = any(row["cached"] == row["size"] for row in versions[:1])
            member.result = {"ready": is_ready, "versions": versions}
    return [member.row(ready=False, versions=[]) for member in fleet.members]
