"""A progress bar for long calls, on a terminal or in a notebook.

While a call waits, the native module calls `tick` on the caller's own thread, about every 50 ms. So no thread is
needed, and a short call costs next to nothing.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# A call that is shorter than this shows no bar.
_SHOW_AFTER = 0.5
_SWITCH = "HF_HUB_DISABLE_PROGRESS_BARS"


class _Shown(threading.local):
    """The bars of this thread's calls, innermost last."""

    def __init__(self) -> None:
        self.bars: list[Bar] = []


_shown = _Shown()


class Progress(NamedTuple):
    # The bytes that are done, and those that are known to be needed.
    done: int
    total: int
    # The kind of work, such as "reading".
    phase: str


class Bar:
    """Shows what `measure` returns, once the call has taken long enough."""

    def __init__(self, measure: Callable[[], Progress], is_wanted: bool) -> None:
        self._measure = measure
        self._is_wanted = is_wanted
        self._due = time.monotonic() + _SHOW_AFTER
        self._drawn: Any = None
        self._phase = ""

    def update(self) -> None:
        if not self._is_wanted or time.monotonic() < self._due:
            return
        done, total, phase = self._measure()
        if phase != self._phase:
            # Another kind of work has another pace, so its time is estimated afresh.
            self.close()
        if self._drawn is not None:
            self._drawn.total = total
            self._drawn.update(done - self._drawn.n)
        elif done < total:
            self._drawn, self._phase = _draw(done, total, phase), phase
            self._is_wanted = self._drawn is not None

    def close(self) -> None:
        if self._drawn is not None:
            # A notebook would keep a bar that is short of its total, in red.
            self._drawn.total = self._drawn.n
            self._drawn.close()
            self._drawn = None


def push(bar: Bar) -> None:
    """Has `tick` update `bar`, until `pop`."""
    _shown.bars.append(bar)


def pop() -> Bar:
    return _shown.bars.pop()


def tick() -> None:
    """Updates the bar of this thread's innermost call."""
    if _shown.bars:
        _shown.bars[-1].update()


def _draw(done: int, total: int, phase: str) -> Any:
    """A tqdm bar, or None if nobody would see it or it is switched off."""
    in_notebook = _is_in_notebook()
    if os.environ.get(_SWITCH, "").strip().lower() in ("1", "on", "yes", "true"):
        return None
    if not (in_notebook or _is_on_terminal()) or not importlib.util.find_spec("tqdm"):
        return None
    # In a notebook without widgets, `tqdm.auto` would warn, and then draw text as well.
    has_no_widgets = in_notebook and not importlib.util.find_spec("ipywidgets")
    tqdm = importlib.import_module("tqdm" if has_no_widgets else "tqdm.auto").tqdm
    return tqdm(desc=f"mega: {phase}", initial=done, total=total, unit="B", unit_scale=True, miniters=0, leave=False)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        # It has been closed, or replaced by something that is no stream.
        return False
