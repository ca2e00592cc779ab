"""The Python package's progress bar."""

import contextlib
import fcntl
import io
import json
import os
import pty
import struct
import subprocess
import sys
import termios
import time
import types
from pathlib import Path

import mega_loader
import pytest
from mega_loader._core import progress

CALLS = {
    "prefetch": mega_loader.prefetch,
    "load": lambda url: mega_loader.load_state_dict(url, framework="numpy"),
    "iterate": lambda url: list(mega_loader.iter_tensors(url, framework="numpy")),
    "convert": lambda url: mega_loader.convert_model(url, "out"),
}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow(store, model, monkeypatch):
    """The URL of a model whose load takes long enough for a bar."""
    monkeypatch.setattr(progress, "_SHOW_AFTER", 0)
    store.set(latency_ms=120)
    return model.url


def shown(call, stream):
    with contextlib.redirect_stderr(stream):
        call()
    return stream.getvalue()


def test_a_real_terminal_gets_a_bar_that_is_cleared(store, model):
    store.set(latency_ms=700)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-c", f"import mega_loader; mega_loader.prefetch({model.url!r})"]
    screen = b""
    with subprocess.Popen(command, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # A terminal has no other way to end.
            while True:
                screen += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0 and b"mega: " in screen and b"/30.0M" in screen
    assert screen.endswith(b" \r")


@pytest.mark.parametrize("call", CALLS)
def test_each_long_call_shows_a_bar(slow, call):
    assert "/30.0M" in shown(lambda: CALLS[call](slow), Terminal())


def test_a_push_shows_a_bar(model, site, monkeypatch):
    monkeypatch.setattr(progress, "_SHOW_AFTER", 0)
    site.script = lambda exchange: time.sleep(0.1)
    assert "mega: sending" in shown(lambda: mega_loader.push(model.folder, site.source), Terminal())


def test_a_notebook_gets_a_bar_though_it_is_no_terminal(slow, monkeypatch):
    shell = types.SimpleNamespace(kernel=object(), config={"IPKernelApp": {}})
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    assert "/30.0M" in shown(lambda: mega_loader.prefetch(slow), io.StringIO())


@pytest.mark.parametrize("reason", ["no terminal", "short", "variable", "key"])
def test_no_bar_is_shown_where_it_is_unwanted(slow, monkeypatch, reason):
    if reason == "short":
        monkeypatch.setattr(progress, "_SHOW_AFTER", 600)
    elif reason == "variable":
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    elif reason == "key":
        Path("megatensors.json").write_text(json.dumps({"use_tqdm_on_load": False}))
    stream = io.StringIO() if reason == "no terminal" else Terminal()
    assert shown(lambda: mega_loader.prefetch(slow), stream) == ""
