"""Where a cache can live, who may use it, and local sources that go through it."""

import functools
import json
import os
import shutil
import subprocess

import mega_loader
import pytest
from support.command import STREAMED, fails, listed, load, mega, names, prefetch, result, run, start_load
from support.models import (
    SMALL,
    cached_files,
    contents,
    disk_use,
    flip_byte,
    forbid_writes,
    hash_arrays,
    hashes,
    read_digests,
    snapshot,
    write_model,
)
from support.users import ANN, BOB, GROUP, can_read

LOCAL = "--cache-local"


def below(folder):
    return [path for path in folder.rglob("*") if not path.is_symlink()]


def is_warm(model, **env):
    loaded = load(model.url, **env)
    assert loaded["tensors"] == model.digests
    return loaded["stats"]["bytes_fetched"] == 0


@pytest.mark.parametrize("mode", [None, 0o700, 0o750, 0o755], ids=["created", "700", "750", "755"])
def test_nothing_in_the_cache_has_more_permissions_than_its_folder(cache, publish, mode):
    if mode:
        cache.mkdir()
        cache.chmod(mode)
    careless, a = {"launch": functools.partial(subprocess.Popen, umask=0)}, publish("a")
    mega("manifest", a.folder)
    prefetch(a.url, "--pin", **careless)
    load(publish("b").url, **careless)
    mode = mode or 0o700
    assert cache.stat().st_mode & 0o777 == mode
    assert [path for path in below(cache) if path.stat().st_mode & 0o777 & ~mode] == []


def test_two_users_of_a_group_read_fill_and_evict(shared, user, publish, room_for):
    limit, ann, bob, (a, b, c, d) = room_for(2), user(ANN), user(BOB), map(publish, "abcd")
    folder = prefetch(a.url, **ann)
    assert is_warm(a, **bob) and prefetch(a.url, **bob) == folder and can_read(bob, folder / a.shard(1).name)
    load(b.url, "--include", "layers.1.*", **ann)
    assert mega("prefetch", b.url, **bob)["stats"]["bytes_fetched"] < 0.6 * SMALL and is_warm(b, **ann)
    assert is_warm(a, **bob) and names(listed(**ann)) == ["a", "b"]
    assert load(c.url, **ann)["stderr"] == "" and names(listed(**bob)) == ["c", "a"]
    assert load(d.url, **bob)["stderr"] == "" and names(listed(**ann)) == ["d", "c"]
    assert not folder.exists() and disk_use(shared) <= limit
    counts = mega("cache", "metrics", **ann)
    assert [counts[f"mega_cache_{name}_total"] for name in ("hits", "misses", "evictions")] == [4, 5, 2]
    assert all(path.stat().st_gid == GROUP and not path.stat().st_mode & 0o007 for path in below(shared))


def test_users_of_a_group_mend_pin_and_remove_each_others_models(shared, user, publish):
    ann, bob, a = user(ANN), user(BOB), publish("a")
    folder = prefetch(a.url, "--pin", **ann)
    flip_byte(folder / a.shard(1).name, 100_000)
    assert [item["repaired"] for item in mega("cache", "verify", "--repair", **bob)["damaged"]] == [True]
    assert contents(folder) == contents(a.folder) and can_read(ann, folder / a.shard(1).name) and is_warm(a, **ann)
    fails("conflict", "cache", "rm", a.url, **bob)
    mega("cache", "unpin", a.url, **bob)
    with mega_loader.mega_open(a.url, "numpy"):
        assert mega("cache", "prune", "--to", 0, **bob)["removed"] == []
    assert names(mega("cache", "rm", a.url, **bob)["removed"]) == ["a"] and disk_use(shared) < 100_000


def test_users_of_a_group_share_one_fetch(store, shared, user, publish):
    a = publish("a")
    store.set(latency_ms=20)
    loads = [start_load(a.url, **user(number)) for number in (ANN, BOB, ANN, BOB)]
    assert [(done["tensors"], done["stderr"]) for done in map(result, loads)] == [(a.digests, "")] * 4
    assert store.moved < 1.1 * a.size


