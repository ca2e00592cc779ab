"""What the benchmarks share: the program to run, a clean environment, and a way to time a process."""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
# The benchmarks use the tests' servers, so each imports this module before `servers` or `support`.
sys.path.append(str(HERE.parent / "tests"))
MEGA = os.environ.get("TEST_PROGRAM", str(HERE.parent / "target/release/mega"))


def isolate(home: Path) -> None:
    """Keeps the user's keys, settings and proxy from this process and its children."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MEGA", "HF_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(home), NO_PROXY="127.0.0.1", AWS_EC2_METADATA_DISABLED="true")


def measure(command: list[str], env: dict[str, str]) -> tuple[float, float]:
    """Seconds and peak MiB. The kernel counts this process's own peak as the child's least, so it must stay small."""
    began = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024
