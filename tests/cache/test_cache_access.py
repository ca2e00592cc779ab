"""Who can read a cache: its owner and group, and others only if it is public."""

import functools
import json
import os
import re
import subprocess

import pytest
from support.command import ROOT, STREAMED, fails, listed, load, mega, names, prefetch, run, warnings
from support.models import cached_files, contents, snapshot
from support.users import ANN, BOB, EVE, GROUP, can_read

PUBLIC = {"MEGA_CACHE_PUBLIC": 1}
STAFF = 47010


def with_umask(mask):
    return {"launch": functools.partial(subprocess.Popen, umask=mask)}


def readable_by(settings, cache):
    return [path for path in cache.rglob("*") if path.is_file() and can_read(settings, path)]


def test_a_folder_from_mkdir_does_not_publish_what_is_loaded(shared, user, publish):
    os.chown(shared, ANN, GROUP)
    os.chmod(shared, 0o755)
    # Ann's own group, which her files would get, is not the cache's.
    ann, a = user(ANN, umask=0), publish("a")
    assert load(publish("b").url, **ann)["stderr"] == ""
    done = mega("prefetch", a.url, "--pin", **ann)
    assert readable_by(user(EVE, groups=[ANN]), shared) == []
    assert can_read(user(BOB), f"{done['models'][0]['path']}/config.json")
    loaded = load(a.url, **user(EVE, groups=[]))
    assert loaded["tensors"] == a.digests and STREAMED in loaded["stderr"]


@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=oct)
def test_a_writer_outside_the_folder_s_group_does_not_share_with_its_own(shared, user, publish, mode):
    os.chmod(shared, mode)
    prefetch(publish("a").url, **user(ANN, groups=[], umask=0))
    assert readable_by(user(EVE, groups=[ANN]), shared) == []


@pytest.mark.parametrize("is_new", [True, False], ids=["created by mega", "made for a group"])
def test_a_public_cache_serves_others_whatever_the_umask(shared, user, publish, monkeypatch, is_new):
    shared.chmod(0o2775)
    if is_new:
        monkeypatch.setenv("MEGA_CACHE_DIR", str(shared / "new"))
    a, eve = publish("a"), user(EVE, groups=[])
    done = mega("prefetch", a.url, **PUBLIC, **user(ANN))
    before, loaded = snapshot(shared), load(a.url, **eve)
    assert done["stderr"] == "" and can_read(eve, f"{done['models'][0]['path']}/{a.shard(1).name}")
    assert loaded["tensors"] == a.digests and loaded["stats"]["bytes_fetched"] == 0
    assert names(listed(**eve)) == ["a"] and snapshot(shared) == before


def test_a_cache_that_becomes_public_opens_new_files_and_says_how_to_open_the_rest(shared, user, publish):
    shared.chmod(0o2775)
    a, b, ann, eve = publish("a"), publish("b"), user(ANN), user(EVE, groups=[])
    earlier = prefetch(a.url, **ann) / a.shard(1).name
    later = prefetch(b.url, **PUBLIC, **ann) / b.shard(1).name
    assert can_read(eve, later) and not can_read(eve, earlier)
    [warning] = warnings(mega("prefetch", a.url, **PUBLIC, **ann))
    subprocess.run(re.search("`(chmod .*?)`", warning)[1].split(), check=True)
    assert can_read(eve, earlier) and mega("prefetch", a.url, **ann)["stderr"] == ""


def test_the_setting_is_named_once_where_others_can_enter(cache, publish, watch):
    cache.mkdir()
    cache.chmod(0o755)
    a, b = publish("a"), publish("b")
    for command in (["prefetch", a.url, b.url], ["run", a.url, "--", "true"]):
        [warning] = run(*command).stderr.splitlines()
        assert "MEGA_CACHE_PUBLIC=1" in warning
    watcher = watch(a.url, b.url, publish("c").url, "--interval", "50ms")
    watcher.folders(3)
    assert watcher.said("MEGA_CACHE_PUBLIC") == 1
    assert mega("prefetch", a.folder)["stderr"] == mega("prefetch", a.url, "--to", "copy")["stderr"] == ""
    cache.chmod(0o750)
    assert mega("prefetch", a.url)["stderr"] == ""


def test_the_setting_comes_from_a_named_file_and_must_be_a_switch(cache, publish, tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"cache_public": True}))
    url = publish("a").url
    assert "MEGA_CACHE_PUBLIC" in fails("invalid_argument", "prefetch", url, MEGA_CACHE_PUBLIC="everyone")
    assert (prefetch(url, MEGATENSORS_CONFIG="settings.json") / "config.json").stat().st_mode & 0o777 == 0o444


@pytest.mark.parametrize("mask", [0o022, 0o077], ids=oct)
def test_a_copy_follows_the_umask(publish, mask):
    copy = prefetch(publish("a").url, "--to", "copy", **with_umask(mask))
    assert {path.stat().st_mode & 0o777 for path in copy.iterdir()} == {0o666 & ~mask}


def test_the_manual_s_recipe_shares_a_cache_and_keeps_sealed_files_read_only(shared, user, publish, _public):
    ann, bob = user(ANN, groups=[GROUP, STAFF]), user(BOB, groups=[GROUP, STAFF])
    a, b = publish("a"), publish("b")
    ann["MEGA_CACHE_DIR"] = bob["MEGA_CACHE_DIR"] = private = shared / "private"
    shard = prefetch(a.url, **ann) / a.shard(1).name
    load(b.url, "--include", "layers.1.*", **ann)
    loaded = load(a.url, **bob)
    assert loaded["tensors"] == a.digests and STREAMED in loaded["stderr"] and not can_read(bob, shard)

    [recipe] = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/cache.md").read_text(), re.DOTALL)
    env = {"PATH": f"{_public}:/usr/bin:/bin", "GROUP": str(STAFF), "MEGA_CACHE_DIR": str(private)}
    assert ann["launch"](["sh", "-ec", recipe], executable="sh", env=env).wait() == 0

    assert not [path for path in private.glob("v1/sealed/*/data") if path.stat().st_mode & 0o222]
    assert can_read(bob, shard) and not can_read(user(EVE), shard)
    assert load(a.url, **bob)["stats"]["bytes_fetched"] == 0
    assert contents(prefetch(b.url, **bob)) == contents(b.folder) and load(b.url, **ann)["stats"]["bytes_fetched"] == 0
    assert len(mega("cache", "prune", "--to", 0, **bob)["removed"]) == 2 and cached_files(private) == []