@pytest.fixture(params=["a user without write permission", "a read-only mount"])
def frozen(request, cache, publish):
    """A cache with `a` prefetched and `b` loaded, the settings of a reader that cannot write to it, and the models."""
    models, reader = [publish(name) for name in "abc"], {}
    if "user" in request.param and os.geteuid() == 0:
        cache, reader = request.getfixturevalue("shared"), request.getfixturevalue("user")(ANN)
    prefetch(models[0].url, **reader)
    load(models[1].url, **reader)
    if "user" in request.param:
        forbid_writes(cache)
    else:
        mounts = request.getfixturevalue("mounts")
        mounts.mount("none", cache, "bind,ro", source=cache)
        reader = {"launch": mounts.launch}
    before = snapshot(cache)
    yield reader, *models
    assert snapshot(cache) == before


def test_a_read_only_cache_serves_what_it_has_without_the_store(store, frozen):
    reader, a, b, _ = frozen
    store.set(down=True)
    store.reset()
    offline = reader | {"MEGA_OFFLINE": 1}
    assert is_warm(a, **offline) and is_warm(b, **offline) and load(a.url, **offline)["stderr"] == ""
    assert load(a.url, "--backend", "mmap", **offline)["tensors"] == a.digests
    assert contents(prefetch(a.url, **offline)) == contents(a.folder)
    assert names(listed(**reader)) == ["b", "a"] and mega("cache", "verify", **reader)["damaged"] == []
    assert mega("cache", "metrics", **reader)["mega_cache_misses_total"] == 2 and not store.log


def test_a_read_only_cache_is_streamed_past_and_cannot_be_changed(frozen):
    reader, a, _, c = frozen
    assert is_warm(a, MEGA_CACHE_LIMIT="1kB", **reader)
    loaded = load(c.url, **reader)
    assert loaded["tensors"] == c.digests and loaded["stderr"].count(STREAMED) == 1
    for command in (["prefetch", c.url], ["cache", "rm", a.url], ["cache", "pin", a.url], ["cache", "prune", "--to=0"]):
        assert json.loads(run(*command, "--json", **reader).stdout)["error"]["kind"] in ("io", "access_denied")


def test_a_cache_works_on_tmpfs(cache, mounts, publish, room_for):
    mounts.mount("tmpfs", cache, "mode=700")
    limit, there, a, b = room_for(1), {"launch": mounts.launch}, publish("a"), publish("b")
    assert not is_warm(a, **there) and is_warm(a, **there)
    folder = mounts.inside(prefetch(b.url, **there))
    flip_byte(folder / b.shard(2).name, 100_000)
    assert not is_warm(b, **there) and contents(folder) == contents(b.folder)
    assert names(listed(**there)) == ["b"] and shutil.disk_usage(mounts.inside(cache)).used <= limit


@pytest.fixture(params=[prefetch, load], ids=["prefetched", "loaded"])
def image(request, cache, tmp_path, mounts, publish):
    """Mounts the cache as an overlay whose lower layer has `a` and `b`. Gives the settings to use it, and those."""
    models = [publish(name) for name in "ab"]
    for model in models:
        request.param(model.url)
    cache.rename(tmp_path / "lower")
    for name in ("upper", "work"):
        (tmp_path / name).mkdir(mode=0o700)
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    mounts.mount("overlay", cache, f"{layers},userxattr")
    return {"launch": mounts.launch}, *models


def test_a_cache_in_an_image_is_read_and_sealed(store, image, mounts):
    there, a, b = image
    assert is_warm(a, MEGA_OFFLINE=1, **there) and is_warm(b, **there)
    store.reset()
    folder = mounts.inside(prefetch(a.url, **there))
    assert contents(folder) == contents(a.folder) and store.moved < 1000
    assert load(a.url, "--backend", "mmap", **there)["tensors"] == a.digests


