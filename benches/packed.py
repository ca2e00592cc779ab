"""Seconds to load a packed model with an empty cache, beside the same model without its pack.

It is the race of race.py, on weights that compress as trained ones do. The other loaders get the plain files.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import MEGA, Trials, record
from make_model import make_model
from race import race

MODEL = "store/models/llama"
# The fastest in the race's `link`.
PEERS = ["aws-crt", "runai-tuned", "s5cmd+safetensors"]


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
        entries = [("mega, packed", "packed", "mega"), ("mega, no pack", "manifest", "mega")]
        entries += [(peer, "plain", peer) for peer in PEERS if scenario == "link"]
        trials: Trials = {name: {"seconds": []} for name, _, _ in entries}
        for _ in range(args.runs):
            for name, folder, contender in entries:
                trials[name]["seconds"] += race(scenario, 1, work / folder, [contender])[0][contender]
        record(f"packed {scenario}", trials)


if __name__ == "__main__":
    main()
