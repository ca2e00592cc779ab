"""Seconds to load a signed model, as a ratio to the same load with only its manifest.

The store is S3-like: 30 ms to the first byte, and 90 MB/s a connection. `cold` starts with an empty cache, and `hot`
with the model in the cache and in the page cache. The contenders take turns, and the figures are medians.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness import MEGA, isolate, measure

# `harness` must come first, since it makes the tests' modules importable.
from checking.signers import PUBLISHER, sign_model  # isort: skip
from make_model import make_model
from race import set_page_cache, touch_memory
from servers.simstore import S3_LIKE, SimStore

# Each contender's folder, and whether it demands a signature. The first is the baseline.
CONTENDERS = {
    "manifest": ("covered", False),
    "signed": ("covered", True),
    "signed, manifest not covered": ("uncovered", True),
}


def prepare(bucket: Path, layers: int) -> int:
    """Writes one model twice: signed after its manifest, and before it. Returns its size."""
    shutil.rmtree(bucket, ignore_errors=True)
    make_model(bucket / "uncovered", layers=layers)
    sign_model(bucket / "uncovered")
    subprocess.run([MEGA, "manifest", bucket / "uncovered"], check=True, stdout=subprocess.DEVNULL)
    sign_model(shutil.copytree(bucket / "uncovered", bucket / "covered", copy_function=os.link))
    return sum(path.stat().st_size for path in (bucket / "covered").iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--layers", type=int, default=20, help="each adds about 100 MB")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "mega-bench")
    args = parser.parse_args()
    work = args.work.absolute() / "signed"
    isolate(work / "home")
    size = prepare(work / "store/models", args.layers)
    key, cache = work / "key.pub", work / "cache"
    key.write_text(PUBLISHER.public_pem)
    print(f"{size / 1e9:.2f} GB, {args.runs} runs")

    with SimStore(work / "store", **S3_LIKE) as store:

        def load(name: str) -> float:
            folder, is_signed = CONTENDERS[name]
            command = [MEGA, "load", "--quiet", f"s3://models/{folder}/", *["--signed-by", str(key)] * is_signed]
            touch_memory(2 * size)
            return measure(command, store.s3_env() | {"MEGA_CACHE_DIR": str(cache)})[0]

        for scenario in ("cold", "hot"):
            if scenario == "hot":
                for name in CONTENDERS:
                    load(name)
            times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
            for _ in range(args.runs):
                for name in CONTENDERS:
                    if scenario == "cold":
                        shutil.rmtree(cache, ignore_errors=True)
                    set_page_cache([work / "store/models/covered" if scenario == "cold" else cache], resident=True)
                    times[name].append(load(name))
            baseline = statistics.median(times["manifest"])
            for name, seconds in times.items():
                median = statistics.median(seconds)
                spread = f"({min(seconds):.3f} to {max(seconds):.3f})"
                print(f"{scenario:4} {name:28} {median:6.3f} s {spread}  {median / baseline:.3f} of the first")
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
