"""Seconds to load a packed model with an empty cache, beside the same model without its pack.

It is the race of race.py, on weights that compress as trained ones do. The other loaders get the plain files.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness import MEGA
from make_model import make_model
from race import race

MODEL = "store/models/llama"


def prepare(work: Path) -> None:
    if (work / "packed" / MODEL).exists():
        return
    make_model(work / "plain" / MODEL, normal=1)
    for name, flags in ("manifest", []), ("packed", ["--pack"]):
        shutil.rmtree(work / name, ignore_errors=True)
        subprocess.run([MEGA, "push", work / "plain" / MODEL, work / name / MODEL, *flags], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "mega-bench")
    args = parser.parse_args()
    work = args.work.absolute() / "packs"
    prepare(work)
    for scenario in ("link", "cold"):
        times: dict[str, list[float]] = {}
        for _ in range(args.runs):
            for folder, only in ("packed", ["mega"]), ("manifest", ["mega"]), ("plain", None):
                if folder == "plain" and scenario == "cold":
                    continue
                for name, seconds in race(scenario, 1, work / folder, only)[0].items():
                    times.setdefault(f"{name}, {folder}", []).extend(seconds)
        for name, seconds in times.items():
            print(
                f"{scenario:5} {name:28} {statistics.median(seconds):6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
            )


if __name__ == "__main__":
    main()
