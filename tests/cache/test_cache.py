"""The cache: offline, damaged, unwritable, shared."""

import itertools
import os
import resource
import signal

import pytest
from support.command import fails, finish, load, mega, prefetch, result, start_load, wait_until
from support.models import BLOCK, cached_files, contents, flip_byte, forbid_writes, snapshot, write_model

FILLS = {"partial": load, "sealed": prefetch}


def shards_in(cache):
    return cached_files(cache, larger_than=1_000_000)


def test_offline_asks_nothing_and_rewrites_no_file_of_the_model(store, model, cache):
    folder = prefetch(model.url)
    before = snapshot(cache / "v1/sealed")
    store.reset()
    assert load(model.url, MEGA_OFFLINE="on")["tensors"] == model.digests
    assert prefetch(model.url, MEGA_OFFLINE=1) == folder
    assert store.stats["requests"] == 0 and snapshot(cache / "v1/sealed") == before


@pytest.mark.parametrize("offline", [True, False])
def test_nothing_is_written_to_a_cache_without_write_permission(model, cache, offline):
    folder = prefetch(model.url)
    forbid_writes(cache)
    before = snapshot(cache)
    loaded = load(model.url, MEGA_OFFLINE=offline)
    assert loaded["tensors"] == model.digests and loaded["stats"]["bytes_fetched"] == 0
    assert prefetch(model.url, MEGA_OFFLINE=offline) == folder and snapshot(cache) == before


def test_offline_lists_what_is_missing(store, model):
    assert model.url in fails("offline", "load", model.url, MEGA_OFFLINE=1)
    load(model.url, "--include", "layers.1.*")
    message = fails("offline", "load", model.url, MEGA_OFFLINE=1)
    assert [model.shard(number).name in message for number in (1, 2, 3)] == [False, True, True]
    store.reset()
    assert load(model.url)["tensors"] == model.digests
    assert store.moved == model.size - model.shard(1).stat().st_size


@pytest.mark.parametrize("how", ["offline", "outage"])
def test_without_the_store_a_whole_old_version_beats_part_of_a_new_one(store, model, how):
    load(model.url)
    write_model(model.folder, seed=1)
    load(model.url, "--include", "layers.1.*")
    store.set(down=True)
    loaded = load(model.url, MEGA_OFFLINE=how == "offline")
    assert loaded["tensors"] == model.digests and "warning" in loaded["stderr"]


def test_a_version_that_was_never_confirmed_is_not_loaded_offline(store, model):
    listings = itertools.count()
    store.script = lambda handler: "list-type" in handler.path and next(listings) > 0 and handler.refuse(500, "Oops")
    fails("unreachable", "load", model.url, MEGA_RETRY_TIMEOUT=0.3)
    assert "cut off" in fails("offline", "load", model.url, MEGA_OFFLINE=1)
    store.script = None
    assert load(model.url)["stats"]["bytes_fetched"] == 0
    assert load(model.url, MEGA_OFFLINE=1)["tensors"] == model.digests


@pytest.mark.parametrize("direct_io", ["on", "off"])
@pytest.mark.parametrize("state", FILLS)
def test_one_changed_byte_costs_one_block(store, model, cache, state, direct_io):
    FILLS[state](model.url)
    flip_byte(shards_in(cache)[0], BLOCK + 5)
    store.reset()
    loaded = load(model.url, "--direct-io", direct_io)
    assert loaded["tensors"] == model.digests and "damaged in the cache" in loaded["stderr"]
    assert store.moved == BLOCK
    assert load(model.url)["stats"]["bytes_fetched"] == 0


def test_damage_is_never_served_offline(model, cache):
    prefetch(model.url)
    flip_byte(shards_in(cache)[0], BLOCK + 5)
    assert "of-00003.safetensors" in fails("offline", "load", model.url, MEGA_OFFLINE=1)


@pytest.mark.parametrize("command", ["prefetch --verify", "load", "cache verify --repair"])
def test_a_repair_mends_the_prefetched_folder(store, model, command):
    folder = prefetch(model.url)
    flip_byte(folder / model.shard(2).name, 2 * BLOCK - 1)
    store.reset()
    mega(*command.split(), model.url)
    assert contents(folder) == contents(model.folder) and store.moved == BLOCK
    assert prefetch(model.url, MEGA_OFFLINE=1) == folder


