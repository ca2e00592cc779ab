"""`mega cache`, `mega_loader.cache`, and the bandwidth cap of a prefetch."""

import json
import os
import re
import time

import mega_loader
import pytest
from servers.stores import published
from support.command import fails, finish, listed, load, mega, names, prefetch, run, start, wait_until
from support.models import BLOCK, SMALL, cached_files, contents, disk_use, flip_byte, snapshot

COUNTERS = ["hits", "misses", "read_bytes", "fetched_bytes", "evictions", "evicted_bytes", "repairs"]
GAUGES = ["used_bytes", "limit_bytes", "pinned_bytes", "models"]
# More than the tables, notes and folders of one small model take.
METADATA = 200_000


def text(*arguments, **env):
    done = run("cache", *arguments, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def report(*arguments, **env):
    """The JSON alone."""
    return json.loads(text(*arguments, "--json", **env))


def bytes_in(model, companions):
    return sum(path.stat().st_size for path in model.folder.iterdir() if companions or path.name != "config.json")


@pytest.fixture
def mixed(publish):
    """From the most recent: half of `part`, `new` and an old version of it, `pinned` and `plain`."""
    prefetch(publish("plain").url)
    prefetch(publish("pinned").url, "--pin")
    for _ in range(2):
        load(publish("new").url)
    load(publish("part").url, "--include", "layers.1.*")
    return listed()


def test_a_cache_that_does_not_exist_is_empty_and_is_not_created(cache):
    assert text("dir") == f"{cache}\n" and report("dir") == {"path": str(cache)}
    assert report("ls", MEGA_CACHE_LIMIT="50MB") == {"path": str(cache), "used": 0, "limit": 50_000_000, "models": []}
    assert str(cache) in text("ls")
    assert report("prune") == {"removed": [], "freed": 0}
    assert report("verify")["damaged"] == [] and metrics()["models"] == 0
    assert not cache.exists()


def test_ls_describes_each_model(cache, publish, room_for):
    limit, a, b, before = room_for(3), publish("a"), publish("b"), int(time.time())
    load(a.url)
    prefetch(b.url, "--pin")
    found = report("ls")
    assert (found["path"], found["limit"]) == (str(cache), limit)
    assert found["used"] == pytest.approx(disk_use(cache), rel=0.01)
    for entry, model, pinned in zip(found["models"], (b, a), (True, False), strict=True):
        assert before <= entry.pop("last_used") <= time.time() and re.fullmatch("[0-9a-f]{8,}", entry.pop("version"))
        size = bytes_in(model, companions=pinned)
        flags = {"pinned": pinned, "in_use": False, "old": False, "previous": False}
        assert entry == {"source": model.url, "variant": None, "size": size, "cached": size, **flags}


def test_ls_prints_a_table(cache, mixed):
    with mega_loader.mega_open("s3://models/new/", "numpy"):
        head, *rows, total = text("ls", MEGA_CACHE_LIMIT="500MB").splitlines()
        models = listed()
    assert re.split(" {2,}", head) == ["SOURCE", "VERSION", "SIZE", "CACHED", "LAST USE", "PIN", "STATE"]
    assert sorted(names(models)) == sorted(names(mixed))
    pin, state = head.index("PIN"), head.index("STATE")
    for row, model in zip(rows, models, strict=True):
        share = "(49|50)" if "part" in model["source"] else "100"
        assert re.fullmatch(rf"{model['source']} +{model['version']} +2\.0 MB +{share}%  (.* ago|.*now) *", row[:pin])
        assert row[pin:state].strip() == ("yes" if model["pinned"] else "")
        assert row[state:] == ("in use" if model["in_use"] else "old" if model["old"] else "")
    assert [sum(model[flag] for model in models) for flag in ("pinned", "in_use", "old")] == [1, 1, 1]
    assert re.fullmatch(rf"9\.\d MB used of 500\.0 MB, in {re.escape(str(cache))}", total)


def test_looking_is_not_a_use_and_no_command_asks_the_store(store, mixed):
    store.reset()
    for command in ("dir", "ls", "verify", "metrics", "prune --dry-run --to 0"):
        text(*command.split())
    assert listed() == mixed
    for command in ("pin s3://models/plain", "unpin s3://models/plain", "rm s3://models/plain", "prune"):
        assert text(*command.split())
    assert not store.log


def test_rm_takes_all_versions_of_a_source_or_one_version(cache, mixed):
    part, new, old, pinned, plain = mixed
    before = disk_use(cache)
    removed = report("rm", old["version"][:8], plain["version"])
    assert sorted(removed["removed"], key=str) == sorted([old, plain], key=str)
    assert removed["freed"] == pytest.approx(before - disk_use(cache), rel=0.01) and removed["freed"] > 2 * SMALL
    assert listed() == [part, new, pinned]
    os.utime("store/models/new/model-00001-of-00002.safetensors")
    load("s3://models/new/", MEGA_SETTLE_TIME=0)
    assert names(report("rm", "s3://models/new", "s3://models/new/")["removed"]) == ["new", "new"]
    assert listed() == [part, pinned]


@pytest.mark.parametrize("command", ["rm", "pin", "unpin", "verify"])
def test_a_model_that_is_not_cached_is_named_and_nothing_is_done(publish, command):
    a = publish("a")
    prefetch(a.url, *["--pin"] * (command == "unpin"))
    before = listed()
    for absent in ("s3://models/a-v2/", "s3://models/", "0123abcd"):
        assert absent in fails("not_found", "cache", command, a.url, absent)
    assert listed() == before


@pytest.mark.parametrize("why", ["pinned", "open"])
def test_rm_needs_force_for_a_model_that_is_pinned_or_open(cache, publish, why):
    a = publish("a")
    prefetch(a.url, *["--pin"] * (why == "pinned"))
    opened = mega_loader.mega_open(a.url if why == "open" else a.folder, "numpy")
    assert "--force" in fails("conflict", "cache", "rm", a.url) and len(listed()) == 1
    assert names(report("rm", a.url, "--force")["removed"]) == ["a"] and cached_files(cache) == []
    opened.close()
    load(a.url)
    assert [model["pinned"] for model in listed()] == [False]


def test_a_source_means_all_its_variants_unless_one_is_named(publish):
    a = publish("a", shards=1)
    (a.folder / "model.safetensors.index.json").unlink()
    a.shard(1).rename(a.folder / "model.safetensors")
    publish("b", shards=1).shard(1).rename(a.folder / "model.fp16.safetensors")
    load(a.url)
    load(a.url, "--variant", "fp16")
    assert [(model["variant"], model["old"]) for model in listed()] == [("fp16", False), (None, False)]
    assert "fp16" in text("ls")
    assert len(report("pin", a.url)["models"]) == 2
    report("unpin", a.url, "--variant", "fp16")
    fails("not_found", "cache", "rm", a.url, "--variant", "bf16")
    assert [model["variant"] for model in report("rm", a.url, "--variant", "fp16")["removed"]] == ["fp16"]
    assert [(model["variant"], model["pinned"]) for model in listed()] == [(None, True)]


@pytest.mark.parametrize("place", ["s3", "http", "hub"])
def test_a_model_is_named_as_it_was_loaded_or_as_it_is_listed(store, publish, place):
    with published(place, store, publish("a b").folder) as source:
        load(source)
        [model] = listed()
        assert report("pin", source) == report("pin", model["source"]) == {"models": [model | {"pinned": True}]}
        assert report("unpin", source) == report("unpin", model["version"]) == {"models": [model]}
        assert report("rm", model["source"])["removed"] == [model]


@pytest.mark.parametrize("place", ["s3", "http", "hub"])
def test_a_model_is_listed_once_however_it_was_used(store, publish, place):
    with published(place, store, publish("a").folder) as source:
        for command in ("inspect", "load", "prefetch", "load"):
            mega(command, source)
            assert [model["old"] for model in listed()] == [False]
        folder = prefetch(source)
        assert report("prune")["removed"] == [] and (folder / "config.json").exists()


def test_an_old_version_can_be_pinned(mixed):
    old = mixed[2]
    assert report("pin", old["version"]) == {"models": [old | {"pinned": True}]}
    assert [(names([model]), model["old"]) for model in listed() if model["pinned"]] == [
        (["new"], True),
        (["pinned"], False),
    ]
    assert sorted(names(report("prune", "--to", 0)["removed"])) == ["new", "part", "plain"]
    assert old["version"] in [model["version"] for model in listed()]


@pytest.mark.parametrize(
    ("flags", "env", "left"),
    [
        ([], {}, ["new", "pinned", "plain"]),
        (["--older-than", "30d"], {}, None),
        ([], {"MEGA_CACHE_LIMIT": "5MB"}, ["new", "pinned"]),
        (["--to", "5MB"], {"MEGA_CACHE_LIMIT": "1MB"}, ["new", "pinned"]),
        (["--to", "0"], {}, ["pinned"]),
    ],
    ids=str,
)
def test_prune_does_what_its_dry_run_says(cache, mixed, flags, env, left):
    before = disk_use(cache)
    plan = report("prune", "--dry-run", *flags, **env)
    assert listed() == mixed and disk_use(cache) == before
    done = report("prune", *flags, **env)
    assert done["removed"] == plan["removed"]
    assert sorted(done["removed"] + listed(), key=str) == sorted(mixed, key=str)
    assert plan["freed"] == pytest.approx(done["freed"], rel=0.01)
    assert done["freed"] == pytest.approx(before - disk_use(cache), rel=0.01)
    assert names(listed()) == (left or ["new", "pinned", "plain"])


def test_prune_by_age_spares_what_is_pinned_or_in_use(mixed):
    with mega_loader.mega_open("s3://models/part/", "numpy"):
        time.sleep(0.2)
        report("prune", "--older-than", "0.1s")
        assert names(listed()) == ["part", "pinned"]


@pytest.mark.parametrize(
    "arguments",
    ["", "wipe", "rm", "pin", "unpin", "ls extra", "prune --to plenty", "prune --to=-1", "prune --older-than soon"],
)
def test_wrong_arguments_are_refused(arguments):
    fails("invalid_argument", "cache", *arguments.split())


@pytest.mark.parametrize("fill", [load, prefetch])
def test_verify_finds_damage_and_repair_fetches_only_that(store, cache, model, publish, fill):
    other = publish("other")
    fill(other.url)
    fill(model.url)
    assert report("verify")["damaged"] == []
    assert report("verify")["checked"] > report("verify", other.url)["checked"] > 0
    [path] = (path for path in cached_files(cache, BLOCK) if path.read_bytes() == model.shard(2).read_bytes())
    flip_byte(path, 100_000)
    flip_byte(path, 2 * BLOCK - 1)
    store.reset()
    damage = {"source": model.url, "version": listed()[0]["version"], "file": model.shard(2).name, "blocks": 2}
    assert model.shard(2).name in run("cache", "verify").stdout
    assert "--repair" in fails("corrupt", "cache", "verify")
    assert json.loads(run("cache", "verify", "--json").stdout)["damaged"] == [damage | {"repaired": False}]
    assert report("verify", other.url)["damaged"] == [] and not store.log
    assert report("verify", "--repair")["damaged"] == [damage | {"repaired": True}]
    assert store.moved == 2 * BLOCK and metrics()["repairs"] == 2
    assert report("verify")["damaged"] == [] and load(model.url, MEGA_OFFLINE=1)["tensors"] == model.digests


def test_repair_does_not_complete_a_partly_cached_model(store, cache, model):
    load(model.url, "--include", "layers.1.w0")
    flip_byte(max(cached_files(cache), key=lambda path: path.stat().st_blocks), 100_000)
    store.reset()
    assert [item["repaired"] for item in report("verify", "--repair")["damaged"]] == [True]
    assert store.moved == BLOCK


def test_a_file_that_was_cut_short_is_damage(cache, publish):
    a = publish("a")
    folder = prefetch(a.url)
    (folder / a.shard(1).name).chmod(0o600)
    os.truncate(folder / a.shard(1).name, 1000)
    fails("corrupt", "cache", "verify")
    assert [item["file"] for item in report("verify", "--repair")["damaged"]] == [a.shard(1).name]
    assert contents(folder) == contents(a.folder)


@pytest.mark.parametrize("why", ["offline", "replaced", "down"])
def test_damage_that_cannot_be_repaired_is_reported(store, publish, why):
    a = publish("a")
    flip_byte(prefetch(a.url) / a.shard(1).name, 100_000)
    if why == "replaced":
        publish("a")
    store.set(down=why == "down")
    done = run("cache", "verify", "--repair", "--json", MEGA_OFFLINE=why == "offline", MEGA_RETRY_TIMEOUT=0.2)
    found = json.loads(done.stdout)
    assert (done.returncode, found["error"]["kind"]) == (1, "corrupt")
    assert [(item["file"], item["repaired"]) for item in found["damaged"]] == [(a.shard(1).name, False)]


def test_no_secret_of_a_url_is_printed_or_stored(store, cache, publish):
    a = publish("a")
    source = f"{store.url.replace('://', '://me:hunter2@')}/models/a/?X-Amz-Signature=hunter2&X-Amz-Credential=hunter2"
    flip_byte(prefetch(source, "--pin") / a.shard(1).name, 100_000)
    commands = [["ls"], ["metrics"], ["verify"], ["verify", "--repair", source], ["rm", source], ["unpin", source]]
    commands += [["pin", source.replace("/a/", "/b/")], ["prune", "--to", 0, "--dry-run"]]
    runs = [run("cache", *command, *form) for command in commands for form in ([], ["--json"])]
    assert [done.returncode for done in runs[::2]] == [0, 0, 1, 0, 1, 0, 1, 0]
    assert not any("hunter2" in done.stdout + done.stderr for done in runs)
    assert not any(b"hunter2" in path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert len(report("rm", source.replace("hunter2", "renewed"))["removed"]) == 1


def metrics(**env):
    """The samples by their short names. The text must be Prometheus's, with a help and a type for each."""
    family = r"# HELP (mega_cache_\w+) \S.*\n# TYPE \1 (counter|gauge)\n\1 (\d+)\n"
    printed = text("metrics", **env)
    assert re.fullmatch(f"(?:{family})+", printed), printed
    found = re.findall(family, printed)
    expected = [(f"mega_cache_{name}_total", "counter") for name in COUNTERS]
    expected += [(f"mega_cache_{name}", "gauge") for name in GAUGES]
    assert sorted((name, kind) for name, kind, _ in found) == sorted(expected)
    return {name.removeprefix("mega_cache_").removesuffix("_total"): int(value) for name, _, value in found}


def test_metrics_count_exactly(cache, publish, room_for):
    limit, (a, b, c) = room_for(2), map(publish, "abc")
    runs = [load(a.url), load(a.url), load(a.url, MEGA_OFFLINE=1), mega("prefetch", b.url, "--pin")]
    runs += [mega("prefetch", b.url), load(c.url)]
    flip_byte(cached_files(cache, SMALL // 4)[0], 100_000)
    runs += [load(b.url), load(c.url)]
    load(a.folder)
    found = metrics()
    assert report("metrics").items() >= {"mega_cache_hits_total": 4, "mega_cache_limit_bytes": limit}.items()
    assert sorted(report("metrics").values()) == sorted(found.values())
    assert found.pop("used_bytes") == pytest.approx(disk_use(cache), rel=0.01)
    assert all(SMALL < found.pop(name) < SMALL + METADATA for name in ("evicted_bytes", "pinned_bytes"))
    assert found == {
        "hits": 4,
        "misses": 4,
        "read_bytes": sum(done["stats"]["bytes_from_cache"] for done in runs),
        "fetched_bytes": sum(done["stats"]["bytes_fetched"] for done in runs),
        "evictions": 1,
        "repairs": 1,
        "limit_bytes": limit,
        "models": 2,
    }
    before, freed = metrics(), report("prune", "--to", 0)["freed"]
    after = metrics()
    assert (after["evictions"], after["evicted_bytes"]) == (2, before["evicted_bytes"] + freed)
    assert (after["hits"], after["models"]) == (4, 1)


def test_metrics_cover_every_process_and_each_kind_of_call(publish):
    a = publish("a")
    prefetch(a.url)
    processes = [start("load", a.url) for _ in range(8)]
    mega_loader.load_state_dict(a.url, framework="numpy")
    list(mega_loader.iter_tensors(a.url, framework="numpy"))
    mega_loader.prefetch(a.url)
    assert all(finish(process).returncode == 0 for process in processes)
    found = metrics()
    assert (found["hits"], found["misses"]) == (11, 1)


def test_python_gives_what_the_command_does(cache, mixed, room_for):
    room_for(10)
    api, plain = mega_loader.cache, mixed[-1]
    assert api.dir() == cache and api.ls() == report("ls") and api.metrics() == text("metrics")
    assert api.verify() == report("verify") and api.verify(plain["source"]) == report("verify", plain["source"])
    plan = report("prune", "--to", "5MB", "--older-than", "30d", "--dry-run")
    assert api.prune(to="5MB", older_than="30d", dry_run=True) == api.prune(to=5_000_000, dry_run=True) == plan
    assert api.pin(plain["source"]) == {"models": [plain | {"pinned": True}]}
    assert api.unpin(plain["version"]) == {"models": [plain]}
    assert api.prune(to="5MB")["removed"] == plan["removed"]
    assert names(api.rm("s3://models/pinned/", force=True)["removed"]) == ["pinned"] and names(listed()) == ["new"]


def test_python_takes_settings_as_keywords(cache, publish, tmp_path):
    api, elsewhere = mega_loader.cache, tmp_path / "elsewhere"
    mega_loader.prefetch(publish("a").url, cache_dir=elsewhere)
    found = api.ls(cache_dir=elsewhere, cache_limit="50MB")
    assert (names(found["models"]), found["limit"]) == (["a"], 50_000_000) and api.dir(cache_dir=elsewhere) == elsewhere
    assert api.ls()["models"] == [] and names(api.prune(cache_dir=elsewhere, cache_limit="1MB")["removed"]) == ["a"]


@pytest.mark.filterwarnings("ignore:.*damaged in the cache")
def test_python_raises_for_errors_but_returns_damage(publish):
    api, a = mega_loader.cache, publish("a")
    folder = mega_loader.prefetch(a.url, pin=True)
    with pytest.raises(mega_loader.ConflictError):
        api.rm(a.url)
    with pytest.raises(mega_loader.NotFoundError):
        api.pin("s3://models/absent/")
    for wrong in ({"to": "plenty"}, {"to": -1}, {"older_than": "soon"}):
        with pytest.raises(mega_loader.InvalidArgumentError):
            api.prune(**wrong)
    flip_byte(folder / a.shard(1).name, 100_000)
    assert [item["repaired"] for item in api.verify()["damaged"]] == [False]
    assert [item["repaired"] for item in api.verify(a.url, repair=True)["damaged"]] == [True]
    assert contents(folder) == contents(a.folder)


def test_files_that_are_not_megas_are_never_removed(cache, publish):
    prefetch(publish("a").url)
    (cache / "notes").mkdir()
    (cache / "notes/keep.txt").write_text("mine")
    before = snapshot(cache / "notes")
    assert names(report("prune", "--to", 0)["removed"]) == ["a"] and snapshot(cache / "notes") == before


@pytest.fixture
def capped(publish):
    """A model, and the least time that it takes at 5 MB/s. The first of its eight requests need not wait."""
    return publish("a", shards=8, size=SMALL // 16), 0.75 * SMALL / 5e6


@pytest.mark.parametrize(
    ("place", "cap"),
    [("s3", "5MB"), ("http", "5MB/s"), ("http without ranges", "5MB"), ("hub", "40Mbit/s")],
)
def test_a_capped_prefetch_takes_its_time(store, capped, place, cap):
    a, least = capped
    with published(place, store, a.folder) as source:
        done = mega("prefetch", source, "--max-bandwidth", cap)
    assert done["stats"]["seconds"] > least and contents(done["models"][0]["path"]) == contents(a.folder)


@pytest.mark.parametrize("cap", ["5MB", 5_000_000])
def test_python_caps_a_prefetch(capped, cap):
    (a, least), began = capped, time.monotonic()
    assert contents(mega_loader.prefetch(a.url, max_bandwidth=cap)) == contents(a.folder)
    assert time.monotonic() - began > least


def test_a_cap_holds_requests_back_and_not_only_the_reading_of_replies(store, model):
    began, process = time.monotonic(), start("prefetch", model.url, "--max-bandwidth", "1MB")
    wait_until(lambda: store.stats["body_bytes"] > 100_000)
    time.sleep(0.3)
    moved, seconds = store.stats["body_bytes"], time.monotonic() - began
    process.kill()
    assert finish(process).returncode < 0 and moved < seconds * 1e6 + BLOCK


@pytest.mark.alone
def test_waiting_for_the_cap_is_not_a_stall_and_what_is_cached_is_not_capped(publish):
    a = publish("a")
    folder = prefetch(a.url, "--max-bandwidth", "3MB", MEGA_STALL_TIMEOUT=0.2)
    assert prefetch(a.url, "--max-bandwidth", "1kB", "--verify") == folder and contents(folder) == contents(a.folder)


def test_a_cap_that_cannot_be_read_is_refused(store):
    for cap in ("fast", "0", "-5MB", "20MB/h", "/s", "nan"):
        fails("invalid_argument", "prefetch", "s3://models/a/", f"--max-bandwidth={cap}")
    for cap in ("fast", 0, -1):
        with pytest.raises(mega_loader.InvalidArgumentError):
            mega_loader.prefetch("s3://models/a/", max_bandwidth=cap)
    assert not store.log
