"""What a load does while it waits for the store: it reads the cached version, and the likely shards' headers."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mega_loader import AccessDeniedError, MegaWarning, load_state_dict
from mega_loader.cache import metrics
from support.command import load, wait_until
from support.models import cached_files, flip_byte, hash_arrays, hashes, read_digests, shard_name, write_model


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def load_with_a_late_listing(store, model, **keywords):
    """The store answers only when much of the cache has been read. Returns the tensors' hashes and the stats."""
    stats, is_read, before = {}, threading.Event(), bytes_read()
    store.script = lambda handler: not is_read.wait(60)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load_state_dict, model.url, framework="numpy", stats=stats, **keywords)
        try:
            wait_until(lambda: bytes_read() - before > 0.3 * model.size)
        finally:
            is_read.set()
        return hash_arrays(loading.result()), stats


def counters():
    lines = (line.split() for line in metrics().splitlines() if not line.startswith("#"))
    return {name.removeprefix("mega_cache_").removesuffix("_total"): int(value) for name, value in lines}


@pytest.mark.alone
def test_a_restart_reads_the_cache_before_the_store_answers(store, model):
    load(model.url)
    store.reset()
    tensors, stats = load_with_a_late_listing(store, model)
    assert tensors == hashes(model.digests) and len(store.log) == 1
    assert (stats["bytes_fetched"], stats["bytes_from_cache"]) == (0, 30_000_000)
    assert [counters()[name] for name in ("hits", "misses", "read_bytes")] == [1, 1, 30_000_000]


@pytest.mark.alone
def test_what_was_read_of_a_replaced_version_is_neither_returned_nor_counted(store, model, tmp_path, monkeypatch):
    # Otherwise one new shard is taken for an upload that is under way.
    monkeypatch.setenv("MEGA_SETTLE_TIME", "0")
    load(model.url)
    write_model(tmp_path / "next", seed=1)
    os.replace(tmp_path / "next" / shard_name(2), model.shard(2))
    tensors, stats = load_with_a_late_listing(store, model)
    assert tensors == hashes(read_digests(model.folder)) != hashes(model.digests)
    assert stats["bytes_from_cache"] == 20_000_000
    assert [counters()[name] for name in ("hits", "misses")] == [0, 2]


@pytest.mark.alone
def test_a_refusal_is_an_error_though_the_cache_has_been_read(store, model):
    load(model.url)
    before = bytes_read()

    def refuse_late(handler):
        wait_until(lambda: bytes_read() - before > model.size)
        return handler.refuse(403, "AccessDenied")

    store.script = refuse_late
    with pytest.raises(AccessDeniedError):
        load_state_dict(model.url, framework="numpy")
    assert counters()["hits"] == 0


@pytest.mark.alone
@pytest.mark.parametrize("is_replaced", [False, True])
def test_damage_is_mended_only_in_the_version_that_is_wanted(store, model, cache, is_replaced):
    load(model.url)
    flip_byte(cached_files(cache, larger_than=1_000_000)[0], 9_900_000)
    if is_replaced:
        new = write_model(model.folder, seed=1)
        assert load_with_a_late_listing(store, model)[0] == hashes(new)
    else:
        with pytest.warns(MegaWarning, match="damaged in the cache"):
            assert load_with_a_late_listing(store, model)[0] == hashes(model.digests)
    assert counters()["repairs"] == (not is_replaced)


def test_a_filter_is_never_asked_about_an_earlier_version(store, model):
    load(model.url)
    shutil.rmtree(model.folder)
    new, asked = write_model(model.folder, shards=1), []
    load_state_dict(model.url, framework="numpy", tensor_filter=lambda name: not asked.append(name))
    assert sorted(asked) == sorted(new)


def test_a_hundred_headers_are_asked_for_at_once_and_beside_the_index(store, publish):
    model, together = publish("many", shards=100, size=100_000), threading.Barrier(101)

    def is_early(asked):
        return not asked.is_listing and not asked.is_bulk

    store.script = lambda handler: is_early(handler.asked) and together.wait(60) < 0
    assert load(model.url, MEGA_STALL_TIMEOUT=60)["tensors"] == model.digests
    assert not together.broken and sum(map(is_early, store.log)) == 101


def test_shards_that_an_earlier_upload_left_are_not_touched(store, model, tmp_path):
    write_model(tmp_path / "earlier", shards=2, size=1000)
    for number in (1, 2):
        shutil.copy(tmp_path / "earlier" / shard_name(number, 2), model.folder)
    assert load(model.url)["tensors"] == model.digests
    assert not [asked.path for asked in store.log if "of-00002" in asked.path]
