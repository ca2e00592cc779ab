"""Seconds from `vllm serve` to the first token, behind a link on which the download takes as long as a start.

    scripts/test-vllm --bench

The engine is vLLM's CPU build, and the store is the simulated S3. Each start has an empty cache for weights, while
vLLM's own cache is warm.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import MEGA, isolate, measure

# isort: split
from servers.stores import Store
from support.engines import PROMPT, running, vllm_serving
from support.llamas import write_llama
from support.models import size_of

URL = "s3://models/llama/"
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 16, "num_attention_heads": 9}


def first_token(work: Path, model: object, *flags: str, through: tuple[str, ...] = (), beside: tuple[str, ...] = ()):
    """`through` starts the server, and `beside` is started at the same moment."""
    shutil.rmtree(work / "cache", ignore_errors=True)
    began = time.perf_counter()
    with ExitStack() as processes:
        if beside:
            processes.enter_context(running(beside, work / "beside.log"))
        server = processes.enter_context(vllm_serving(model, *flags, log=work / "server.log", through=through))
        server.ask("/v1/completions", {"prompt": PROMPT[:8], "max_tokens": 1, "temperature": 0})
        return time.perf_counter() - began


def run(work: Path) -> None:
    isolate(work)
    os.environ["MEGA_CACHE_DIR"] = str(work / "cache")
    folder = work / "store/models/llama"
    write_llama(folder, shard_size="64MB", **SIZES)
    size = size_of(folder)
    first_token(work, folder)
    start = first_token(work, folder)

    # On so slow a link, large turns would leave each connection silent for seconds, unlike on a real one.
    with Store(work / "store", latency_ms=30, link_mbps=size / 1e6 / start, slice_bytes=8192) as store:
        os.environ.update(store.s3_env(), RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        download, _ = measure([MEGA, "prefetch", URL], {})
        longer = max(start, download)
        print(f"{size / 1e6:.0f} MB, at {store.config.link_mbps:.1f} MB/s\n")
        print("| | seconds | times the longer of the first two |\n|---|---|---|")
        print(f"| a start from a local folder | {start:.1f} | |\n| the download alone | {download:.1f} | |", flush=True)
        ways = {
            "`--load-format mega`": lambda: first_token(work, URL, "--load-format", "mega"),
            "the same, with `mega prefetch` started beside it": lambda: first_token(
                work, URL, "--load-format", "mega", beside=(MEGA, "prefetch", URL)
            ),
            "`mega run`": lambda: first_token(work, "{}", through=(MEGA, "run", URL, "--")),
            "`--load-format runai_streamer`": lambda: first_token(work, URL, "--load-format", "runai_streamer"),
        }
        for name, way in ways.items():
            seconds = way()
            print(f"| {name} | {seconds:.1f} | {seconds / longer:.2f} |", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as work:
        run(Path(work))
