"""Random histories of a small cache, compared step by step with a simple reference."""

import collections
import itertools
import json
import os
import random

import mega_loader
import numpy as np
import pytest
from mega_loader import cache as api
from safetensors.numpy import save_file
from support.command import load, run
from support.models import cached_files, contents, disk_use, flip_byte, read_digests, shard_name

# Every shard is one block of this size, and all else in the cache is less than the limit's odd part.
SHARD = 1_500_000
ROOM = 5
LIMIT = int((ROOM + 0.7) * SHARD)
SOURCES = [f"s3://models/{name}/" for name in "abcd"]
STEPS = 60

# A shard is a number, which its tensor is filled with.
Version = collections.namedtuple("Version", "source shards")


class Reference:
    """The rules of docs/cache.md, in whole shards."""

    def __init__(self):
        self.versions = []  # least recently used first; a source's are used in the order that they were made
        self.files, self.damaged, self.pins = set(), set(), {}

    def of(self, source):
        return [version for version in self.versions if version.source == source]

    def is_whole(self, version):
        return self.files.issuperset(version.shards)

    def is_old(self, version):
        versions = self.of(version.source)
        later = versions[versions.index(version) + 1 :]
        return any(self.is_whole(other) or not self.is_whole(version) for other in later)

    def is_pinned(self, version):
        return version.source in self.pins and (version == self.pins[version.source] or not self.is_old(version))

    def is_stale(self, version):
        return self.is_old(version) or not self.is_whole(version)

    def evictable(self, held=None):
        free = (version for version in self.versions if version != held and not self.is_pinned(version))
        return sorted(free, key=lambda version: not self.is_stale(version))

    def files_without(self, gone):
        return self.files & {shard for version in self.versions if version not in gone for shard in version.shards}

    def remove(self, gone):
        self.files = self.files_without(gone)
        self.damaged &= self.files
        self.versions = [version for version in self.versions if version not in gone]

    def evict_to(self, room, held=None):
        for version in self.evictable(held):
            if len(self.files) > room:
                self.remove([version])

    def open(self, version, wanted):
        """Whether the `wanted` shards have room, after any eviction."""
        self.versions = [other for other in self.versions if other != version] + [version]
        room = ROOM - len(wanted - self.files)
        fits = len(self.files_without(self.evictable(version))) <= room
        if fits:
            self.evict_to(room, version)
        return fits

    def fetch(self, wanted, kept):
        """How many shards come from the store."""
        count = len(wanted - (self.files - self.damaged))
        self.files |= kept
        self.damaged -= wanted
        return count

    def listing(self):
        return [
            (version.source, len(self.files & set(version.shards)), self.is_pinned(version), self.is_old(version))
            for version in reversed(self.versions)
        ]