def test_damage_in_an_image_is_repaired_once(image, mounts, tmp_path):
    there, a, _ = image
    for path in cached_files(tmp_path / "lower", SMALL // 4):
        flip_byte(path, 100_000)
    assert not is_warm(a, **there) and is_warm(a, **there)
    assert contents(mounts.inside(prefetch(a.url, **there))) == contents(a.folder)
    assert [item["repaired"] for item in mega("cache", "verify", "--repair", **there)["damaged"]] == [True, True]
    assert mega("cache", "verify", **there)["damaged"] == []


def test_a_cache_in_an_image_is_added_to_and_evicted_from(cache, image, mounts, publish, room_for):
    (there, a, b), limit, c = image, room_for(2), publish("c")
    assert contents(mounts.inside(prefetch(c.url, **there))) == contents(c.folder)
    assert names(listed(**there)) == ["c", "b"] and disk_use(mounts.inside(cache)) <= limit
    assert not is_warm(a, **there) and is_warm(a, **there) and is_warm(c, **there)
    assert not is_warm(b, **there) and len(mega("cache", "prune", "--to", 0, **there)["removed"]) == 2
    assert disk_use(mounts.inside(cache)) < 100_000


@pytest.mark.parametrize("image", [prefetch], indirect=True)
def test_using_a_prefetched_image_copies_no_weights_into_the_container(image, tmp_path):
    there, a, _ = image
    assert is_warm(a, **there)
    prefetch(a.url, "--pin", **there)
    assert disk_use(tmp_path / "upper") < SMALL / 10


@pytest.fixture
def local(tmp_path):
    """A folder with a model of two shards, and its digests."""
    return tmp_path / "mount", write_model(tmp_path / "mount", 2, 2, SMALL // 4)


def fetched(source, digests, *arguments, **env):
    loaded = load(source, LOCAL, *arguments, **env)
    assert loaded["tensors"] == digests
    return loaded["stats"]["bytes_fetched"]


def test_a_local_source_is_cached_only_when_asked(cache, local):
    folder, digests = local
    assert load(folder)["tensors"] == digests and prefetch(folder) == folder and cached_files(cache) == []
    assert mega("inspect", folder, LOCAL)["stats"]["bytes_fetched"] < SMALL / 10
    assert SMALL < fetched(folder, digests) < 1.1 * SMALL
    assert [fetched(source, digests) for source in (folder, "mount", "./mount/", folder.as_uri())] == [0] * 4
    copy = prefetch(folder, LOCAL)
    assert copy.is_relative_to(cache) and contents(copy) == contents(folder)
    assert copy.joinpath("config.json").stat().st_ino != folder.joinpath("config.json").stat().st_ino
    assert names(listed()) == ["mount"] and names(mega("cache", "rm", "mount")["removed"]) == ["mount"]
    assert read_digests(folder) == digests and cached_files(cache) == []


@pytest.mark.parametrize("how", ["variable", "file", "keyword"])
def test_local_caching_comes_from_any_kind_of_setting(cache, local, tmp_path, monkeypatch, how):
    folder, digests = local
    (tmp_path / "megatensors.json").write_text(json.dumps({"cache_local": how == "file"}))
    monkeypatch.setenv("MEGATENSORS_CONFIG", "megatensors.json")
    monkeypatch.setenv("MEGA_CACHE_LOCAL", "1" if how == "variable" else "")
    keywords = {"cache_local": True} if how == "keyword" else {}
    assert mega_loader.prefetch(folder, cache_local=False) == folder
    assert hash_arrays(mega_loader.load_state_dict(folder, framework="numpy", **keywords)) == hashes(digests)
    assert fetched(folder, digests) == 0 and mega_loader.prefetch(folder, **keywords).is_relative_to(cache)


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model-00002-of-00002.safetensors"])
def test_a_named_local_file_is_cached(local, name):
    path = local[0] / name
    digests = load(path)["tensors"]
    assert fetched(path, digests) > 0 and fetched(path, digests) == 0
    assert (prefetch(path, LOCAL) / name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["a b#c?d=%20e&f+g", "модель:1", "back\\slash"])
def test_odd_local_names_are_cached(local, name):
    folder, digests = local[0].rename(local[0].with_name(name)), local[1]
    assert fetched(folder, digests) > 0 and fetched(folder, digests) == 0
    path = min(folder.glob("*.safetensors")).rename(folder / "50% #1?.safetensors")
    assert fetched(path, read_digests(path)) > 0
    assert len(mega("cache", "rm", *(model["source"] for model in listed()))["removed"]) == 2


def test_local_links_are_followed_to_what_they_name_now(local, tmp_path):
    (folder, digests), links, current = local, tmp_path / "snapshot", tmp_path / "current"
    links.mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(f"../mount/{path.name}")
    (links / "dangling.txt").symlink_to("nowhere")
    current.symlink_to("snapshot")
    assert fetched(current, digests) > 0 and fetched(current, digests) == 0
    assert contents(prefetch(current, LOCAL)) == contents(folder)
    fetched(current, write_model(folder, 2, 2, SMALL // 4, seed=1))
    current.unlink()
    current.symlink_to("next")
    fetched(current, write_model(tmp_path / "next", 2, 2, SMALL // 4, seed=2))


def test_a_local_edit_that_keeps_size_and_time_is_seen(local):
    folder, digests = local
    fetched(folder, digests)
    flip_byte(min(folder.glob("*.safetensors")), 100_000)
    assert SMALL / 2 < fetched(folder, read_digests(folder), MEGA_SETTLE_TIME=0) < 0.6 * SMALL
    assert [model["old"] for model in listed()] == [False, True]


def test_a_local_manifest_is_checked_on_the_way_in(cache, local):
    folder, digests = local
    mega("manifest", folder)
    assert load(folder, LOCAL)["verified"] and fetched(folder, digests) == 0
    flip_byte(min(folder.glob("*.safetensors")), 100_000)
    fails("corrupt", "load", folder, LOCAL, MEGA_CACHE_DIR=cache.with_name("cold"), MEGA_RETRY_TIMEOUT=0.3)


def test_a_local_source_loads_offline_when_its_mount_is_gone(local):
    folder, digests = local
    fails("offline", "load", folder, LOCAL, MEGA_OFFLINE=1)
    copy = prefetch(folder, LOCAL)
    shutil.rmtree(folder)
    assert fetched(folder, digests, MEGA_OFFLINE=1) == 0 and prefetch(folder, LOCAL, MEGA_OFFLINE=1) == copy
    assert str(folder) in fails("not_found", "load", folder, LOCAL)


def test_a_local_source_is_evicted_and_streamed_like_any_other(cache, local, publish, room_for):
    (folder, digests), limit = local, room_for(1)
    assert STREAMED in load(folder, LOCAL, MEGA_CACHE_LIMIT="500kB")["stderr"]
    fetched(folder, digests)
    prefetch(publish("a").url)
    assert names(listed()) == ["a"] and disk_use(cache) <= limit and read_digests(folder) == digests


def test_missing_local_paths_are_named(local):
    folder, _ = local
    for path in (folder / "absent", folder / "absent.safetensors"):
        assert path.name in fails("not_found", "load", path, LOCAL)
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in fails("not_found", "load", folder, LOCAL)


def test_a_local_pipe_is_never_waited_for(local):
    folder, _ = local
    expected = contents(folder)
    os.mkfifo(folder / "tokenizer.json")
    assert contents(prefetch(folder, LOCAL)) == expected
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    os.mkfifo(shard)
    for source in (folder, shard):
        error = json.loads(run("load", source, LOCAL, "--json").stdout)["error"]
        assert shard.name in error["message"] and error["kind"] != "unreachable"
