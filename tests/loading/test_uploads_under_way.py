"""A model with no manifest is loaded while another tool uploads it: a load gives one version, never a mixture."""

import itertools
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import mega_loader
import pytest
from servers.times import a_day_old, clock_ahead_by
from servers.wire import INDEX, Wire, in_turn
from support.command import fails, listed, load, mega, outcome, prefetch, wait_until
from support.models import contents, hash_arrays, hashes, read_digests, shard_name, write_model
from support.uploads import Multipart, upload_by_default

SHARDS = [shard_name(number) for number in (1, 2, 3)]
OFTEN = ("--interval", "50ms")


class Version:
    """Only its shards tell it from another."""

    def __init__(self, folder, seed, size=1000):
        self.folder, self.digests = folder, write_model(folder, tensors=2, size=size, seed=seed)
        (folder / "config.json").write_text("{}")
        self.files = contents(folder)

    def put(self, site, *names):
        for name in names:
            site.put(name, self.files[name])


@pytest.fixture
def old(site, tmp_path):
    """The version that has been in the store for a day."""
    version = Version(tmp_path / "old", seed=1)
    site.upload(version.folder)
    site.script = a_day_old(site)
    return version


@pytest.fixture
def new(tmp_path):
    return Version(tmp_path / "new", seed=2)


def mixture(old, new):
    """The digests when only the first shard is replaced."""
    return old.digests | read_digests(new.folder / SHARDS[0])


def until_it_waits(background, *arguments, **env):
    """A command that has said that it is waiting, or has ended."""
    command = background(*arguments, "--json", **env)
    wait_until(lambda: command.said("waiting") or command.process.poll() is not None)
    return command


def assert_loads_at_once(source, digests, **env):
    loaded = load(source, **env)
    assert loaded["tensors"] == digests and "waiting" not in loaded["stderr"] and loaded["stats"]["seconds"] < 30
    assert not loaded["stale"]


def with_s5cmd(site, folder, endpoint):
    assert shutil.which("s5cmd"), "s5cmd is not on PATH; scripts/test installs it"
    command = ["s5cmd", "--endpoint-url", endpoint, "cp", f"{folder}/*", site.source]
    subprocess.run(command, env=os.environ | site.minio.env, check=True, stdout=subprocess.DEVNULL, timeout=120)


def throttle(bytes_a_second):
    """A script for a link that carries one request at a time."""
    link = threading.Lock()

    def script(exchange):
        with link:
            time.sleep(exchange.size / bytes_a_second)

    return script


@pytest.fixture(scope="module")
def large_versions(tmp_path_factory):
    """Their shards are large enough for boto3 to send them in parts."""
    root = tmp_path_factory.mktemp("versions")
    yield [Version(root / str(seed), seed, size=4_300_000) for seed in (1, 2)]
    shutil.rmtree(root)


@pytest.mark.sampled
@pytest.mark.parametrize("speed", ["full speed", "throttled"])
@pytest.mark.parametrize("upload", [upload_by_default, with_s5cmd], ids=["boto3", "s5cmd"])
def test_loads_during_a_replacement_never_mix(site, minio, large_versions, tmp_path, upload, speed):
    old, new = large_versions
    upload(site, old.folder, minio.env["AWS_ENDPOINT_URL"])
    site.script = a_day_old(site)
    prefetch(site.source)
    is_uploaded = threading.Event()

    def keep_loading(caches):
        """What each load gave. The last one starts after the upload."""
        found = []
        for cache in caches:
            is_last = is_uploaded.is_set()
            result = outcome(site.source, MEGA_CACHE_DIR=cache)
            if isinstance(result, dict):
                result = "old" if result == old.digests else "new" if result == new.digests else "mixed"
            found.append(result)
            if is_last:
                return found

    with Wire(minio.env["AWS_ENDPOINT_URL"]) as link, ThreadPoolExecutor() as pool:
        link.script = throttle(12_000_000)
        warm = pool.submit(keep_loading, itertools.repeat(tmp_path / "cache"))
        cold = pool.submit(keep_loading, (tmp_path / f"cold-{number}" for number in itertools.count()))
        try:
            upload(site, new.folder, link.url if speed == "throttled" else minio.env["AWS_ENDPOINT_URL"])
        finally:
            is_uploaded.set()
    for found in (warm.result(), cold.result()):
        assert set(found) <= {"old", "new", "changed"} and found[-1] == "new", found


@pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")
@pytest.mark.parametrize("age", ["a day", "a moment"])
def test_a_warm_node_keeps_its_last_whole_version_until_the_upload_is_done(site, old, new, age):
    if age == "a moment":
        site.script = None
    prefetch(site.source)
    for shard in SHARDS[:2]:
        new.put(site, shard)
        loaded, [fetched], stats = load(site.source), mega("prefetch", site.source)["models"], {}
        arrays = mega_loader.load_state_dict(site.source, framework="numpy", stats=stats)
        assert loaded["tensors"] == old.digests and contents(fetched["path"]) == old.files
        assert hash_arrays(arrays) == hashes(old.digests)
        assert outcome(site.source, MEGA_OFFLINE=1) == old.digests
        assert loaded["stale"] and fetched["stale"] and stats["stale"]
    new.put(site, SHARDS[2])
    assert_loads_at_once(site.source, new.digests)


