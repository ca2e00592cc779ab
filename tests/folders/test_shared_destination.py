"""Random pushes, copies, conversions and manifests in one folder, among a stranger's writes.

The model is what the stranger has written. Without `--force` or `--delete`, none of it may be lost, except that a
push updates what has been published since.
"""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import run
from support.models import read_digests, write_model

STEPS = 40
OUT = Path("out")
EXTRAS = ["README.md", "vocab.txt", "extra/vocab.txt", "extra/deep/table.dat"]
# These record the folder, and are no one's work.
RECORDS = (".mega-files.json", "mega.manifest.json")


def attempt(*arguments):
    return json.loads(run(*arguments, "--json", MEGA_SETTLE_TIME=0).stdout)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_sources(rng):
    """Models whose files often have the same names, and sometimes the same bytes."""
    sources = [Path(f"source-{number}") for number in range(4)]
    for seed, (source, shards) in enumerate(zip(sources, [2, 2, 3, None], strict=True)):
        if shards:
            write_model(source, shards, tensors=1, size=100, seed=seed)
        else:
            write(source / "config.json", b"{}")
            save_file({"w": np.arange(50)}, source / "model.safetensors")
        for name in rng.sample(EXTRAS, 2):
            write(source / name, rng.choice([b"one", b"two"]))
    return sources


class Stranger:
    """Writes into the folder as a colleague would."""

    def __init__(self, rng, sources):
        self.rng, self.sources = rng, sources
        self.files = {}

    def put(self, name, data, in_place=False):
        if in_place:
            write(OUT / name, data)
        else:
            write(Path("draft"), data)
            (OUT / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace("draft", OUT / name)
        self.files[name] = data

    def act(self):
        rng = self.rng
        present = sorted(name for name in files_in(OUT) if name not in RECORDS)
        action = rng.choice(["add", "copy", *["edit", "replace", "save again", "tidy", "tidy"] * bool(present)])
        if action == "add":
            self.put(rng.choice(["notes.txt", "extra/notes.txt", *EXTRAS]), rng.randbytes(3))
        elif action == "copy":
            name, data = rng.choice(sorted(files_in(rng.choice(self.sources)).items()))
            self.put(name, data)
        elif action == "tidy":
            for name in self.files:
                (OUT / name).unlink()
            self.files.clear()
        else:
            name = rng.choice(present)
            data = (OUT / name).read_bytes()
            # The last byte, so that a weight file stays one, of the same size.
            changed = data if action == "save again" else data[:-1] + bytes([data[-1] ^ rng.randrange(1, 256)])
            self.put(name, changed, in_place=action == "edit")
        return action


def choose_command(rng, source):
    kind = rng.choice(["push", "push", "to", "to", "convert", "convert", "manifest"])
    target = rng.choice([["--format", "mega"], ["--format", "safetensors", "--shard-size", rng.choice(["100", "1MB"])]])
    arguments = {
        "push": ["push", source, OUT],
        "to": ["prefetch", source, "--to", OUT],
        "convert": ["convert", source, OUT, *target],
        "manifest": ["manifest", OUT],
    }[kind]
    return kind, arguments + ["--force"] * (kind != "manifest" and rng.random() < 0.15)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(6))
def test_no_command_loses_a_strangers_bytes_and_a_refusal_changes_nothing(seed):
    rng = random.Random(seed)
    sources = write_sources(rng)
    stranger, history, successes = Stranger(rng, sources), [], 0
    # The names and bytes that have been published, by `mega manifest` or by a push of the very same file.
    published = set()
    OUT.mkdir()
    for _ in range(STEPS):
        if rng.random() < 0.35:
            history.append(stranger.act())
            continue
        source = rng.choice(sources)
        kind, arguments = choose_command(rng, source)
        history.append(" ".join(map(str, arguments)))
        before = files_in(OUT)
        done = attempt(*arguments)
        after = files_in(OUT)

        if "error" in done:
            assert after == before, history
            assert kind == "manifest" or (done["error"]["kind"] == "conflict" and "--force" not in arguments), history
            continue
        successes += 1
        lost = {name for name, data in stranger.files.items() if after.get(name) != data}
        for name in lost:
            is_replaced = name in files_in(source)
            is_weights = name.startswith("model")
            assert is_replaced or is_weights, (name, history)
            is_update = kind == "push" and (name, stranger.files[name]) in published
            assert "--force" in arguments or is_update, (name, history)
            del stranger.files[name]
        if kind == "manifest":
            published |= {(name, after[name]) for name in done["files"]}
        elif kind == "push":
            published |= files_in(source).items()
        if kind in ("push", "to"):
            assert files_in(source).items() <= after.items(), history
        if kind in ("to", "convert"):
            assert attempt("load", OUT, "--digest").get("tensors") == read_digests(source), history
    assert successes > 3
