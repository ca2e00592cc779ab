#!/usr/bin/env python3
"""Runs benchmarks of loading, stores each run's figures in results.json, and prints their medians and the targets."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import loads
import race
from harness import HERE, Results, Trials, record, stored_results

# 100 Gbit/s.
FAST_LINK_GBPS = 12.5


def run_race(scenario: str, work: Path, runs: int) -> Trials:
    """Every contender runs once. Peers that then take half as long again as the best are left out of the rest."""

    def seconds(runs: int, only: list[str] | None) -> dict[str, list[float]]:
        times, errors, _ = race.race(scenario, runs, work, only)
        if errors:
            sys.exit(f"contenders failed: {errors}")
        return times

    first = seconds(1, None)
    if scenario in ("disk", "hot"):
        close = list(first)
    else:
        best = min(times[0] for name, times in first.items() if name != "mega")
        close = [name for name, times in first.items() if name == "mega" or times[0] < 1.5 * best]
    rest = seconds(runs - 1, close)
    return {name: {"seconds": times + rest.get(name, [])} for name, times in first.items()}


def run(name: str, work: Path, runs: int) -> Any:
    if name in race.SCENARIOS:
        return run_race(name, work, runs)
    if name == "prefetch":
        command = [sys.executable, HERE / "memory.py", "--work", work, "--runs", str(runs)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return getattr(loads, name)(work, runs)


def conclusions(results: Results, size: float) -> Iterator[tuple[str, Callable[[], float]]]:
    """`size` is the race's model in GB."""

    def median(name: str, contender: str, quantity: str = "seconds") -> float:
        return statistics.median(results[name][contender][quantity])

    def lead(name: str) -> Callable[[], float]:
        return lambda: min(median(name, other) for other in results[name] if other != "mega") / median(name, "mega")

    def ratio(name: str, upper: str, lower: str, quantity: str = "seconds") -> Callable[[], float]:
        return lambda: median(name, upper, quantity) / median(name, lower, quantity)

    def cpu(contender: str, name: str = "stages") -> float:
        return median(name, contender, "cpu") / size

    def allowance() -> float:
        return 2 * median("hot", "safetensors") + race.S3_LIKE["latency_ms"] / 1000

    yield "tls: fastest peer / mega, at least 1.25", lead("tls")
    yield "cold: fastest peer / mega, at least 1.6", lead("cold")
    yield (
        "cold with a manifest: fastest peer / mega, at least 1.4",
        lambda: min(ratio("stages", peer, "mega, manifest")() for peer in loads.COLD_PEERS),
    )
    yield "link: mega's share of it, at least 0.93", lambda: size / median("link", "mega") / 0.625
    yield "stragglers: fastest peer / mega, at least 2.5", lead("stragglers")
    yield "far: fastest peer / mega, at least 1.8", lead("far")
    yield "cold: mega / the bare program", ratio("stages", "mega", "bare")
    yield "cold with a manifest: mega / the bare program", ratio("stages", "mega, manifest", "bare, manifest")
    for scenario in ("tls", "hot"):
        yield f"{scenario}: mega / the bare program", ratio("bare", f"mega, {scenario}", f"bare, {scenario}")
    yield "disk: mega / runai-tuned, at most 1", ratio("disk", "mega", "runai-tuned")
    yield "hot: runai-tuned / mega, at least 2", ratio("hot", "runai-tuned", "mega")
    yield (
        "borrowed: / (twice safetensors + a round trip), at most 1",
        lambda: median("hot", "mega-borrow") / allowance(),
    )
    yield "1,000 shards / 4, cold, at most 2", ratio("shards", "1000", "4")
    yield "1,000 shards / 4, hot, at most 2", ratio("shards", "1000, hot", "4, hot")
    for series in ("mega", "mega, link", "mega, in a row", "dd"):
        target = "" if series == "dd" else ", 0.8 to 1.25"
        growth = ratio("prefetch", f"{series}, 20 GB", f"{series}, 4 GB", "seconds_per_gb")
        yield f"prefetch, {series}: a GB at 20 / at 4{target}", growth
    yield "prefetch: peak memory at 20 GB / at 4", ratio("prefetch", "mega, 20 GB", "mega, 4 GB", "peak_mib")
    costs = {
        "receiving, and filling tensors": lambda: cpu("mega, uncached"),
        "TLS": lambda: cpu("mega, tls", "bare") - cpu("mega"),
        "CRC and cache": lambda: cpu("mega") - cpu("mega, uncached"),
        "SHA-256": lambda: cpu("mega, manifest") - cpu("mega"),
        "a hot load": lambda: cpu("mega, hot", "bare"),
    }
    for stage, cost in costs.items():
        yield f"CPU-seconds a GB: {stage}", cost
        yield "    cores at 100 Gbit/s", lambda cost=cost: cost() * FAST_LINK_GBPS


def main() -> None:
    names = [*race.SCENARIOS, "stages", "bare", "shards", "prefetch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(names)}")
    parser.add_argument("--work", type=Path, required=True, help="where to put the models")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")
    work = arguments.work.absolute()
    size = sum(path.stat().st_size for path in loads.race_model(work).glob("*.safetensors")) / 1e9
    for name in arguments.names or names:
        record(name, run(name, work, arguments.runs))
    print("== from results.json")
    for words, figure in conclusions(stored_results(), size):
        try:
            print(f"{figure():6.2f}  {words}")
        except KeyError:
            print(f"     -  {words}")


if __name__ == "__main__":
    main()
