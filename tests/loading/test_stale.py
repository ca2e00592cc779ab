"""When a cached version stands in for the store's latest, when it must not, and that it is always said."""

import json
import threading
import time
from pathlib import Path

import mega_loader
import pytest
from support.command import attempt, fails, listed, load, mega, outcome, prefetch, run, warnings
from support.models import contents, hash_arrays, hashes

pytestmark = pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")

URL = "s3://models/a/"
BRIEF = {"MEGA_RETRY_TIMEOUT": 0.3}
OFTEN = ("--interval", "50ms")


class Version:
    def __init__(self, published):
        self.digests, self.files = published.digests, contents(published.folder)


@pytest.fixture
def old(publish):
    """The version that is cached."""
    version = Version(publish("a", size=1000))
    prefetch(URL)
    return version


@pytest.fixture
def new(old, publish):
    """The version that has replaced it in the store."""
    return Version(publish("a", size=1000))


def slow_down(store):
    store.script = lambda handler: handler.asked.is_listing and time.sleep(2.2)


def close_the_port(store):
    store.shutdown()
    store.server_close()


def answer_all(status, code):
    return lambda store: setattr(store, "script", lambda handler: handler.refuse(status, code))


OUTAGES = {
    "refused": close_the_port,
    "hanging up": lambda store: store.set(down=True),
    "500": answer_all(500, "InternalError"),
    "502": answer_all(502, "BadGateway"),
    "503": answer_all(503, "SlowDown"),
    "429": answer_all(429, "TooManyRequests"),
}


@pytest.fixture
def silence(store):
    """Called, it makes the store take requests and answer none."""
    end = threading.Event()
    yield lambda: setattr(store, "script", lambda _: end.wait(60))
    end.set()


def test_a_version_that_the_store_confirms_is_not_stale(old):
    loaded = load(URL, "--no-stale")
    assert loaded["tensors"] == old.digests and loaded["stale"] is False and loaded["stats"]["requests"] == 1
    assert mega("prefetch", URL)["models"][0]["stale"] is False


def test_a_slow_store_gives_the_new_version(store, new):
    slow_down(store)
    loaded = load(URL)
    assert loaded["tensors"] == new.digests and not warnings(loaded) and not loaded["stale"]


def test_a_slow_store_does_not_put_the_old_version_over_a_copy_of_the_new(store, new, tmp_path):
    prefetch(URL, "--to", "copy", MEGA_CACHE_DIR=tmp_path / "another")
    slow_down(store)
    assert contents(prefetch(URL, "--to", "copy")) == new.files


def test_time_spent_getting_credentials_is_not_silence(new, tmp_path, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": "made-up", "SecretAccessKey": "made-up"})
    (tmp_path / "issue.sh").write_text(f"sleep 2.5; echo '{keys}'\n")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path / 'issue.sh'}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    loaded = load(URL, AWS_CONFIG_FILE=tmp_path / "config", MEGA_STALL_TIMEOUT=2)
    assert loaded["tensors"] == new.digests and not loaded["stale"]


@pytest.mark.alone
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_store_that_fails_is_given_up_within_three_seconds(store, old, new, outage):
    OUTAGES[outage](store)
    loaded = load(URL)
    assert loaded["tensors"] == old.digests and warnings(loaded) and loaded["stats"]["seconds"] < 3.3
    assert loaded["stale"]


@pytest.mark.alone
@pytest.mark.parametrize("stall", [0.5, 3])
def test_a_silent_store_is_given_up_after_the_stall_time(old, new, silence, stall):
    silence()
    loaded = load(URL, MEGA_STALL_TIMEOUT=stall)
    assert loaded["tensors"] == old.digests and stall - 0.1 < loaded["stats"]["seconds"] < stall + 1
    assert loaded["stale"]


def test_every_entry_point_says_that_it_fell_back(store, old, new, monkeypatch):
    store.set(down=True)
    monkeypatch.setenv("MEGA_RETRY_TIMEOUT", "0.3")
    [model], stats = mega("prefetch", URL)["models"], {}
    assert contents(model["path"]) == old.files
    assert hash_arrays(mega_loader.load_state_dict(URL, framework="numpy", stats=stats)) == hashes(old.digests)
    done = run("run", URL, "--", "echo", "{}")
    assert done.stdout == f"{model['path']}\n" and "warning:" in done.stderr
    assert model["stale"] and stats["stale"]


def test_each_model_of_a_prefetch_has_its_own_word(store, old, publish):
    other = publish("b", size=1000)
    store.script = lambda handler: "prefix=a" in handler.path and handler.refuse(500, "InternalError")
    first, second = mega("prefetch", URL, other.url, **BRIEF)["models"]
    assert (contents(first["path"]), contents(second["path"])) == (old.files, contents(other.folder))
    assert (first["stale"], second["stale"]) == (True, False)


@pytest.mark.parametrize("command", ["load", "inspect", "prefetch"])
@pytest.mark.parametrize(("flags", "env"), [([], {"MEGA_NO_STALE": 1}), (["--no-stale"], {})], ids=["variable", "flag"])
def test_no_stale_fails_instead(store, old, command, flags, env):
    store.set(down=True)
    assert URL in fails("unreachable", command, URL, *flags, **env, **BRIEF)