def test_prefetch_notices_an_edit_in_its_folder(model):
    folder = prefetch(model.url)
    (folder / "config.json").chmod(0o600)
    (folder / "config.json").write_text("{}")
    (folder / model.shard(1).name).unlink()
    assert contents(prefetch(model.url)) == contents(model.folder)


def overwrite(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "spoil", [os.unlink, lambda path: os.truncate(path, 3), overwrite], ids=["gone", "cut", "junk"]
)
@pytest.mark.parametrize(
    ("state", "name"), [*itertools.product(FILLS, ["data", "table", "*.note", "*.json"]), ("sealed", "stamp")]
)
def test_any_spoiled_file_is_only_a_miss(model, cache, state, name, spoil):
    FILLS[state](model.url)
    paths = list(cache.rglob(name))
    assert paths
    for path in paths:
        path.chmod(0o600)
        spoil(path)
    assert load(model.url)["tensors"] == model.digests
    assert contents(prefetch(model.url)) == contents(model.folder)


def test_a_load_does_without_a_cache_and_a_prefetch_does_not(model, cache):
    cache.write_text("a file is in the way")
    for backend in ("auto", "nogds"):
        loaded = load(model.url, "--backend", backend)
        assert loaded["tensors"] == model.digests and loaded["stderr"].count("going on without caching") == 1
    assert "MEGA_CACHE_DIR" in fails("io", "prefetch", model.url)
    fails("io", "load", model.url, "--backend", "mmap")


def test_a_full_disk_keeps_what_fitted(store, model):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK + 1000, resource.RLIM_INFINITY))

    mega("inspect", model.url)
    assert "free some space" in fails("no_space", "prefetch", model.url, preexec_fn=limit)
    loaded = load(model.url, preexec_fn=limit)
    assert loaded["tensors"] == model.digests and "going on without caching" in loaded["stderr"]
    store.reset()
    assert contents(prefetch(model.url)) == contents(model.folder)
    assert store.moved < model.size - 2.9 * BLOCK


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_lock_holder_delays_but_does_not_block(store, model, number):
    store.set(conn_mbps=2)
    holder = start_load(model.url)
    wait_until(lambda: store.stats["body_bytes"] > model.size / 4)
    holder.send_signal(number)
    store.set(conn_mbps=0)
    try:
        folder = prefetch(model.url, MEGA_STALL_TIMEOUT=0.5)
    finally:
        holder.send_signal(signal.SIGCONT)
    if number == signal.SIGSTOP:
        assert result(holder)["tensors"] == model.digests
    else:
        finish(holder)
    assert contents(folder) == contents(model.folder)
    assert load(model.url, MEGA_OFFLINE=1)["tensors"] == model.digests


def test_the_cache_is_private_and_in_the_users_cache_folder(model, tmp_path):
    assert prefetch(model.url, MEGA_CACHE_DIR="").is_relative_to(tmp_path / "home/.cache/mega-loader")
    assert (tmp_path / "home/.cache/mega-loader").stat().st_mode & 0o777 == 0o700
    assert prefetch(model.url, MEGA_CACHE_DIR="~/elsewhere").is_relative_to(tmp_path / "home/elsewhere")


def test_a_cache_that_came_through_an_archive_is_still_sealed(model, cache):
    folder = prefetch(model.url)
    for path in cached_files(cache):
        os.utime(path, (int(path.stat().st_mtime),) * 2)
    before = snapshot(cache / "v1/sealed")
    assert prefetch(model.url, MEGA_OFFLINE=1) == folder and snapshot(cache / "v1/sealed") == before


def test_a_repair_needs_no_room_of_its_own(store, model, cache):
    folder = prefetch(model.url, "--pin")
    flip_byte(shards_in(cache)[0], BLOCK + 5)
    store.reset()
    assert load(model.url, MEGA_CACHE_LIMIT="1MB")["tensors"] == model.digests
    assert store.moved == BLOCK and contents(folder) == contents(model.folder)
