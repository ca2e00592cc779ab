"""Weights that look trained, and steps that change them as training does."""

import json

import numpy as np
from safetensors.numpy import save_file

from .command import attempt, load, mega
from .models import read_digests, shard_name

HIDDEN = ".mega-encodings/"


def normal_bf16(rng, count):
    """As 16-bit integers, since NumPy has no such type."""
    values = rng.standard_normal(count, np.float32) * np.float32(0.02)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


class Trainer:
    """A model in `folder`, which every change saves again."""

    def __init__(self, folder, tensors=6, elements=1_500_000, shards=2, seed=0):
        self.folder, self.shards, self.note = folder, shards, ""
        self.rng = np.random.default_rng(seed)
        self.arrays = {f"layers.{number}.w": normal_bf16(self.rng, elements) for number in range(tensors)}
        self.save()

    @property
    def size(self):
        return sum(array.nbytes for array in self.arrays.values())

    def step(self, share=0.002):
        """Moves a random share of the values by one unit."""
        for array in self.arrays.values():
            chosen = self.rng.integers(0, len(array), int(len(array) * share))
            array[chosen] += self.rng.choice(np.array([1, 0xFFFF], np.uint16), len(chosen))
        return self.save()

    def save(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.glob("model*"):
            path.unlink()
        weight_map = {}
        for number, names in enumerate(np.array_split(list(self.arrays), self.shards), 1):
            file = shard_name(number, self.shards) if self.shards > 1 else "model.safetensors"
            save_file({str(name): self.arrays[name] for name in names}, self.folder / file, {"note": self.note})
            weight_map |= dict.fromkeys(map(str, names), file)
        if self.shards > 1:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (self.folder / "config.json").write_text("{}")
        self.digests = read_digests(self.folder)
        return self


class Node:
    """A machine with a cache of its own, which reaches the store through `site`."""

    def __init__(self, site, cache):
        self.site, self.env = site, site.env | {"MEGA_CACHE_DIR": cache}

    def push(self, trainer, to, *flags, **env):
        """Its JSON also has `up` and `down`, the bytes on the wire."""
        return self._counted(lambda: mega("push", trainer.folder, to, *flags, **self.env | env))

    def load(self, source, *flags, **env):
        return self._counted(lambda: load(source, *flags, **self.env | env))

    def attempt(self, *arguments, **env):
        return self._counted(lambda: attempt(*arguments, **self.env | env))

    def _counted(self, run):
        up, down = self.site.up, self.site.down
        return run() | {"up": self.site.up - up, "down": self.site.down - down}


def hidden(site, kind="", below=""):
    """The names of the hidden objects that end in `kind`."""
    return sorted(name for name in site.names() if name.startswith(below + HIDDEN) and name.endswith(kind))