@pytest.mark.parametrize("named", ["", INDEX], ids=["folder", "index"])
def test_a_cold_node_waits_and_says_so_and_then_loads_the_new_version(site, old, new, background, named):
    new.put(site, SHARDS[0])
    loading = until_it_waits(background, "load", site.source + named, "--digest")
    new.put(site, *SHARDS[1:])
    loaded = loading.report()
    assert loaded["tensors"] == new.digests and loading.said("waiting") and not loaded["stale"]


@pytest.mark.parametrize("flags", [["--pin"], ["--to", "copy"], ["--no-stale"]], ids=["pin", "to", "no-stale"])
def test_a_prefetch_that_needs_the_latest_version_waits_though_it_has_an_earlier(site, old, new, background, flags):
    prefetch(site.source)
    new.put(site, SHARDS[0])
    fetching = until_it_waits(background, "prefetch", site.source, *flags)
    new.put(site, *SHARDS[1:])
    assert contents(fetching.report()["models"][0]["path"]) == new.files


def test_a_conversion_waits_though_it_has_an_earlier_version(site, old, new, background, tmp_path):
    prefetch(site.source)
    new.put(site, SHARDS[0])
    converting = until_it_waits(background, "convert", site.source, "out", "--format", "safetensors")
    new.put(site, *SHARDS[1:])
    assert "error" not in converting.report() and read_digests(tmp_path / "out") == new.digests


def test_a_folder_that_never_stands_still_fails_as_changed_and_leaves_no_mixture(site, old, new):
    def write_again(exchange):
        if exchange.action == "list":
            new.put(site, SHARDS[0])

    site.script = in_turn(write_again, site.script)
    began = time.monotonic()
    assert site.source in fails("changed", "load", site.source, MEGA_SETTLE_TIME=3, MEGA_RETRY_TIMEOUT=1)
    assert 3 < time.monotonic() - began < 7.5
    assert outcome(site.source, MEGA_OFFLINE=1) == "offline"


def test_a_half_replaced_folder_that_has_stood_still_is_an_ordinary_version(site, old, new, tmp_path):
    prefetch(site.source)
    new.put(site, SHARDS[0])
    began = time.monotonic()
    cold = load(site.source, MEGA_SETTLE_TIME=3, MEGA_CACHE_DIR=tmp_path / "cold")
    # The store's times have whole seconds.
    assert cold["tensors"] == mixture(old, new) and time.monotonic() - began > 1.9 and not cold["stale"]
    time.sleep(1)
    for cache in ("cache", "another"):
        assert_loads_at_once(site.source, mixture(old, new), MEGA_SETTLE_TIME=3, MEGA_CACHE_DIR=tmp_path / cache)


def test_a_shard_that_was_replaced_long_ago_causes_no_wait(site, old, new):
    prefetch(site.source)
    new.put(site, SHARDS[0])
    site.script = in_turn(site.script, a_day_old(site))
    assert_loads_at_once(site.source, mixture(old, new))


def test_a_settle_time_of_zero_turns_waiting_off(site, old, new, tmp_path):
    prefetch(site.source)
    new.put(site, SHARDS[0])
    for cache in ("cache", "cold"):
        assert_loads_at_once(site.source, mixture(old, new), MEGA_SETTLE_TIME=0, MEGA_CACHE_DIR=tmp_path / cache)


def test_a_model_that_was_just_uploaded_whole_loads_at_once(site, old, new, tmp_path):
    prefetch(site.source)
    site.upload(new.folder)
    for cache in ("cache", "cold"):
        assert_loads_at_once(site.source, new.digests, MEGA_CACHE_DIR=tmp_path / cache)


def test_a_new_companion_beside_old_shards_causes_no_wait(site, old, tmp_path):
    prefetch(site.source)
    site.put("config.json", b'{"edited": true}')
    for cache in ("cache", "cold"):
        assert_loads_at_once(site.source, old.digests, MEGA_CACHE_DIR=tmp_path / cache)


def test_a_push_of_one_shard_causes_no_wait(site, old, new, tmp_path):
    mega("push", old.folder, site.source)
    site.script = a_day_old(site)
    prefetch(site.source)
    shutil.copy(new.folder / SHARDS[0], old.folder)
    mega("push", old.folder, site.source, **site.minio.env)
    for cache in ("cache", "cold"):
        assert_loads_at_once(site.source, mixture(old, new), MEGA_CACHE_DIR=tmp_path / cache)


@pytest.mark.parametrize("begun", ["a moment ago", "a day ago"])
def test_a_multipart_upload_that_is_making_progress_is_waited_for(site, old, new, background, begun):
    """The shards are of one age, so only the upload gives away that two of them are new."""
    new.put(site, *SHARDS[:2])
    site.script = a_day_old(site)
    upload = Multipart(site, SHARDS[2])
    if begun == "a day ago":
        site.script = a_day_old(site)
    upload.add(new.files[SHARDS[2]])
    loading = until_it_waits(background, "load", site.source, "--digest")
    # Written again first, or the last shard would be a day younger than they are.
    new.put(site, *SHARDS[:2])
    upload.complete()
    assert loading.report()["tensors"] == new.digests


