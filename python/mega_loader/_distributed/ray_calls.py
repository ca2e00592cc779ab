"""Calls to the Ray actors, which return their failures and are waited for as long as they show progress."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import ray

from .._core.errors import MegaError, UnreachableError


@dataclasses.dataclass
class Outcome:
    """What every method of an actor returns. If it raised instead, Ray would log the error and wrap it."""

    value: Any = None
    error: MegaError | None = None
    # Whether the error is that the node itself gave no answer.
    is_lost: bool = False


def attempt(work: Callable[[], Any]) -> Outcome:
    """The result of `work`, or its `MegaError`."""
    try:
        return Outcome(work())
    except MegaError as error:
        return Outcome(error=error)


def outcome_of(call: Any) -> Outcome:
    """The outcome of a call that has finished. If its actor has died, the node is lost."""
    try:
        outcome: Outcome = ray.get(call)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        hint = "check that it is up, and has this release of mega-loader[ray]"
        return _lost(f"the node's worker has failed: {type(error).__name__}: {cause}", hint)
    return outcome


def wait_for(calls: list[tuple[Any, Any]], timeout: float, on_wait: Callable[[], None] | None = None) -> list[Outcome]:
    """The outcome of each pair of an actor and a call to it. An actor that shows no progress for `timeout` is lost.

    A node passes `on_wait`, which is called as it waits. The driver passes none, and only it takes an actor's waiting
    for another node as progress, since that wait has a timeout of its own.
    """
    done: dict[Any, Outcome] = {}
    monitors = {call: _Monitor(actor, counts_waits=on_wait is None) for actor, call in calls}
    while waiting := [call for call in monitors if call not in done]:
        ready, late = ray.wait(waiting, num_returns=len(waiting), timeout=min(2.0, timeout / 4))
        for call in ready:
            done[call] = outcome_of(call)
        if on_wait:
            on_wait()
        for call in late:
            if monitors[call].seconds_without_progress() > timeout:
                message = f"the node has shown no progress for {timeout:g} s"
                done[call] = _lost(message, "check it and its disk, or raise `timeout`")
    return [done[call] for _, call in calls]


class _Monitor:
    """Follows one actor's heartbeat, a value that changes while the actor works."""

    def __init__(self, actor: Any, counts_waits: bool) -> None:
        self._actor = actor
        self._counts_waits = counts_waits
        self._pending: Any = None
        self._heartbeat: object = None
        self._changed_at = time.monotonic()

    def seconds_without_progress(self) -> float:
        """Takes the last heartbeat if it has come, and then asks for the next. It never blocks."""
        if self._pending is not None and ray.wait([self._pending], timeout=0)[0]:
            heartbeat = outcome_of(self._pending).value
            self._pending = None
            if heartbeat != self._heartbeat:
                self._heartbeat = heartbeat
                self._changed_at = time.monotonic()
        if self._pending is None:
            self._pending = self._actor.heartbeat.remote(self._counts_waits)
        return time.monotonic() - self._changed_at


def _lost(message: str, hint: str) -> Outcome:
    return Outcome(error=UnreachableError(message, hint), is_lost=True)
