"""The race's model and contenders in other settings, with the CPU time of each load."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import race
from botocore.config import Config
from harness import MEGA, Trials
from make_model import make_model
from minio_tls import MinioOverTls
from safetensors import safe_open
from safetensors.torch import save_file
from servers.simstore import S3_LIKE, SimStore

Contender = tuple[str, str, dict[str, str]]

TIMED = """
cpu = sum(os.times()[:4])
{load}
with open({path!r}, "w") as file:
    file.write(str(sum(os.times()[:4]) - cpu))
"""
S5CMD = "s5cmd+safetensors"
# The fastest peers in the race's `cold`.
COLD_PEERS = ("runai-tuned", S5CMD, "s5cmd-wide")
# It has no room, so nothing is written to it.
UNCACHED = (*race.MEGA[:2], {"MEGA_CACHE_LIMIT": "1MB"})
NO_TENSORS = "tensors = {}"


def race_model(work: Path) -> Path:
    model = work / "store/models/llama"
    if not (model / "config.json").exists():
        make_model(model)
    return model


def trials(
    entries: dict[str, tuple[Contender, Any]], work: Path, runs: int, is_hot: bool = False, layouts: int = 1
) -> Trials:
    """Runs each contender on its store, in turns, as the race does. The stores hold the model in so many `layouts`."""
    model, cpu = race_model(work), work / "cpu"
    results: Trials = {name: {"seconds": [], "cpu": []} for name in entries}
    sums = set()
    with tempfile.TemporaryDirectory(dir=work) as folder:
        for _ in range(runs):
            for number, (name, ((imports, load, env), store)) in enumerate(entries.items()):
                contender, scratch = (imports, TIMED.format(load=load, path=str(cpu)), env), Path(folder, str(number))
                if is_hot and not scratch.exists():
                    race.run_once(contender, store, model, scratch)
                race.set_page_cache([scratch if is_hot else getattr(store, "root", model), model], resident=True)
                seconds, (count, total) = race.run_once(contender, store, model, scratch)
                sums |= set() if load.endswith(NO_TENSORS) else {(count, total)}
                results[name]["seconds"].append(seconds)
                results[name]["cpu"].append(float(cpu.read_text()))
                if not is_hot:
                    shutil.rmtree(scratch, ignore_errors=True)
    if len(sums) != layouts:
        raise SystemExit(f"contenders loaded different bytes: {sums}")
    return results


@contextlib.contextmanager
def store_with_manifest(work: Path) -> Iterator[SimStore]:
    with tempfile.TemporaryDirectory(dir=work) as listed:
        copy = shutil.copytree(race_model(work), Path(listed, "models/llama"), copy_function=os.link)
        subprocess.run([MEGA, "manifest", "--quiet", copy], check=True, stdout=subprocess.DEVNULL)
        with SimStore(listed, **S3_LIKE) as store:
            yield store


def stages(work: Path, runs: int) -> Trials:
    """Cold loads that each leave a stage out or add one, beside the peers and the bare program."""
    model = race_model(work)
    with store_with_manifest(work) as verified, SimStore(work / "store", **S3_LIKE) as plain:
        entries = {name: (race.REMOTE[name], plain) for name in ("mega", *COLD_PEERS)}
        entries["mega, manifest"] = race.MEGA, verified
        entries["mega, uncached"] = UNCACHED, plain
        entries["bare"] = bare_program(signed_urls(plain, model), threads=48), plain
        entries["bare, manifest"] = bare_program(signed_urls(plain, model), threads=48, check="sha256"), plain
        return trials(entries, work, runs)


def signed_urls(store: Any, model: Path) -> dict[Path, str]:
    """Where `store` has each shard of `model`."""
    env = store.s3_env()
    keys = {name.lower(): env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    s3 = boto3.client("s3", "us-east-1", endpoint_url=store.url, config=Config(signature_version="s3v4"), **keys)
    return {
        path: s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": f"llama/{path.name}"})
        for path in sorted(model.glob("*.safetensors"))
    }


def bare_program(urls: dict[Path, str], threads: int, check: str = "crc") -> Contender:
    """remote/examples/bare.rs on some shards."""
    objects = [word for path, url in urls.items() for word in (url, str(path.stat().st_size))]
    start = [str(Path(MEGA).with_name("examples") / "bare"), check, str(threads)]
    return "", f"subprocess.run([*{start}, SCRATCH, *{objects}], check=True)\n{NO_TENSORS}", {}


def bare(work: Path, runs: int) -> Trials:
    """The bare program beside mega and the fastest peer, over TLS and on a restart."""
    model = race_model(work)

    def compare(scenario: str, store: Any, peer: str, program: Contender) -> Trials:
        contenders = {"mega": race.MEGA, peer: race.SCENARIOS[scenario][0][peer], "bare": program}
        entries = {f"{name}, {scenario}": (contender, store) for name, contender in contenders.items()}
        return trials(entries, work, runs, is_hot=scenario == "hot")

    with MinioOverTls(work / "minio", model) as store:
        tls = compare("tls", store, S5CMD, bare_program(signed_urls(store, model), threads=8))
    with SimStore(work / "store", **S3_LIKE) as store:
        files = {path: f"file://{path}" for path in model.glob("*.safetensors")}
        return tls | compare("hot", store, "runai-tuned", bare_program(files, threads=len(os.sched_getaffinity(0))))


def cut(model: Path, folder: Path, count: int) -> None:
    """The same bytes in `count` shards of one size. A tensor that crosses an edge becomes several."""
    import torch

    tensors = {}
    for path in sorted(model.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name).reshape(-1) for name in file.offset_keys()}
    share = -(-sum(map(len, tensors.values())) // count)
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    done = 0
    for name, rest in tensors.items():
        while len(rest):
            part, rest = rest.tensor_split([share - done % share])
            shards[done // share][f"{name}.{done // share}"] = part
            done += len(part)
    folder.mkdir(parents=True)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file(shard, folder / file_name)
        weight_map |= dict.fromkeys(shard, file_name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.copy(model / "config.json", folder)


def shards(work: Path, runs: int) -> Trials:
    if not (work / "cut/models/llama/config.json").exists():
        shutil.rmtree(work / "cut", ignore_errors=True)
        cut(race_model(work), work / "cut/models/llama", 1000)
    with SimStore(work / "store", **S3_LIKE) as few, SimStore(work / "cut", **S3_LIKE) as many:
        entries = {"4": (race.MEGA, few), "1000": (race.MEGA, many)}
        hot = trials({f"{name}, hot": entry for name, entry in entries.items()}, work, runs, is_hot=True, layouts=2)
        return trials(entries, work, runs, layouts=2) | hot
