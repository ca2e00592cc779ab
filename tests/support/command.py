"""Runs the `mega` command."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()
PROGRAM = Path(os.environ.get("TEST_PROGRAM", TARGET / "quick/mega"))
# The flags for each way of reading into host memory.
ROUTES = [["--direct-io", "off"], ["--direct-io", "on"], ["--backend", "mmap"]]
# The warning of a load that has no room in its cache.
STREAMED = "going on without caching"


def start(*arguments, preexec_fn=None, launch=None, **env):
    """`launch` stands in for `Popen`, to run the command as another user or among other mounts."""
    return (launch or subprocess.Popen)(
        [PROGRAM, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=preexec_fn,
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*arguments, **env):
    return finish(start(*arguments, **env))


def result(process):
    done = finish(process)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def mega(*arguments, **env):
    """The JSON of a command that must succeed, with its `stderr`."""
    return result(start(*arguments, "--json", **env))


def start_load(source, *arguments, **env):
    return start("load", source, "--digest", "--json", *arguments, **env)


def load(source, *arguments, **env):
    return result(start_load(source, *arguments, **env))


def attempt(*arguments, **env):
    """The JSON of a command that may fail, with its `stderr`. A failure has `error`."""
    done = run(*arguments, "--json", **env)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def outcome(source, *arguments, **env):
    """The digests of a load, or else the kind of its error."""
    loaded = attempt("load", source, "--digest", *arguments, **env)
    return loaded["error"]["kind"] if "error" in loaded else loaded["tensors"]


def checked_by(loaded):
    return {route["checked_by"] for route in loaded["routes"]}


def prefetch(source, *arguments, **env):
    return Path(mega("prefetch", source, *arguments, **env)["models"][0]["path"])


def warnings(done):
    return [line for line in done["stderr"].splitlines() if line.startswith("warning:")]


def listed(**env):
    """The cached models, most recently used first."""
    return mega("cache", "ls", **env)["models"]


def names(models):
    """The last part of each model's source."""
    return [Path(model["source"]).name for model in models]


def fails(kind, *arguments, **env):
    """The message and hint of a command that must fail with `kind`."""
    done = run(*arguments, "--json", **env)
    error = json.loads(done.stdout).get("error")
    assert error and error["kind"] == kind, (error, done.stderr)
    assert done.returncode == (2 if kind == "invalid_argument" else 1)
    assert error["hint"] and f"error: {error['message']}\nhint: {error['hint']}\n" in done.stderr
    return f"{error['message']}\n{error['hint']}"


def on_terminal(*arguments, **env):
    """What a command that must succeed shows on a terminal that is its stderr."""
    ours, theirs = pty.openpty()
    env, screen = os.environ | {"TERM": "xterm"} | env, b""
    with subprocess.Popen([PROGRAM, *arguments], stdout=subprocess.DEVNULL, stderr=theirs, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # A terminal has no other way to end.
            while True:
                screen += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0, screen
    return screen


def on_gpu(*arguments, **env):
    """The result of a function of `on_gpu.py`."""
    command = [sys.executable, Path(__file__).with_name("on_gpu.py"), *arguments]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_seals(cache):
    """After a load in this process, whole files move to `sealed` in the background. Touch them only once they have."""
    wait_until(lambda: not any(cache.glob("v1/partial/*")))


class Mounts:
    """A mount namespace that lasts until `process`, a `cat` inside it, has its input closed."""

    def __init__(self, process):
        self.pid = process.pid

    def launch(self, command, **options):
        enter = ["nsenter", f"--target={self.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        return subprocess.Popen([*enter, *command], **options)

    def mount(self, kind, path, options="rw", source="none"):
        path.mkdir(exist_ok=True)
        assert self.launch(["mount", "-t", kind, "-o", options, source, path]).wait() == 0

    def make_read_only(self, path):
        """Binds root too, unlike a change of mode."""
        self.mount("none", path, "bind,ro", source=path)

    def inside(self, path):
        """How the test reaches what the namespace has at `path`."""
        return Path(f"/proc/{self.pid}/root{path}")