def test_an_inspect_between_two_shards_does_not_let_a_later_load_mix_them(site, old, new, background):
    new.put(site, *SHARDS[:2])
    site.script = a_day_old(site)
    mega("inspect", site.source)
    upload = Multipart(site, SHARDS[2])
    upload.add(new.files[SHARDS[2]])
    loading = until_it_waits(background, "load", site.source, "--digest")
    new.put(site, *SHARDS[:2])
    upload.complete()
    assert loading.report()["tensors"] == new.digests


@pytest.mark.parametrize("case", ["abandoned", "to another file", "may not be listed"])
def test_other_multipart_uploads_cause_no_wait(site, old, new, case):
    upload = Multipart(site, "optimizer.pt" if case == "to another file" else SHARDS[0])
    upload.add(new.files[SHARDS[0]])
    if case == "abandoned":
        site.script = a_day_old(site)
    if case == "may not be listed":
        site.script = lambda exchange: exchange.action == "list uploads" and exchange.refuse(403, "AccessDenied")
    assert_loads_at_once(site.source, old.digests)
    site.reset()
    load(site.source)
    assert [exchange.action for exchange in site.log] == ["list"]
    upload.abort()


def test_a_store_whose_clock_is_behind_does_not_look_still(site, old, new, background):
    site.script = in_turn(site.script, clock_ahead_by(timedelta(minutes=-10)))
    new.put(site, SHARDS[0])
    loading = until_it_waits(background, "load", site.source, "--digest")
    new.put(site, *SHARDS[1:])
    assert loading.report()["tensors"] == new.digests


def test_a_store_whose_clock_is_ahead_settles_all_the_same(site, old, new):
    site.script = in_turn(site.script, clock_ahead_by(timedelta(minutes=10)))
    new.put(site, SHARDS[0])
    time.sleep(3)
    assert_loads_at_once(site.source, mixture(old, new), MEGA_SETTLE_TIME=2)


def wait_for_listings(watcher, site, count):
    before = len(site.seen("list"))
    watcher.wait(lambda: len(site.seen("list")) >= before + count)


def test_a_watch_neither_pins_nor_reports_a_mixture(site, old, new, watch):
    watcher = watch(site.source, "--pin", *OFTEN)
    [first] = watcher.folders(1)
    new.put(site, SHARDS[0])
    wait_for_listings(watcher, site, 4)
    mega("cache", "prune")
    assert outcome(site.source, MEGA_OFFLINE=1) == old.digests and contents(first) == old.files
    assert watcher.folders(1) == [first] and watcher.is_ready()
    assert [model["cached"] == model["size"] for model in listed() if model["pinned"]] == [True]

    new.put(site, *SHARDS[1:])
    assert [contents(folder) for folder in watcher.folders(2)] == [old.files, new.files]
    watcher.wait(lambda: [model["old"] for model in listed() if model["pinned"]] == [False])


def test_a_cold_watch_is_not_ready_until_the_upload_is_done(site, old, new, watch):
    new.put(site, SHARDS[0])
    watcher = watch(site.source, "--pin", *OFTEN)
    wait_for_listings(watcher, site, 3)
    assert not watcher.out and not watcher.is_ready() and not any(model["pinned"] for model in listed())
    new.put(site, *SHARDS[1:])
    assert contents(watcher.folders(1)[0]) == new.files
    watcher.wait(watcher.is_ready)


UNNUMBERED = dict(zip(["embeddings.safetensors", "layers.safetensors", "output.safetensors"], SHARDS, strict=True))


def test_unnumbered_shards_with_no_index_yet_are_waited_for(site, new, background):
    *first, last = UNNUMBERED
    for name in first:
        site.put(name, new.files[UNNUMBERED[name]])
    loading = until_it_waits(background, "load", site.source, "--digest")
    site.put(last, new.files[UNNUMBERED[last]])
    weight_map = {tensor: name for name, shard in UNNUMBERED.items() for tensor in read_digests(new.folder / shard)}
    site.put(INDEX, json.dumps({"metadata": {}, "weight_map": weight_map}).encode())
    assert loading.report()["tensors"] == new.digests


def test_numbered_shards_need_no_index_and_no_wait(site, new):
    for shard in SHARDS:
        site.put(shard, new.files[shard])
    assert_loads_at_once(site.source, new.digests)


def test_unnumbered_shards_that_have_stood_still_need_no_index(site, new):
    for name, shard in UNNUMBERED.items():
        site.put(name, new.files[shard])
    site.script = a_day_old(site)
    assert_loads_at_once(site.source, new.digests)


def test_a_single_file_that_was_just_uploaded_loads_at_once(site, new):
    site.put("model.safetensors", new.files[SHARDS[0]])
    assert_loads_at_once(site.source, read_digests(new.folder / SHARDS[0]))
