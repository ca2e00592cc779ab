"""Pins change only when what was asked for has succeeded."""

from pathlib import Path

import pytest
from support.command import fails, listed, load, mega, names, prefetch, warnings
from support.models import SMALL

REPLACE = ("--pin", "--unpin-others")
TYPO = "s3://models/typo/"


def pinned():
    return sorted(names(model for model in listed() if model["pinned"]))


def pin_files(cache):
    return {path.name: path.read_text() for path in cache.glob("v1/pins/*")}


@pytest.fixture
def old(publish):
    model = publish("old")
    prefetch(model.url, "--pin")
    return model


@pytest.mark.parametrize("is_full", [False, True], ids=["with room", "full"])
@pytest.mark.parametrize("sources", [[TYPO], [TYPO, "s3://models/a/"], ["s3://models/a/", TYPO]], ids=" ".join)
def test_a_typo_among_the_sources_changes_no_pin(cache, old, publish, room_for, sources, is_full):
    publish("a")
    room_for(1 if is_full else 3)
    before = pin_files(cache)
    fails("not_found", "prefetch", *sources, *REPLACE)
    assert pin_files(cache) == before and load(old.url, MEGA_OFFLINE=1)["tensors"] == old.digests


def test_an_outage_changes_no_pin_though_the_model_is_cached(store, old, publish):
    url = publish("a").url
    prefetch(url)
    store.set(down=True)
    fails("unreachable", "prefetch", url, *REPLACE, MEGA_RETRY_TIMEOUT=0.1)
    assert pinned() == ["old"]
    mega("prefetch", url, *REPLACE, MEGA_OFFLINE=1)
    assert pinned() == ["a"]


def test_pinned_models_give_way_last_and_only_as_needed(store, old, publish, room_for):
    room_for(2)
    prefetch(publish("newer").url, "--pin")
    a = publish("a")
    store.script = lambda handler: handler.asked.is_bulk and handler.refuse(403, "AccessDenied")
    fails("access_denied", "prefetch", a.url, *REPLACE)
    assert "newer" in pinned() and "a" not in pinned()
    store.script = None
    mega("prefetch", a.url, *REPLACE)
    assert pinned() == ["a"] and sorted(names(listed())) == ["a", "newer"]


def test_a_cache_that_is_full_of_the_old_model_takes_the_new(old, publish, room_for):
    room_for(1)
    [warning] = warnings(mega("prefetch", publish("a").url, *REPLACE))
    assert "evicted" in warning and names(listed()) == pinned() == ["a"]


@pytest.mark.parametrize("sizes", [[SMALL], [SMALL // 4, SMALL // 4]], ids=["one too large", "too many"])
def test_nothing_is_evicted_for_a_list_that_cannot_fit(old, publish, room_for, sizes):
    room_for(1)
    sources = [publish(f"new{number}", size=size).url for number, size in enumerate(sizes)]
    assert "MEGA_CACHE_LIMIT" in fails("no_space", "prefetch", *sources, *REPLACE)
    assert pinned() == ["old"] and load(old.url, MEGA_OFFLINE=1)["tensors"] == old.digests


def test_a_watch_evicts_no_pinned_model_while_a_listed_source_is_missing(old, publish, room_for, watch):
    room_for(1)
    url = publish("a").url
    Path("list").write_text(f"{url}\n{TYPO}")
    watcher = watch("--list", "list", *REPLACE, "--interval", "50ms")
    watcher.wait(lambda: watcher.said("no room") >= 3 and watcher.said("typo") >= 3)
    assert pinned() == ["old"]
    Path("list").write_text(url)
    watcher.folders(1)
    assert pinned() == ["a"]


def test_a_pin_on_an_old_version_keeps_it_alone_until_the_source_is_pinned(cache, old, publish):
    prefetch(publish("old").url, "--pin")
    first = listed()[1]["version"]
    mega("cache", "pin", first)
    assert [model["pinned"] for model in listed()] == [False, True]
    mega("cache", "pin", old.url)
    assert [model["pinned"] for model in listed()] == [True, False]
    mega("cache", "pin", first)
    mega("cache", "rm", "--force", first)
    assert pin_files(cache) == {} and len(listed()) == 1


def test_an_empty_list_is_warned_of(old):
    Path("list").write_text("# none yet\n")
    [warning] = warnings(mega("prefetch", "--list", "list"))
    assert "`list` names no models" in warning and pinned() == ["old"]
