#!/usr/bin/env python3
"""Time loads from local disk onto a GPU, beside the peers and beside the two limits: the disk and a bare pinned copy.

Each run is a new process, whose CUDA context is made before the clock starts. Contenders take turns; figures are
medians. Every loader's tensors must add up to the same sum.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from make_model import make_model
from race import set_page_cache

FRAME = """
import glob, json, mmap, os, time, torch
from concurrent.futures import ThreadPoolExecutor
FOLDER, DEVICE = {folder!r}, {device!r}
FILES = sorted(glob.glob(FOLDER + "/*.safetensors"))
SIZE, STEP, tensors, gpu = sum(map(os.path.getsize, FILES)), 16 << 20, {{}}, DEVICE != "cpu"
torch.ones(1, device=DEVICE).sum().item()
{setup}
free = torch.cuda.mem_get_info(DEVICE)[0] if gpu else 0
began = time.perf_counter()
{load}
gpu and torch.cuda.synchronize(DEVICE)
seconds, held = time.perf_counter() - began, free - torch.cuda.mem_get_info(DEVICE)[0] if gpu else 0
total = sum(int(t.reshape(-1).view(torch.uint8)[::4096].sum()) for t in tensors.values())
print(json.dumps([seconds, held, total]))
"""
PINNED_COPY = (
    "source = torch.ones(STEP, dtype=torch.uint8, pin_memory=gpu); target = source.new_empty(SIZE, device=DEVICE)",
    "for part in target.split(STEP): part.copy_(source[: len(part)], non_blocking=True)",
)
DISK = (
    """
def read(lane):
    buffer = mmap.mmap(-1, STEP)
    for name in FILES:
        file = os.open(name, os.O_RDONLY | os.O_DIRECT)
        for at in range(lane * STEP, os.path.getsize(name), 16 * STEP):
            os.preadv(file, [buffer], at)
""",
    "list(ThreadPoolExecutor(16).map(read, range(16)))",
)
FASTSAFETENSORS = """
loader = SafeTensorsFileLoader(None, DEVICE, nogds={nogds})
loader.add_filenames({{0: FILES}})
buffers = loader.copy_files_to_device()
tensors = {{name: buffers.get_tensor(name) for name in loader.get_keys()}}
"""


def mega(backend: str) -> tuple[str, str]:
    return (
        "from mega_loader import load_state_dict",
        f"tensors = load_state_dict(FOLDER, device=DEVICE, backend={backend!r})",
    )


CONTENDERS = {
    "limit: pinned copy": PINNED_COPY,
    "limit: disk": DISK,
    **{f"mega {backend}": mega(backend) for backend in ("auto", "nogds", "gds", "mmap", "unified")},
    "safetensors": (
        "from safetensors.torch import load_file",
        "tensors = {k: v for f in FILES for k, v in load_file(f, device=DEVICE).items()}",
    ),
    **{
        f"fastsafetensors {name}": (
            "from fastsafetensors import SafeTensorsFileLoader",
            FASTSAFETENSORS.format(nogds=nogds),
        )
        for name, nogds in [("nogds", True), ("gds", False)]
    },
}


def run_once(name: str, folder: Path, device: str) -> tuple[float, int, int]:
    """Seconds, bytes of the GPU's memory held afterwards, and the sum."""
    setup, load = CONTENDERS[name]
    code = FRAME.format(folder=str(folder), device=device, setup=setup, load=load)
    env = os.environ | {"CUFILE_LOGFILE_PATH": os.devnull}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.strip().splitlines()[-2:])[-200:])
    return tuple(json.loads(done.stdout.splitlines()[-1]))


def compare(folder: Path, device: str, runs: int, resident: bool) -> None:
    results: dict[str, list[tuple[float, int, int]]] = {name: [] for name in CONTENDERS}
    if resident:
        del results["limit: disk"]
    for _ in range(runs):
        for name in list(results):
            set_page_cache([folder], resident)
            try:
                results[name].append(run_once(name, folder, device))
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{name:24} failed: {str(error)[-200:]}")
                del results[name]
    if len({total for name, runs in results.items() for *_, total in runs if not name.startswith("limit")}) > 1:
        sys.exit("contenders loaded different bytes")
    medians = {name: statistics.median(seconds for seconds, *_ in runs) for name, runs in results.items()}
    if "limit: pinned copy" not in medians:
        sys.exit(f"PyTorch cannot use {device}")
    if "mega auto" not in medians:
        sys.exit("mega failed with its default settings")
    limit = max(seconds for name, seconds in medians.items() if name.startswith("limit"))
    for name, seconds in medians.items():
        print(f"{name:24} {seconds:7.3f} s  {seconds / limit:5.2f} x limit  holds {results[name][-1][1] / 1e6:6.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder on the disk to be measured")
    parser.add_argument("--device", default="cuda:0", help="`cpu` only tries the script")
    parser.add_argument("--layers", type=int, default=88, help="88 make 8 GB")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    model = args.work.absolute() / f"model-{args.layers}"
    if not (model / "config.json").exists():
        make_model(model, layers=args.layers)
    for title, resident in [("in the page cache", True), ("on disk", False)]:
        print(f"== {title}", flush=True)
        compare(model, args.device, args.runs, resident)