class History:
    """Each step acts on the real cache and on the reference, and compares the outcomes."""

    def __init__(self, store, cache, seed):
        self.store, self.cache, self.random = store, cache, random.Random(seed)
        self.reference, self.numbers, self.fetched = Reference(), itertools.count(1), 0
        self.current, self.digests = {}, {}
        for source in SOURCES:
            self.folder(source).mkdir()
            self.current[source] = Version(source, (self.write(source, 0), self.write(source, 1)))

    def folder(self, source):
        return self.store.root / source.removeprefix("s3://")

    def write(self, source, place):
        number, path = next(self.numbers), self.folder(source) / shard_name(place + 1, 2)
        save_file({f"w{place}": np.full(SHARD, number, np.uint8)}, path)
        os.utime(path, (number, number))
        self.digests[number] = read_digests(path)
        return number

    def on_disk(self):
        """The cached shards' files, by number."""
        found = {}
        for path in cached_files(self.cache, SHARD):
            with open(path, "rb") as file:
                found[os.pread(file.fileno(), 1, SHARD // 2)[0]] = path
        found.pop(0, None)
        return found

    def tensors(self, shards):
        return {name: digest for shard in shards for name, digest in self.digests[shard].items()}

    def count(self, stats):
        self.fetched += stats["bytes_fetched"]
        return stats["bytes_fetched"] // SHARD

    def overwrite(self, source):
        places, shards = self.random.choice([[0], [1], [0, 1]]), enumerate(self.current[source].shards)
        self.current[source] = Version(source, tuple(self.write(source, n) if n in places else s for n, s in shards))

    def load(self, source, places=(0, 1)):
        version, reference = self.current[source], self.reference
        kept = wanted = {version.shards[place] for place in places}
        loaded = load(source, *(f"--include=w{place}" for place in places))
        fits = reference.open(version, wanted)
        assert loaded["tensors"] == self.tensors(wanted)
        assert ("going on without caching" not in loaded["stderr"]) == fits
        if not fits:
            # Which of the shards gets the free room is left open.
            kept = wanted & set(self.on_disk())
            assert len(reference.files | kept) == ROOM
        assert self.count(loaded["stats"]) == reference.fetch(wanted, kept)

    def load_part(self, source):
        self.load(source, [self.random.randrange(2)])

    def load_offline(self, source):
        reference = self.reference
        # An older version would be used out of order, which the reference does not follow.
        for version in reference.of(source)[-1:]:
            if reference.is_whole(version) and not reference.damaged & set(version.shards):
                assert load(source, MEGA_OFFLINE=1)["tensors"] == self.tensors(version.shards)
                reference.open(version, set())

    def prefetch(self, source, *flags):
        version, reference = self.current[source], self.reference
        done, wanted = json.loads(run("prefetch", source, "--verify", "--json", *flags).stdout), set(version.shards)
        if not reference.open(version, wanted):
            assert done["error"]["kind"] == "no_space"
            return
        assert contents(done["models"][0]["path"]) == contents(self.folder(source))
        assert self.count(done["stats"]) == reference.fetch(wanted, wanted)
        if flags:
            reference.pins[source] = version

    def prefetch_and_pin(self, source):
        self.prefetch(source, "--pin")

    def pin(self, source):
        for version in filter(self.reference.is_whole, self.reference.of(source)[-1:]):
            api.pin(source)
            self.reference.pins[source] = version

    def unpin(self, source):
        if self.reference.of(source):
            api.unpin(source)
            self.reference.pins.pop(source, None)

    def rm(self, source):
        reference, force = self.reference, self.random.random() < 0.5
        if not reference.of(source) or (source in reference.pins and not force):
            with pytest.raises(mega_loader.ConflictError if reference.of(source) else mega_loader.NotFoundError):
                api.rm(source, force=force)
            return
        assert len(api.rm(source, force=force)["removed"]) == len(reference.of(source))
        reference.remove(reference.of(source))
        reference.pins.pop(source, None)

    def prune(self, _):
        reference, room = self.reference, self.random.choice([2, 3, ROOM])
        before = len(reference.versions), len(reference.files)
        reference.remove(list(filter(reference.is_stale, reference.evictable())))
        reference.evict_to(room)
        done = api.prune(to=LIMIT - (ROOM - room) * SHARD)
        assert len(done["removed"]) == before[0] - len(reference.versions)
        assert done["freed"] // SHARD == before[1] - len(reference.files)

    def damage(self, _):
        if sound := sorted(self.reference.files - self.reference.damaged):
            shard = self.random.choice(sound)
            flip_byte(self.on_disk()[shard], self.random.randrange(SHARD // 2 + 1, SHARD))
            self.reference.damaged.add(shard)

    def compare(self):
        reference = self.reference
        found = [(m["source"], m["cached"] // SHARD, m["pinned"], m["old"]) for m in api.ls()["models"]]
        assert found == reference.listing()
        assert set(self.on_disk()) == reference.files and disk_use(self.cache) <= LIMIT
        assert {(item["source"], item["file"]) for item in api.verify()["damaged"]} == {
            (version.source, shard_name(place + 1, 2))
            for version in reference.versions
            for place, shard in enumerate(version.shards)
            if shard in reference.damaged
        }


WEIGHTS = {"load": 6, "load_part": 3, "load_offline": 2, "prefetch": 3, "prefetch_and_pin": 1, "overwrite": 5}
WEIGHTS |= {"pin": 2, "unpin": 2, "rm": 1, "prune": 1, "damage": 2}


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", 3))))
def test_the_cache_agrees_with_a_reference_after_every_step(store, cache, monkeypatch, seed):
    monkeypatch.setenv("MEGA_CACHE_LIMIT", str(LIMIT))
    history = History(store, cache, seed)
    for step in history.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        source = history.random.choice(SOURCES)
        print(step, source, history.reference.listing())
        getattr(history, step)(source)
        history.compare()
    # A prefetch that was refused has fetched headers, and does not report them.
    assert history.fetched <= store.moved < history.fetched + SHARD
