"""The driver's side of a Ray prefetch: it starts an actor on each node, and takes them all through the same steps.

The driver moves no data. A node that fails keeps its error and is left out of the later steps.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._core.arguments import FileChoice, Settings
from .._core.errors import ChangedError, CorruptError, InvalidFormatError, MegaError
from .ray_calls import wait_for
from .ray_node import Filled, Node, Opened, Team, Totals


class Member:
    """One node, as the driver knows it."""

    def __init__(self, node: dict[str, Any], actor: Any) -> None:
        self.actor = actor
        self.names = {
            "node": node["NodeID"],
            "address": node["NodeManagerAddress"],
            "hostname": node["NodeManagerHostname"],
        }
        self.error: MegaError | None = None
        # Whether the error is that the node gave no answer.
        self.is_lost = False
        self.result: dict[str, Any] = {}

    def report(self, **defaults: Any) -> dict[str, Any]:
        """The node's names, result and error. `defaults` gives the fields that a node with no result has."""
        error = self.error and {"kind": self.error.kind, "message": self.error.message, "hint": self.error.hint}
        return {**self.names, **defaults, **self.result, "error": error}

    def __str__(self) -> str:
        return f"node {self.names['node'][:8]} at {self.names['address']}"


class Fleet:
    """The actors of one call, from `start_fleet`."""

    def __init__(self, members: list[Member], timeout: float) -> None:
        self.members = members
        self._timeout = timeout

    def ask(self, call: Callable[[Member], Any], members: list[Member] | None = None) -> dict[Member, Any]:
        """The answers to `call` of `members`, by default all. One that fails keeps its error and is not asked again."""
        asked = [member for member in (self.members if members is None else members) if not member.error]
        outcomes = wait_for([(member.actor, call(member)) for member in asked], self._timeout)
        answers = {}
        for member, outcome in zip(asked, outcomes, strict=True):
            member.error = outcome.error
            member.is_lost = outcome.is_lost
            if not outcome.error:
                answers[member] = outcome.value
        return answers

    def totals(self) -> dict[Member, Totals]:
        """The counts and warnings of each member that still answers, even if it has failed."""
        asked = [member for member in self.members if not member.is_lost]
        outcomes = wait_for([(member.actor, member.actor.totals.remote()) for member in asked], self._timeout)
        return {member: outcome.value for member, outcome in zip(asked, outcomes, strict=True) if not outcome.error}

    def fill(self, pin: bool, began: float) -> None:
        """Fills every member's cache, and sets its result. Starts over once if one has met another version, or damage.

        A result's `seconds` count from the monotonic time `began`.
        """
        self._fill_once(pin, began)
        to_retry = [member for member in self.members if isinstance(member.error, ChangedError | CorruptError)]
        if not to_retry:
            return
        for member in to_retry:
            member.error = None
        for member in self.members:
            member.result = {}
        self._fill_once(pin, began)

    def _fill_once(self, pin: bool, began: float) -> None:
        cached = self._open_one_version()
        if cached:
            # What is wrong with a header is found before weights move, by the node for which that costs least.
            warmest = max(cached, key=lambda member: sum(cached[member]))
            self.ask(lambda member: member.actor.read_headers.remote(), [warmest])
            if isinstance(warmest.error, InvalidFormatError):
                raise warmest.error

        with_room = list(self.ask(lambda member: member.actor.reserve.remote()))
        team = ray.put(Team([member.actor for member in with_room], [cached[member] for member in with_room]))
        numbers = {member: number for number, member in enumerate(with_room)}
        self.ask(lambda member: member.actor.join.remote(numbers[member], team, self._timeout))

        seconds_before = time.monotonic() - began
        results: dict[Member, Filled] = self.ask(lambda member: member.actor.fill.remote(pin))
        for member, filled in results.items():
            member.result = {
                "path": filled.path,
                "left_out": filled.left_out,
                "version": filled.version,
                "seconds": seconds_before + filled.seconds,
            }

    def _open_one_version(self) -> dict[Member, bytes]:
        """Has every member open the model, and fails those that disagree. Returns the pieces that the rest have."""
        found: dict[Member, Opened] = self.ask(lambda member: member.actor.open.remote())
        # A version from a cache counts only if no node has reached the store.
        confirmed = {opened.version for opened in found.values() if not opened.is_stale}
        versions = confirmed or {opened.version for opened in found.values()}
        for member, opened in found.items():
            if len(versions) > 1:
                hint = "if it is being uploaded, run again when that has finished; else compare the nodes' endpoints"
                member.error = ChangedError("the nodes have found different versions of the model", hint)
            elif opened.version not in versions:
                hint = "check that it can reach the store, and that MEGA_OFFLINE is not set"
                member.error = ChangedError("the node has only another version of the model than the rest", hint)
        return {member: opened.cached for member, opened in found.items() if not member.error}


@contextlib.contextmanager
def start_fleet(
    source: str, choice: FileChoice, nodes: list[dict[str, Any]], timeout: float, settings: Settings
) -> Iterator[Fleet]:
    """Starts an actor on each of `nodes`, which are rows of `ray.nodes()`, and kills them when the block ends."""
    # Ray documents this keyword, and its type annotations lack it.
    actor_class = ray.remote(concurrency_groups=Node.THREADS)(Node)  # type: ignore[call-overload]
    members = []
    try:
        for node in nodes:
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            actor = actor_class.options(num_cpus=0, scheduling_strategy=on_node).remote(source, choice, settings)
            members.append(Member(node, actor))
        yield Fleet(members, timeout)
    finally:
        for member in members:
            ray.kill(member.actor)
