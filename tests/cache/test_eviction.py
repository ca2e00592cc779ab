"""The cache's limit: what goes, what stays, and what is streamed past it."""

import contextlib
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings

import mega_loader
import pytest
from mega_loader import MegaWarning, iter_tensors, load_state_dict, mega_open
from servers.faults import held
from servers.stores import published
from support.command import STREAMED, fails, finish, listed, load, mega, names, prefetch, result, start, wait_until
from support.models import (
    BLOCK,
    SMALL,
    cached_files,
    contents,
    disk_use,
    flip_byte,
    hash_arrays,
    hashes,
    read_digests,
)

NUMPY = {"framework": "numpy"}
# What the headers of one small model take while it is being opened.
HEADERS = 128 << 10

LOADER = """
import hashlib, json, sys, mega_loader
for url in sys.argv[1:]:
    state = mega_loader.load_state_dict(url, framework="numpy")
    print(json.dumps({name: hashlib.sha256(array).hexdigest() for name, array in state.items()}))
"""
HOLDER = """
import sys, mega_loader
state = mega_loader.load_state_dict(sys.argv[1], framework="numpy", borrow=True)
opened = mega_loader.mega_open(sys.argv[1], "numpy")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def fill(publish):
    """Publishes and prefetches a model for each letter, and returns them."""

    def fill(letters, *arguments, **env):
        models = []
        for letter in letters:
            models.append(publish(letter))
            prefetch(models[-1].url, *arguments, **env)
        return models

    return fill


def cached(**env):
    """The letters of the wholly cached models, most recently used first."""
    return "".join(names(model for model in listed(**env) if model["cached"] == model["size"]))


def is_warm(model, **env):
    loaded = load(model.url, **env)
    assert loaded["tensors"] == model.digests
    return (loaded["stats"]["bytes_fetched"], loaded["stats"]["requests"]) == (0, 1)


def python(script, *arguments, launch=subprocess.Popen):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return launch([sys.executable, "-c", script, *arguments], text=True, **pipes)


def is_for_weights(request):
    return ".safetensors" in request.path and request.is_bulk


@contextlib.contextmanager
def held_in_mid_fetch(store, model, *command):
    """Runs `command`, whose requests for the weights of `model` are answered only after the block."""
    asked, go_on = threading.Event(), threading.Event()

    def hold(handler):
        if f"/{model.folder.name}/" in handler.path and is_for_weights(handler.asked):
            asked.set()
            go_on.wait()

    store.script = hold
    process = start(*command, "--json")
    try:
        assert asked.wait(60)
        yield
    finally:
        go_on.set()
        result(process)


@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_the_least_recently_used_model_goes_first(store, cache, publish, room_for, command):
    limit, models = room_for(3), {name: publish(name) for name in "abcd"}
    for name in "abcad":
        assert mega(command, models[name].url)["stderr"] == "" and disk_use(cache) <= limit
    assert cached() == "dac" and len(cached_files(cache, SMALL // 4)) == 6
    assert all(is_warm(models[name]) for name in "acd")
    store.reset()
    assert not is_warm(models["b"]) and models["b"].size <= store.moved < models["b"].size + HEADERS
    assert cached() == "bdc"


def test_an_offline_load_counts_as_a_use(fill, room_for):
    room_for(2)
    a, _ = fill("ab")
    load(a.url, MEGA_OFFLINE=1)
    fill("c")
    assert cached() == "ca"


def test_no_more_is_evicted_than_is_needed_and_a_folder_goes_with_its_model(cache, fill, publish, room_for):
    limit = room_for(3)
    folders = [prefetch(model.url) for model in fill("abc")]
    prefetch(publish("d", shards=4).url)
    assert cached() == "dc" and disk_use(cache) <= limit
    assert [folder.exists() for folder in folders] == [False, False, True]


def test_an_old_version_goes_before_a_model_that_was_used_earlier(fill, room_for):
    room_for(3)
    fill("abb")
    assert [model["old"] for model in listed()] == [False, True, False]
    fill("c")
    assert cached() == "cba"


def test_a_partly_cached_model_goes_before_one_that_was_used_earlier(fill, publish, room_for):
    room_for(2)
    fill("a")
    load(publish("b").url, "--include", "layers.1.*")
    fill("c")
    assert names(listed()) == ["c", "a"]


def test_a_partly_cached_model_is_not_evicted_to_make_room_for_its_rest(store, fill, publish, room_for):
    room_for(2)
    b = publish("b", shards=3)
    load(b.url, "--include", "layers.[12].*")
    fill("a")
    store.reset()
    assert load(b.url)["tensors"] == b.digests
    assert store.moved == b.shard(3).stat().st_size and names(listed()) == ["b"]


def test_a_lowered_limit_is_met_by_the_next_fill(cache, fill, room_for):
    fill("abc")
    limit = room_for(1)
    fill("d")
    assert cached() == "d" and disk_use(cache) <= limit


def test_space_is_reserved_before_weights_are_fetched(store, cache, fill, publish, room_for):
    limit = room_for(1)
    fill("a")
    b, c = publish("b"), publish("c")
    with held_in_mid_fetch(store, b, "prefetch", b.url):
        assert [(model["source"], model["in_use"]) for model in listed()] == [(b.url, True)]
        assert "in use" in fails("no_space", "prefetch", c.url)
    assert cached() == "b" and disk_use(cache) <= limit


def test_a_killed_fetch_gives_its_reservation_up(store, cache, fill, publish, room_for):
    limit = room_for(2)
    fill("a")
    store.set(conn_mbps=0.1)
    store.reset()
    process = start("prefetch", publish("b").url)
    wait_until(lambda: any(map(is_for_weights, store.log)))
    process.kill()
    finish(process)
    store.set(conn_mbps=0)
    fill("c")
    assert names(listed()) == ["c", "a"] and disk_use(cache) <= limit


@pytest.mark.parametrize("how", ["variable", "file", "text", "number"])
def test_the_limit_comes_from_any_kind_of_setting(cache, tmp_path, publish, monkeypatch, how):
    (tmp_path / "megatensors.json").write_text(json.dumps({"cache_limit": "3MB" if how == "file" else "1GB"}))
    monkeypatch.setenv("MEGATENSORS_CONFIG", "megatensors.json")
    monkeypatch.setenv("MEGA_CACHE_LIMIT", {"variable": "3 MB", "file": ""}.get(how, "1GB"))
    keywords = {"text": {"cache_limit": "3MB"}, "number": {"cache_limit": 3_000_000}}.get(how, {})
    for name in "ab":
        mega_loader.prefetch(publish(name).url, **keywords)
    assert cached() == "b" and disk_use(cache) <= 3_000_000


def test_a_limit_that_cannot_be_read_is_refused(store):
    for limit in ("plenty", "-1", "10%%"):
        assert "MEGA_CACHE_LIMIT" in fails("invalid_argument", "load", "s3://models/a", MEGA_CACHE_LIMIT=limit)
    for limit in ("plenty", -1):
        with pytest.raises(mega_loader.InvalidArgumentError):
            mega_open("s3://models/a", "numpy", cache_limit=limit)
    assert not store.log


def test_a_pinned_model_stays_until_it_is_unpinned(fill, room_for):
    room_for(2)
    [a] = fill("a", "--pin")
    fill("bc")
    assert cached() == "ca"
    mega("cache", "unpin", a.url)
    fill("d")
    assert cached() == "dc"


def test_a_pin_keeps_the_pinned_version_the_latest_whole_one_and_later_ones(fill, publish):
    fill("a", "--pin")
    fill("aa")
    load(publish("a").url, "--include", "layers.1.*")
    partial, whole, between, pinned = before = listed()
    assert [model["pinned"] for model in before] == [True, True, False, True]
    assert mega("cache", "prune", "--to", 0)["removed"] == [between]
    assert listed() == [partial, whole, pinned]


def test_pinning_each_rollout_does_not_pile_up_versions(cache, publish, room_for):
    limit = room_for(2)
    for _ in range(4):
        a = publish("a")
        folder = mega_loader.prefetch(a.url, pin=True)
    assert [model["pinned"] for model in listed()] == [True, False]
    assert contents(folder) == contents(a.folder) and disk_use(cache) <= limit


def test_a_prefetch_that_fails_leaves_the_pin_where_it_was(fill, publish, room_for):
    room_for(1)
    [first] = fill("a", "--pin")
    fails("no_space", "prefetch", publish("a").url, "--pin")
    mega("cache", "prune", "--to", 0)
    assert load(first.url, MEGA_OFFLINE=1)["tensors"] == first.digests


def test_nothing_is_evicted_if_that_would_not_make_enough_room(store, cache, fill, publish, room_for):
    limit = room_for(3)
    fill("a", "--pin")
    b, _ = fill("bc")
    d = publish("d", shards=4)
    with mega_open(b.url, "numpy"):
        store.reset()
        message = fails("no_space", "prefetch", d.url)
        assert all(words in message for words in ("need", "pinned", "in use", "MB"))
        assert not any(map(is_for_weights, store.log))
        loaded = load(d.url)
    assert loaded["tensors"] == d.digests and loaded["stderr"].count(STREAMED) == 1
    assert sorted(cached()) == list("abc") and disk_use(cache) <= 1.01 * limit + HEADERS


def test_an_open_model_stays_until_it_is_closed(store, fill, room_for):
    room_for(2)
    [a] = fill("a")
    with mega_open(a.url, "numpy") as opened:
        fill("bc")
        assert [(model["source"], model["in_use"]) for model in listed()][1:] == [(a.url, True)]
        store.reset()
        assert hash_arrays((name, opened.get_tensor(name)) for name in a.digests) == hashes(a.digests)
        assert not store.log
    assert len(mega("cache", "prune", "--to", 0)["removed"]) == 2


def test_an_old_version_stays_while_it_is_open(fill, room_for):
    room_for(2)
    [served] = fill("a")
    with mega_open(served.url, "numpy") as opened:
        fill("aa")
        assert sorted((model["old"], model["in_use"]) for model in listed()) == [(False, False), (True, True)]
        assert hash_arrays((name, opened.get_tensor(name)) for name in served.digests) == hashes(served.digests)


def test_a_borrowed_model_stays_until_its_last_tensor_is_dropped(fill, room_for):
    room_for(2)
    [a] = fill("a")
    with load_state_dict(a.url, borrow=True, **NUMPY) as state:
        kept = state["layers.2.w1"]
    fill("bc")
    assert names(mega("cache", "prune", "--to", 0)["removed"]) == ["c"] and cached() == "a"
    del kept
    gc.collect()
    assert names(mega("cache", "prune", "--to", 0)["removed"]) == ["a"]


def test_a_hold_ends_when_its_process_is_killed(fill, publish, room_for):
    room_for(1)
    [a], b = fill("a"), publish("b")
    with python(HOLDER, a.url) as holder:
        assert holder.stdout.readline(), holder.stderr.read()
        fails("no_space", "prefetch", b.url)
        holder.kill()
    prefetch(b.url)
    assert cached() == "b"


def test_one_prefetch_does_not_evict_its_first_model_for_its_second(fill, publish, room_for):
    room_for(2)
    fill("x")
    a, b, c = map(publish, "abc")
    folders = [model["path"] for model in mega("prefetch", a.url, b.url)["models"]]
    assert list(map(contents, folders)) == [contents(a.folder), contents(b.folder)]
    fails("no_space", "prefetch", a.url, b.url, c.url)
    assert cached() == "ba"


def test_a_file_that_two_versions_share_goes_with_the_last_of_them(store, cache, fill, publish):
    [a] = fill("a")
    os.replace(publish("other").shard(2), a.shard(2))
    a.digests = read_digests(a.folder)
    store.reset()
    folder = prefetch(a.url, MEGA_SETTLE_TIME=0)
    assert store.moved < SMALL / 2 + HEADERS and disk_use(cache) < 1.7 * SMALL
    assert SMALL / 2 <= mega("cache", "prune")["freed"] < SMALL / 2 + HEADERS
    assert is_warm(a) and contents(folder) == contents(a.folder)
    assert mega("cache", "rm", a.url)["freed"] >= SMALL and cached_files(cache) == []


def test_files_that_two_urls_share_count_once_and_go_with_the_last(store, cache, fill, publish, room_for):
    limit, a = room_for(2), publish("a")
    mega("manifest", a.folder)
    shutil.copytree(a.folder, a.folder.with_name("b"))
    prefetch(a.url)
    fill("c")
    folder = prefetch("s3://models/b/", "--pin")
    assert cached() == "bca" and disk_use(cache) <= limit
    fill("d")
    assert "c" not in cached() and contents(folder).items() <= contents(a.folder).items()
    mega("cache", "prune", "--to", 0)
    assert load("s3://models/b/", MEGA_OFFLINE=1)["tensors"] == a.digests
    mega("cache", "rm", "--force", "s3://models/b/")
    assert cached_files(cache) == []


def test_a_shard_that_was_named_alone_outlives_its_folders_model(fill):
    [a] = fill("a")
    shard = a.url + a.shard(1).name
    prefetch(shard)
    assert mega("cache", "rm", a.url)["freed"] < SMALL / 2 + HEADERS
    assert load(shard, MEGA_OFFLINE=1)["tensors"] == read_digests(a.shard(1))


@pytest.mark.parametrize("name", ["a", "v2"], ids=["same url", "another url"])
def test_the_donor_of_a_delta_stays_while_other_models_can_go(store, cache, fill, publish, room_for, name):
    limit, a = room_for(13), publish("a", shards=1, size=3 * SMALL)
    mega("manifest", a.folder)
    prefetch(a.url)
    prefetch(publish("b", shards=4).url)
    folder = a.folder if name == "a" else shutil.copytree(a.folder, a.folder.with_name(name))
    flip_byte(folder / a.shard(1).name, 1_000_000)
    os.utime(folder / a.shard(1).name)
    mega("manifest", folder)
    store.reset()
    assert load(f"s3://models/{name}/")["tensors"] == read_digests(folder)
    assert store.moved < 2 * BLOCK + HEADERS and disk_use(cache) <= limit and "b" not in cached()


def test_the_donor_of_a_delta_goes_if_nothing_else_can(cache, publish, room_for):
    limit, a = room_for(1), publish("a", shards=1, size=SMALL // 2)
    for offset in (1000, 2000):
        flip_byte(a.shard(1), offset)
        os.utime(a.shard(1))
        mega("manifest", a.folder)
        assert (prefetch(a.url) / a.shard(1).name).read_bytes() == a.shard(1).read_bytes()
    assert cached() == "a" and disk_use(cache) <= limit


@pytest.mark.parametrize("place", ["s3", "http", "http without ranges", "http without etags", "hub"])
def test_a_model_larger_than_the_limit_is_streamed_and_evicts_nothing(store, cache, fill, publish, room_for, place):
    limit, huge = room_for(2), publish("huge", shards=6)
    fill("a")
    with published(place, store, huge.folder) as source:
        store.set(no_etag=place == "http without etags")
        fails("no_space", "prefetch", source)
        store.reset()
        loaded = load(source)
        assert loaded["tensors"] == huge.digests and loaded["stderr"].count(STREAMED) == 1
        assert disk_use(cache) <= 1.01 * limit + 3 * HEADERS and cached() == "a"
        assert store.moved < huge.size + 3 * HEADERS or "without" in place
        again = load(source)
        assert again["tensors"] == huge.digests and disk_use(cache) <= 1.01 * limit + 3 * HEADERS
        # Two files fit in the free room.
        assert again["stats"]["bytes_fetched"] < huge.size - SMALL + 3 * HEADERS or "etags" in place


def test_a_file_of_many_blocks_from_a_server_without_ranges_is_streamed_once(store, cache, publish):
    huge = publish("huge", shards=1, size=2 * BLOCK)
    with published("http without ranges", store, huge.folder) as source:
        assert load(source, MEGA_CACHE_LIMIT="1MB")["tensors"] == huge.digests
    assert sum(is_for_weights(request) for request in store.log) <= 2 and disk_use(cache) <= 1_000_000


def test_a_streamed_file_is_still_checked_against_the_hubs_hash(store, publish):
    huge = publish("huge")
    with published("hub", store, huge.folder) as source:
        assert load(source, MEGA_CACHE_LIMIT="500kB")["verified"]
        flip_byte(huge.shard(2), 700_000)
        fails("corrupt", "load", source, MEGA_CACHE_LIMIT="500kB")


@pytest.mark.parametrize(
    "function", [load_state_dict, iter_tensors, lambda *given, **more: load_state_dict(*given, borrow=True, **more)]
)
def test_python_streams_a_model_larger_than_the_limit(store, cache, fill, publish, function):
    fill("a")
    huge, limit = publish("huge", shards=6), int(1.9 * SMALL)
    store.reset()
    with pytest.warns(MegaWarning) as caught:
        assert hash_arrays(function(huge.url, cache_limit=limit, **NUMPY)) == hashes(huge.digests)
    assert sum(STREAMED in str(warning.message) for warning in caught) == 1
    assert store.moved < huge.size + 3 * HEADERS and disk_use(cache) <= limit and cached() == "a"
    with pytest.raises(mega_loader.NoSpaceError):
        mega_loader.prefetch(huge.url, cache_limit=limit)


@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_only_the_included_tensors_need_room(cache, model, command):
    # The first tensor lies in the first of its file's three blocks.
    include, limit = ("--include", "layers.1.w0"), {"MEGA_CACHE_LIMIT": BLOCK + 500_000}
    assert STREAMED not in mega(command, model.url, *include, **limit)["stderr"]
    loaded = load(model.url, *include, **limit)
    assert loaded["tensors"] == {"layers.1.w0": model.digests["layers.1.w0"]}
    assert loaded["stats"]["bytes_fetched"] == 0 and disk_use(cache) <= BLOCK + 500_000


def test_copies_from_a_server_without_etags_do_not_push_other_models_out(store, cache, fill, publish, room_for):
    limit, b = room_for(3), publish("b")
    fill("a")
    store.set(no_etag=True)
    for command in ("load", "prefetch", "load", "prefetch", "prefetch"):
        assert mega(command, f"{store.url}/models/b/")["stats"]["bytes_fetched"] >= b.size
    assert "a" in cached() and disk_use(cache) <= limit


def test_a_limit_of_zero_caches_no_weights(cache, publish):
    a = publish("a")
    loaded = load(a.url, MEGA_CACHE_LIMIT=0)
    assert loaded["tensors"] == a.digests and STREAMED in loaded["stderr"] and disk_use(cache) < 2 * HEADERS


@pytest.mark.parametrize("how", ["inspected", "loaded", "streamed", "versions with manifests", "lists of shards"])
def test_metadata_does_not_pile_up(cache, publish, monkeypatch, how):
    limit = 400_000
    monkeypatch.setenv("MEGA_CACHE_LIMIT", str(limit))
    for number in range(25):
        name = "a" if how == "versions with manifests" else f"m{number}"
        model = publish(name, size=limit // 2 if how == "streamed" else 100)
        if how == "versions with manifests":
            mega("manifest", model.folder)
        source = [model.url + model.shard(n).name for n in (1, 2)] if how == "lists of shards" else model.url
        with warnings.catch_warnings(action="ignore" if how == "streamed" else "error", category=MegaWarning):
            mega_open(source, "numpy").close() if how == "inspected" else load_state_dict(source, **NUMPY)
    wait_until(lambda: not any(model["in_use"] for model in listed()))
    assert disk_use(cache) <= 1.01 * limit + HEADERS
    mega("cache", "prune", "--to", 0)
    assert len(list(cache.rglob("*"))) < 20


@pytest.mark.parametrize("limit", ["", "1GB"], ids=["no limit", "a limit beyond the disk"])
def test_a_small_disk_is_not_filled(cache, fill, mounts, limit):
    mounts.mount("tmpfs", cache, "size=8m,mode=700")
    there = {"launch": mounts.launch, "MEGA_CACHE_LIMIT": limit}
    fill("abcde", **there)
    assert cached(**there) == "edc"
    (mounts.inside(cache) / "not ours").write_bytes(bytes(1_500_000))
    [f] = fill("f", **there)
    assert is_warm(f, **there) and (mounts.inside(cache) / "not ours").exists()
    if not limit:
        disk = shutil.disk_usage(mounts.inside(cache))
        assert cached(**there) == "fe" and disk.free >= disk.total / 10


@contextlib.contextmanager
def loaders(orders, **options):
    """A process for each list of models, which loads them in turn and must get their bytes."""
    processes = [python(LOADER, *(model.url for model in order), **options) for order in orders]
    try:
        yield processes
        for done, order in zip(map(finish, processes), orders, strict=True):
            assert done.returncode == 0, done.stderr
            assert list(map(json.loads, done.stdout.splitlines())) == [hashes(model.digests) for model in order]
    finally:
        for process in processes:
            process.kill()


def while_running(processes):
    """Yields those that are alive, again and again."""
    deadline = time.monotonic() + 120
    while alive := [process for process in processes if process.poll() is None]:
        assert time.monotonic() < deadline
        yield alive
        time.sleep(0.01)


@pytest.mark.parametrize("fallocate", [True, False], ids=["with fallocate", "without"])
def test_four_processes_push_ten_times_the_limit_through_the_cache(request, cache, publish, room_for, fallocate):
    options = {}
    if not fallocate:
        mounts = request.getfixturevalue("mounts")
        mounts.mount("ramfs", cache)
        options, cache = {"launch": mounts.launch}, mounts.inside(cache)
    limit, peak = room_for(2), 0
    models = [publish(f"m{number}") for number in range(24)]
    with loaders([models[first::4] for first in range(4)], **options) as processes:
        for alive in while_running(processes):
            # A walk beside running writers could count both a model and the one that replaced it.
            for process in alive:
                os.kill(process.pid, signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            peak = max(peak, disk_use(cache))
            for process in alive:
                os.kill(process.pid, signal.SIGCONT)
    assert SMALL < peak <= 1.01 * limit + 4 * HEADERS


def test_loads_are_exact_while_the_cache_is_cut_deleted_and_evicted(cache, publish, room_for):
    room_for(2)
    models, chance = [publish(name) for name in "abc"], random.Random(0)
    harms = [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)]
    with loaders([chance.choices(models, k=8) for _ in range(4)]) as processes:
        for turn, _ in enumerate(while_running(processes)):
            with contextlib.suppress(FileNotFoundError, IndexError):
                path = chance.choice([path for path in cache.rglob("*") if path.is_file()])
                path.chmod(0o600)
                chance.choice(harms)(path)
            if turn % 4 == 0:
                mega_loader.cache.prune(to=0)
    for model in models:
        assert contents(prefetch(model.url)) == contents(model.folder)


@pytest.mark.parametrize("how", [{"borrow": True}, {"backend": "mmap"}, {"backend": "nogds"}], ids=str)
def test_tensors_outlive_the_removal_of_their_model(cache, fill, room_for, how):
    room_for(1)
    [a] = fill("a")
    state = load_state_dict(a.url, **how, **NUMPY)
    assert names(mega("cache", "rm", a.url)["removed"]) == ["a"] and cached_files(cache) == []
    fill("b")
    assert hash_arrays(state) == hashes(a.digests)


def test_tensors_that_were_streamed_on_a_tiny_budget_outlive_eviction(cache, model, monkeypatch):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", "8MiB")
    kept = dict(iter_tensors(model.url, **NUMPY))
    wait_until(lambda: mega("cache", "prune", "--to", 0)["removed"])
    assert cached_files(cache) == [] and hash_arrays(kept) == hashes(model.digests)


def test_an_open_model_that_is_removed_by_force_still_gives_its_tensors(fill):
    [a] = fill("a")
    with mega_open(a.url, "numpy") as opened:
        mega("cache", "rm", "--force", a.url)
        assert hash_arrays((name, opened.get_tensor(name)) for name in a.digests) == hashes(a.digests)


def test_a_prefetch_that_is_removed_by_force_does_not_take_back_room_that_was_given_away(
    store, publish, room_for, cache
):
    first, second, limit = publish("first"), publish("second"), room_for(1)
    with held(store, lambda path: SMALL // 4 if "first" in path else SMALL):
        process = start("prefetch", first.url, "--json")
        wait_until(lambda: sum(request.is_bulk for request in store.log) == 2)
        mega("cache", "rm", first.url, "--force")
        prefetch(second.url, "--pin")
    assert json.loads(finish(process).stdout)["error"]["kind"] == "no_space"
    assert disk_use(cache) <= limit
