"""Hundreds of shards of one block each, which a load fetches without first asking for their headers."""

import collections
import os

import pytest
from mega_loader import load_state_dict
from mega_loader.cache import metrics
from support.command import fails, listed, load, mega, names
from support.models import flip_byte, hash_arrays, hashes, read_digests, write_model

SHARDS, TENSOR = 140, 100_000


@pytest.fixture
def crowd(publish):
    return publish("crowd", shards=SHARDS, size=TENSOR)


def requests_by_shard(store):
    return collections.Counter(asked.path for asked in store.log if asked.path.endswith(".safetensors"))


@pytest.mark.parametrize("layout", ["index", "no index", "manifest"])
def test_each_is_asked_for_once_and_counts_as_fetched(store, crowd, layout):
    if layout == "no index":
        (crowd.folder / "model.safetensors.index.json").unlink()
    if layout == "manifest":
        mega("manifest", crowd.folder)
    stats = {}
    assert hash_arrays(load_state_dict(crowd.url, framework="numpy", stats=stats)) == hashes(crowd.digests)
    assert list(requests_by_shard(store).values()) == [1] * SHARDS
    assert stats["bytes_from_cache"] == 0 and stats["bytes_fetched"] > SHARDS * 2 * TENSOR
    assert "mega_cache_misses_total 1\n" in metrics() and "mega_cache_hits_total 0\n" in metrics()

    store.reset()
    loaded = load(crowd.url, MEGA_OFFLINE=1)
    assert loaded["tensors"] == crowd.digests and loaded["verified"] == (layout == "manifest") and not store.log


def test_a_header_may_be_longer_than_what_is_noted_of_it(store):
    digests = write_model(store.root / "models/long", shards=SHARDS, tensors=100, size=1000)
    assert load("s3://models/long/")["tensors"] == digests
    assert list(requests_by_shard(store).values()) == [1] * SHARDS


def test_a_part_or_a_look_fetches_no_more_than_it_needs(store, crowd):
    mega("inspect", crowd.url)
    assert not any(asked.is_bulk for asked in store.log)
    load(crowd.url, "--include", "layers.7.*")
    assert sum(asked.is_bulk for asked in store.log) == 1


@pytest.mark.parametrize("limit", ["1MB", "12MB"])
def test_what_the_cache_cannot_take_is_not_fetched_twice(crowd, limit):
    loaded = load(crowd.url, MEGA_CACHE_LIMIT=limit)
    assert loaded["tensors"] == crowd.digests and "without caching" in loaded["stderr"]
    assert loaded["stats"]["bytes_fetched"] < 1.1 * crowd.size


def test_a_shard_that_is_replaced_once_it_has_been_fetched_starts_the_load_over(store, crowd, tmp_path):
    write_model(tmp_path / "next", SHARDS, 2, TENSOR, seed=9)

    def replace_the_first(handler):
        if handler.asked.path.endswith(crowd.shard(SHARDS).name) and crowd.shard(1).stat().st_ino == first:
            os.replace(tmp_path / "next" / crowd.shard(1).name, crowd.shard(1))

    first, store.script = crowd.shard(1).stat().st_ino, replace_the_first
    assert load(crowd.url)["tensors"] == read_digests(crowd.folder) != crowd.digests


@pytest.mark.parametrize("shards", [3, SHARDS])
def test_a_name_that_is_damaged_on_the_way_fails_only_that_load(publish, shards):
    model = publish("names", shards=shards, size=TENSOR)
    place = model.shard(2).read_bytes().index(b"layers.2.w0")
    flip_byte(model.shard(2), place)
    assert "layers.2.w0" in fails("invalid_format", "load", model.url)
    flip_byte(model.shard(2), place)
    assert load(model.url)["tensors"] == model.digests


def test_a_shard_that_is_no_weight_file_is_named_and_leaves_nothing_bad(crowd):
    good = crowd.shard(77).read_bytes()
    crowd.shard(77).write_bytes(good[:-10])
    assert crowd.shard(77).name in fails("corrupt", "load", crowd.url)
    assert names(listed()) == ["crowd"]
    crowd.shard(77).write_bytes(good)
    loaded = load(crowd.url)
    assert loaded["tensors"] == crowd.digests and loaded["stats"]["bytes_fetched"] < 3 * TENSOR
