"""What the benchmarks share: the program to run, a clean environment, a way to time a process, and the results."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
# The benchmarks use the tests' servers, so each imports this module before `servers` or `support`.
sys.path.append(str(HERE.parent / "tests"))
MEGA = os.environ.get("TEST_PROGRAM", str(HERE.parent / "target/release/mega"))
RESULTS = HERE / "results.json"

# For each contender and each quantity, the figure of every run.
Trials = dict[str, dict[str, list[float]]]
Results = dict[str, Trials]


def stored_results() -> Results:
    return json.loads(RESULTS.read_text())


def record(benchmark: str, trials: Trials) -> None:
    """Prints the medians of `trials`, and stores their figures in results.json."""
    print(f"== {benchmark}")
    for contender, row in trials.items():
        row |= {quantity: [round(figure, 3) for figure in figures] for quantity, figures in row.items()}
        shown = (f"{statistics.median(row[what]):7.3f} {what} ({min(row[what])} to {max(row[what])})" for what in row)
        print(f"{contender:24}", *shown, flush=True)
    results = stored_results() | {benchmark: trials}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in results.items())
    RESULTS.write_text(f"{{\n{lines}\n}}\n")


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
