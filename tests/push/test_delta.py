"""After a small change to a model, little crosses the wire in either direction."""

import hashlib
import json
import os
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from servers.wire import MANIFEST, PART, open_site
from support.command import load, mega, prefetch, run
from support.models import BLOCK, cached_files, flip_byte, read_digests, shard_name, write_model


class Shard:
    """One safetensors file of equal tensors, which can change in place."""

    def __init__(self, folder, tensors, size):
        folder.mkdir(parents=True)
        self.folder, self.path, self.note = folder, folder / "model.safetensors", ""
        self.random = np.random.default_rng(0)
        self.data = self.random.bit_generator.random_raw(tensors * size // 8).view(np.uint8)
        self.spans = {f"layers.{n}.w": (n * size, (n + 1) * size) for n in range(tensors)}
        self.write()

    @property
    def header(self):
        entries = {k: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for k, (a, b) in self.spans.items()}
        text = json.dumps({"__metadata__": {"note": self.note}, **entries}).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text

    @property
    def digests(self):
        return {
            name: {"dtype": "U8", "shape": [b - a], "sha256": hashlib.sha256(self.data[a:b]).hexdigest()}
            for name, (a, b) in self.spans.items()
        }

    def write(self):
        with open(self.path, "wb") as file:
            file.writelines([self.header, self.data])

    def change(self, at, size, grow=0):
        """Keeps the file's time, and its size unless the header is to `grow`."""
        before, fresh = self.path.stat(), self.random.bytes(size)
        self.data[at : at + size] = np.frombuffer(fresh, np.uint8)
        self.note += "x" * grow
        with open(self.path, "r+b") as file:
            file.seek(0 if grow else len(self.header) + at)
            file.writelines([self.header, self.data] if grow else [fresh])
        os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def big(_minio, tmp_path_factory):
    """A site with a pushed shard of 400 MB, the shard, and the settings of a node that has loaded it."""
    home = tmp_path_factory.mktemp("big")
    with open_site(_minio) as site:
        shard, node = Shard(home / "model", 10, 40_000_000), site.env | {"MEGA_CACHE_DIR": home / "node"}
        assert mega("push", shard.folder, site.source, **node)["stats"]["bytes_uploaded"] == shard.path.stat().st_size
        assert site.up < 401e6
        mega("load", site.source, **node)
        yield site, shard, node
    shutil.rmtree(home)


def test_pushing_an_unchanged_model_sends_next_to_nothing(big):
    site, shard, _ = big
    shard.path.touch()
    site.reset()
    pushed = mega("push", shard.folder, site.source, **site.env)
    assert site.up + site.down < 100_000
    assert (pushed["stats"]["bytes_uploaded"], pushed["stats"]["bytes_reused"]) == (0, shard.path.stat().st_size)


@pytest.mark.sampled
@pytest.mark.parametrize(("grow", "most"), [(0, 35e6), (1000, 52e6)], ids=["in place", "with a longer header"])
def test_five_megabytes_of_a_large_shard_move_as_little_more(big, grow, most):
    site, shard, node = big
    # The worst place: across two parts and three blocks.
    shard.change(6 * PART - 400_000, 5_000_000, grow)
    site.reset()
    stats = mega("push", shard.folder, site.source, **site.env)["stats"]
    assert stats["bytes_uploaded"] < site.up and site.up + site.down <= most
    assert stats["bytes_uploaded"] + stats["bytes_reused"] == shard.path.stat().st_size
    stored = site.minio.client.get_object(Bucket="models", Key=f"{site.prefix}/model.safetensors")["Body"]
    with open(shard.path, "rb") as file:
        assert all(piece == file.read(len(piece)) for piece in stored.iter_chunks(BLOCK)) and not file.read(1)
    site.reset()
    loaded = load(site.source, **node)
    assert loaded["tensors"] == shard.digests and loaded["verified"]
    assert site.down <= 22e6


def test_with_small_shards_only_the_changed_one_moves(site, tmp_path):
    write_model(tmp_path / "model", size=500_000)
    mega("push", "model", site.source)
    load(site.source)
    flip_byte(tmp_path / "model" / shard_name(2), 1_200_000)
    site.reset()
    pushed = mega("push", "model", site.source)
    assert [file["name"] for file in pushed["files"] if file["action"] != "unchanged"] == [shard_name(2)]
    assert {exchange.name for exchange in site.seen("create")} == {shard_name(2)} and site.up < 2_100_000
    site.reset()
    assert load(site.source)["tensors"] == read_digests(tmp_path / "model")
    [patch] = {exchange.name for exchange in site.seen("get")} - {MANIFEST, shard_name(2)}
    assert patch.endswith(".patch") and site.down < 2_100_000


def test_a_read_that_meets_a_push_half_done_adds_no_version_to_the_list(site, tmp_path):
    write_model(tmp_path / "model", size=500_000)
    first = mega("push", "model", site.source)["version"]
    mega("prefetch", site.source)
    flip_byte(tmp_path / "model" / shard_name(2), 1_200_000)
    site.put(shard_name(2), (tmp_path / "model" / shard_name(2)).read_bytes())
    assert run("prefetch", site.source).returncode != 0
    second = mega("push", "model", site.source)["version"]
    mega("prefetch", site.source)
    assert sorted(model["version"] for model in mega("cache", "ls")["models"]) == sorted([first, second])


def test_a_new_version_is_built_from_its_base_without_touching_it(site, tmp_path):
    shard = Shard(tmp_path / "model", 5, 8_000_000)
    (shard.folder / "config.json").write_text("{}")
    old, first, second = shard.digests, f"{site.source}v1", f"{site.source}v2"
    mega("push", "model", first)
    load(first)
    shard.change(PART + 5_000_000, 1000)
    site.reset()
    plan = mega("push", "model", second, "--base", first, "--dry-run")
    assert not any(exchange.is_write for exchange in site.log)
    for done, planned in zip(mega("push", "model", second, "--base", first)["files"], plan["files"], strict=True):
        # The size of a patch is an estimate.
        assert done == pytest.approx(planned, abs=100)
    assert site.up + site.down < PART + 200_000
    assert all("/v2/" in exchange.path for exchange in site.log if exchange.is_write)
    site.reset()
    assert load(second)["tensors"] == shard.digests and site.down < 2 * BLOCK + 200_000
    assert load(first, MEGA_CACHE_DIR=tmp_path / "cold")["tensors"] == old and mega("verify", second)["verified"]


def test_parts_are_not_copied_from_a_base_that_changed_behind_its_manifest(site, tmp_path):
    shard = Shard(tmp_path / "model", 3, 8_000_000)
    mega("push", "model", f"{site.source}v1")
    site.put("v1/model.safetensors", bytes(shard.path.stat().st_size))
    shard.change(PART + 5_000_000, 1000)
    mega("push", "model", f"{site.source}v2", "--base", f"{site.source}v1")
    assert site.get("v2/model.safetensors") == shard.path.read_bytes()


@pytest.fixture
def served(store):
    """A shard of 48 MB with a manifest in `store`, as s3://models/v1."""
    shard = Shard(store.root / "models/v1", 4, 12_000_000)
    mega("manifest", shard.folder)
    return shard


def publish(store, shard, name):
    """Changes 1000 bytes and the header's size, and returns the source of that version."""
    shard.folder = store.root / "models" / name
    shard.folder.mkdir(exist_ok=True)
    shard.path = shard.folder / shard.path.name
    shard.path.unlink(missing_ok=True)
    shard.path.touch()
    shard.change(30_000_000, 1000, grow=100)
    mega("manifest", shard.folder)
    store.reset()
    return f"s3://models/{name}"


@pytest.mark.parametrize("name", ["v1", "v2"], ids=["same url", "another url"])
@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_a_node_fetches_only_what_changed(store, served, command, name):
    mega(command, "s3://models/v1")
    source = publish(store, served, name)
    mega(command, source)
    assert store.moved < 3 * BLOCK + 200_000
    assert load(source, MEGA_OFFLINE=1)["tensors"] == served.digests
    assert (prefetch(source) / "model.safetensors").read_bytes() == served.path.read_bytes()


def test_a_resharded_model_is_built_from_the_cached_one(store, served):
    load("s3://models/v1")
    tensors, folder = load_file(served.path), store.root / "models/v2"
    folder.mkdir()
    for number in (1, 2):
        save_file({name: tensors[name] for name in list(tensors)[number - 1 :: 2]}, folder / shard_name(number, 2))
    mega("manifest", folder)
    store.reset()
    assert load(f"{store.url}/models/v2")["tensors"] == served.digests
    assert store.moved < 2 * BLOCK + 300_000


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_a_damaged_old_copy_costs_only_a_refetch(store, served, cache, harm):
    prefetch("s3://models/v1")
    [old] = cached_files(cache, BLOCK)
    flip_byte(old, 14_000_000) if harm == "flipped" else old.unlink()
    assert load(publish(store, served, "v2"))["tensors"] == served.digests
    assert store.moved < (6 * BLOCK if harm == "flipped" else 49e6)
