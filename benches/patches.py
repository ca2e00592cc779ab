"""What patches and packs move, counted on the wire to MinIO, and the CPU time to apply a patch.

The model is SmolLM2. Its steps are real ones: AdamW at 1e-6 on FP32 weights, saved as BF16.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
import zstandard
from harness import MEGA, isolate, record
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

# isort: split
from servers.stores import start_minio
from servers.wire import Site

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"


def save(weights: dict[str, torch.Tensor], source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(weights, folder / WEIGHTS, {"format": "pt"})


def make_steps(source: Path, out: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    tokenizer = AutoTokenizer.from_pretrained(source)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    for step in range(3):
        if step:
            text = " ".join(f"{n} times {step + 6} is {n * (step + 6)}." for n in range(40))
            batch = tokenizer(text, return_tensors="pt").input_ids[:, :256]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        save({name: value.detach().bfloat16() for name, value in model.named_parameters()}, source, out / f"step{step}")


def make_variants(out: Path) -> None:
    """A random 1% of the values moved by one unit, and a LoRA of rank 16 merged into every projection."""
    torch.manual_seed(0)
    first = load_file(out / "step0" / WEIGHTS)
    moved, merged = {}, {}
    for name, value in first.items():
        units = (torch.rand(value.shape) < 0.01) * (2 * torch.randint(0, 2, value.shape) - 1)
        moved[name] = (value.view(torch.int16) + units.short()).view(torch.bfloat16)
        if "_proj" in name:
            update = torch.randn(value.shape[0], 16) @ torch.randn(16, value.shape[1]) * 5e-4
            value = (value.float() + update).bfloat16()
        merged[name] = value
    save(moved, out / "step0", out / "random")
    save(merged, out / "step0", out / "lora")


def compressed_xor(old: Path, new: Path) -> int:
    a, b = (torch.frombuffer(bytearray((folder / WEIGHTS).read_bytes()), dtype=torch.uint8) for folder in (old, new))
    return len(zstandard.compress((a ^ b).numpy().tobytes(), 3))


def run(models: Path, work: Path, site: Site) -> None:
    size = (models / "step0" / WEIGHTS).stat().st_size

    def mega(node: str, *arguments: object, **settings: str) -> dict:
        site.reset()
        command = [MEGA, *map(str, arguments), "--json"]
        env = site.env | {"MEGA_CACHE_DIR": str(work / node)} | settings
        return json.loads(subprocess.run(command, env=env, check=True, capture_output=True).stdout)

    def show(what: str, count: int) -> None:
        print(f"| {what} | {count / 1e6:.2f} MB | {count / size:.2%} |", flush=True)

    def load(what: str, node: str, url: str, name: str) -> int:
        """Returns the bytes that came over the wire."""
        digests = mega(node, "load", url, "--digest")["tensors"]
        fetched = site.down
        if what:
            show(what, fetched)
        assert digests == mega(node, "load", models / name, "--digest")["tensors"]
        return fetched

    print("| | on the wire | of the model |\n|---|---|---|")
    urls = [f"{site.source}step{number}/" for number in range(3)]
    mega("pusher", "push", models / "step0", urls[0], "--pack")
    load("a cold node loads the pack", "follower", urls[0], "step0")
    load("", "skipper", urls[0], "step0")
    for number in (1, 2):
        mega("pusher", "push", models / f"step{number}", urls[number], "--base", urls[number - 1])
    step = load("a warm node takes a step", "follower", urls[1], "step1")
    load("a warm node takes two at once", "skipper", urls[2], "step2")

    for name, what in ("step1", "a step"), ("random", "1% of the values"), ("lora", "a merged LoRA"):
        url = f"{site.source}{name}-only/"
        mega("pusher", "push", models / name, url, "--base", urls[0], "--patch-only")
        show(f"{what}: `--patch-only` sends", site.up)
        load("", name, urls[0], "step0")
        load(f"{what}: a warm node fetches", name, url, name)
        show(f"{what}: the XOR, by zstd at level 3", compressed_xor(models / "step0", models / name))
        shutil.rmtree(work / name)

    rates = {"applying and checking": [], "all of `mega prefetch`, with the cache's writes": []}
    for _ in range(5):
        mega("timed", "load", urls[0])
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        # With so small a budget one thread does the work, so its seconds are those of one core.
        stats = mega("timed", "prefetch", urls[1], "--direct-io", "off", MEGA_MEMORY_BUDGET="48MiB")["stats"]
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        applying = sum(stats[stage]["work_seconds"] for stage in ("disk_reads", "decoding", "hashing"))
        for found, seconds in zip(rates.values(), (applying, sum(after[:2]) - sum(before[:2])), strict=True):
            found.append(size / seconds / 1e9)
        shutil.rmtree(work / "timed")
    record("step", {"mega": {"megabytes": [step / 1e6]}, "the changed file": {"megabytes": [size / 1e6]}})
    for what, found in rates.items():
        print(f"{what}: {statistics.median(found):.2f} GB/s a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "mega-bench")
    models = parser.parse_args().work.absolute() / "steps"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        isolate(work)
        if not (models / "step2").exists():
            fetched = subprocess.run([MEGA, "prefetch", MODEL], check=True, stdout=subprocess.PIPE, text=True)
            make_steps(Path(fetched.stdout.strip()), models)
        if not (models / "lora").exists():
            make_variants(models)
        (work / "minio").mkdir()
        with start_minio(work / "minio") as minio, Site(minio) as site:
            run(models, work, site)


if __name__ == "__main__":
    main()