def test_no_stale_names_throttling_and_silence_and_starts_no_command(store, old, silence):
    OUTAGES["503"](store)
    fails("throttled", "load", URL, MEGA_NO_STALE=1, **BRIEF)
    assert run("run", URL, "--no-stale", "--", "touch", "ran", **BRIEF).returncode == 1 and not Path("ran").exists()
    silence()
    fails("unreachable", "load", URL, MEGA_NO_STALE=1, MEGA_STALL_TIMEOUT=0.3, **BRIEF)


def test_no_stale_waits_out_an_outage_that_is_shorter_than_the_retry_time(store, new):
    end = time.monotonic() + 3.5
    store.script = lambda handler: time.monotonic() < end and handler.refuse(500, "InternalError")
    assert load(URL, MEGA_NO_STALE=1)["tensors"] == new.digests


@pytest.mark.parametrize("function", ["load_state_dict", "mega_open", "prefetch"])
def test_no_stale_is_a_keyword(store, old, monkeypatch, function):
    store.set(down=True)
    monkeypatch.setenv("MEGA_RETRY_TIMEOUT", "0.3")
    with pytest.raises(mega_loader.UnreachableError):
        getattr(mega_loader, function)(URL, no_stale=True)


def test_an_outage_pins_nothing(store, old):
    store.set(down=True)
    fails("unreachable", "prefetch", URL, "--pin", **BRIEF)
    assert run("run", URL, "--pin", "--", "touch", "ran", **BRIEF).returncode == 1 and not Path("ran").exists()
    assert [model["pinned"] for model in listed()] == [False]


@pytest.mark.parametrize("command", [["prefetch", URL, "--to"], ["convert", URL]], ids=["to", "convert"])
def test_an_outage_writes_no_folder_and_leaves_an_earlier_one_alone(store, new, tmp_path, command):
    mega(*command, "copy", MEGA_CACHE_DIR=tmp_path / "another")
    before = contents("copy")
    store.set(down=True)
    done = attempt(*command, "copy", **BRIEF)
    assert contents("copy") == before and done["error"]["kind"] == "unreachable"
    fails("unreachable", *command, "fresh", **BRIEF)
    assert not list(tmp_path.glob("fresh/*"))


def test_a_watch_may_start_from_the_cache_in_an_outage_but_does_not_take_that_for_the_latest(store, old, new, watch):
    store.set(down=True)
    watcher = watch(URL, "--pin", "--json", *OFTEN, **BRIEF)
    watcher.wait(lambda: watcher.out)
    [first] = json.loads(watcher.out[0])["models"]
    assert contents(first["path"]) == old.files and not any(model["pinned"] for model in listed())
    assert watcher.of(URL, "last_success_timestamp_seconds") == 0 and first["stale"]

    store.set(down=False)
    watcher.wait(lambda: watcher.of(URL, "last_success_timestamp_seconds") and len(watcher.out) > 1)
    [last] = json.loads(watcher.out[-1])["models"]
    assert contents(last["path"]) == new.files and not last["stale"]
    assert [model["old"] for model in listed() if model["pinned"]] == [False]


def test_a_watch_picks_up_the_new_version_from_a_slow_store(store, new, watch):
    slow_down(store)
    assert contents(watch(URL, *OFTEN).folders(1)[0]) == new.files


def test_offline_is_stale(store, old):
    store.reset()
    loaded, stats = load(URL, MEGA_OFFLINE=1), {}
    assert hash_arrays(mega_loader.load_state_dict(URL, framework="numpy", offline=True, stats=stats))
    assert loaded["tensors"] == old.digests and not store.log
    assert loaded["stale"] and stats["stale"] and mega("prefetch", URL, MEGA_OFFLINE=1)["models"][0]["stale"]


def test_offline_with_no_stale_is_an_error(store, old):
    store.reset()
    fails("offline", "load", URL, MEGA_OFFLINE=1, MEGA_NO_STALE=1)
    fails("offline", "prefetch", URL, "--no-stale", MEGA_OFFLINE=1)
    assert not store.log


@pytest.mark.parametrize("seen_by", ["load", "prefetch", "inspect"])
def test_a_model_that_has_left_the_store_stays_withdrawn_until_it_is_back(store, old, silence, seen_by):
    folder = (store.root / "models/a").rename(store.root / "away")
    fails("not_found", seen_by, URL)
    silence()
    assert outcome(URL, MEGA_STALL_TIMEOUT=0.3, **BRIEF) in ("not_found", "unreachable")
    OUTAGES["500"](store)
    assert outcome(URL, **BRIEF) in ("not_found", "unreachable")
    assert "error" in attempt("prefetch", URL, **BRIEF)
    assert outcome(URL, MEGA_OFFLINE=1) in ("not_found", "offline")

    store.script = None
    folder.rename(store.root / "models/a")
    assert outcome(URL) == outcome(URL, MEGA_OFFLINE=1) == old.digests
    store.set(down=True)
    assert outcome(URL, **BRIEF) == old.digests


def test_every_cached_version_of_a_withdrawn_model_stays_withdrawn(store, new):
    prefetch(URL)
    (store.root / "models/a").rename(store.root / "away")
    fails("not_found", "load", URL)
    assert outcome(URL, MEGA_OFFLINE=1) in ("not_found", "offline")


@pytest.mark.parametrize("flags", [["--include", "absent"], ["--variant", "absent"]], ids=["tensor", "variant"])
def test_asking_for_what_a_model_lacks_does_not_withdraw_it(old, flags):
    fails("not_found", "load", URL, *flags)
    assert outcome(URL, MEGA_OFFLINE=1) == old.digests
