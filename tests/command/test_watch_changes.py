"""What `mega prefetch --watch` does when a model changes, and while another model's store is silent."""

import json
import re
import threading
import time
from pathlib import Path

import pytest
from servers.faults import held
from support.command import listed, load, mega, prefetch
from support.models import contents, write_model

OFTEN = ("--interval", "50ms")
PATIENT = {"MEGA_STALL_TIMEOUT": 600, "MEGA_RETRY_TIMEOUT": 600}
LOG = Path("log")
RECORD = 'printf "%s\\n" "$MEGA_SOURCE" "$MEGA_VERSION" "$MEGA_MODEL_DIR" >> log'


def logged():
    return LOG.read_text().splitlines() if LOG.exists() else []


@pytest.fixture
def release(store):
    """Pushes a new version of s3://models/NAME/, and returns its id."""

    def release(seed, name="m"):
        write_model(Path("draft"), 1, 2, 1_000_000, seed)
        mega("push", "draft", store.root / "models" / name)
        return mega("inspect", store.root / "models" / name)["version"]

    return release


def test_a_store_that_does_not_answer_holds_up_no_other_model(store, publish, watch):
    silent, other, gate = publish("silent"), publish("other", shards=1), threading.Event()
    store.script = lambda handler: "silent" in handler.path and not gate.wait(60)
    watcher = watch(silent.url, other.url, *OFTEN, **PATIENT)
    watcher.folders(1)
    other = publish("other", shards=1)
    watcher.wait(lambda: contents(watcher.folders(1)[-1]) == contents(other.folder))
    assert (watcher.of(silent.url, "ready"), watcher.of(other.url, "ready")) == (0, 1)
    gate.set()
    watcher.wait(watcher.is_ready)


def test_a_download_that_stalls_takes_no_requests_from_another_model(store, model, publish, watch):
    with held(store, lambda path: 0 if "llama" in path else 1 << 40):
        watcher = watch(model.url, "s3://models/late/", *OFTEN, MEGA_CONCURRENCY=2, **PATIENT)
        watcher.wait(lambda: sum(request.is_bulk for request in store.log) >= 2)
        late = publish("late", shards=1)
        watcher.wait(lambda: watcher.out and contents(watcher.folders(1)[-1]) == contents(late.folder))
        assert watcher.of(model.url, "ready") == 0


def test_models_side_by_side_share_one_limit_on_bandwidth(publish, watch):
    models = [publish(name, shards=1, size=6_000_000) for name in "abcd"]
    began = time.monotonic()
    watch(*(model.url for model in models), "--max-bandwidth", "20MB/s").folders(4)
    # Each model may be a block ahead of the limit, which leaves 31 of the 48 MB. A limit for each would take 0.6 s.
    assert time.monotonic() - began > 1.4


def test_each_change_gets_a_line_and_runs_the_command_once(release, watch):
    name = "$(touch ran); `touch ran` '\"{}"
    url, versions = f"s3://models/{name}/", [release(1, name)]
    watcher = watch(url, *OFTEN, "--json", "--on-change", f"echo noise; {RECORD}")
    watcher.wait(lambda: len(logged()) == 3)
    versions.append(release(2, name))
    watcher.wait(lambda: len(logged()) == 6 and len(watcher.out) == 2 and watcher.said("noise") == 2)
    checks = watcher.metrics()["mega_cache_hits_total"]
    watcher.wait(lambda: watcher.metrics()["mega_cache_hits_total"] > checks + 2)

    reports = [json.loads(line) for line in watcher.out]
    assert [report["models"][0]["version"] for report in reports] == versions
    assert logged() == [report["models"][0][key] for report in reports for key in ("source", "version", "path")]
    assert logged()[0] == url and not Path("ran").exists()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", reports[1]["time"])
    assert f"mega: {reports[1]['time']} {url} is at version {versions[1]}, after {versions[0]}\n" in watcher.err


def test_a_command_that_fails_runs_again_and_one_that_hangs_holds_up_no_other_model(release, watch):
    release(1), release(2, "slow")
    command = f"case $MEGA_SOURCE in *slow*) while [ ! -e end ]; do sleep 0.05; done;; *) [ -e ok ] && {RECORD};; esac"
    watcher = watch("s3://models/slow/", "s3://models/m/", *OFTEN, "--on-change", command)
    try:
        watcher.wait(lambda: watcher.said("--on-change failed") >= 2)
        assert watcher.of("s3://models/m/", "on_change_failures_total") >= 2
        Path("ok").touch()
        watcher.wait(lambda: len(logged()) == 3)
    finally:
        Path("end").touch()


def test_a_pin_keeps_the_previous_version_while_there_is_room(release, publish, watch, monkeypatch):
    def states():
        return {model["version"]: (model["pinned"], model["previous"]) for model in listed()}

    versions = [release(1)]
    watcher = watch("s3://models/m/", "--pin", *OFTEN)
    for seed in (2, 3):
        watcher.folders(len(versions))
        versions.append(release(seed))
    watcher.folders(3)
    watcher.stop()
    mega("cache", "prune")
    assert states() == {versions[2]: (True, False), versions[1]: (False, True)}

    # With room for three, a model that is not pinned leaves first, although it was used later.
    monkeypatch.setenv("MEGA_CACHE_LIMIT", "7MB")
    for name in "ab":
        prefetch(publish(name).url)
    assert len(listed()) == 3 and load("s3://models/m/", "--revision", versions[1], MEGA_OFFLINE=1)
    prefetch(publish("large", size=1_000_000).url)
    assert versions[1] not in states() and versions[2] in states()


def test_after_a_rollback_the_bad_version_makes_room_for_its_successor(release, watch):
    def follow(options, version):
        Path("list").write_text(f"s3://models/m/ {options}")
        watcher.wait(lambda: f"is at version {version}" in watcher.err[-1] or watcher.said("no room"))
        assert not watcher.said("no room")

    good = release(1)
    Path("list").write_text("s3://models/m/")
    watcher = watch("--list", "list", "--pin", *OFTEN, MEGA_CACHE_LIMIT="5MB")
    watcher.folders(1)
    follow("", release(2))
    follow(f"--revision\N{NO-BREAK SPACE}{good}", good)
    mended = release(3)
    follow("", mended)
    assert {model["version"]: model["pinned"] for model in listed()} == {mended: True, good: False}
