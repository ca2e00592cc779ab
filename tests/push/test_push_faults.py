"""Pushes that fail, die, race each other, or meet a store that lacks something."""

import collections
import contextlib
import dataclasses
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from servers.wire import INDEX, JOURNAL, MANIFEST, PART, Site, flipped, once
from support.command import fails, finish, load, mega, result, start, wait_until, warnings
from support.models import flip_byte, shard_name, tree, write_model
from support.pushes import LEASE, SHARD, is_at, load_beside_a_push
from support.training import Node, Trainer


@dataclasses.dataclass
class Version:
    folder: Path
    digests: dict


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Three models whose shards differ in their data alone, so that nothing else gives a mixture away."""
    folders = [tmp_path_factory.mktemp("version") for _ in range(3)]
    found = [Version(folder, write_model(folder, 2, 1, 1000, seed)) for seed, folder in enumerate(folders)]
    for number, folder in enumerate(folders):
        (folder / INDEX).write_text((folder / INDEX).read_text() + " " * number)
        (folder / "config.json").unlink()
    (folders[0] / "old.txt").write_text("only in the first version")
    return found


@pytest.fixture
def wide(tmp_path):
    """A folder with one shard of three parts."""
    write_model(tmp_path / "wide", shards=1, size=9_000_000)
    return tmp_path / "wide"


def start_push(site, folder, *flags, **env):
    return start("push", folder, site.source, "--json", "--delete", *flags, **site.env | env)


def flags_over(earlier):
    """What it takes to push over a model that was `pushed` or `copied` there."""
    return ["--force"] if earlier == "copied" else []


def outcome(process):
    """The kind of error, if the command fails."""
    return json.loads(finish(process).stdout).get("error", {}).get("kind")


def marks_committing(exchange):
    return (exchange.action, exchange.name) == ("put", JOURNAL) and b'"committing"' in exchange.body


def assert_published(site, folder):
    assert site.files() == tree(folder) and not site.uploads(), site.log[-12:]
    assert mega("verify", site.source, **site.minio.env)["verified"]


class Fault:
    """Strikes a push at one request. Requests pass one at a time, so that the store is left between any two."""

    def __init__(self, how, step):
        self.how, self.step, self.counts, self.lock = how, step, collections.Counter(), threading.Lock()
        self.process, self.has_struck = None, False

    def __call__(self, exchange):
        with self.lock:
            # Patches and packs have random names.
            key = exchange.action, re.sub("[0-9a-f]{32}", "", exchange.name)
            self.counts[key] += 1
            if (*key, self.counts[key]) == self.step:
                self.has_struck = True
                self.strike(exchange)
            elif self.has_struck and self.how in ("killed", "outage"):
                exchange.drop()
            exchange.forward()

    def strike(self, exchange):
        if self.how == "refused":
            return exchange.refuse(403, "AccessDenied")
        if self.how != "outage":
            exchange.forward()
        if self.how == "killed":
            wait_until(lambda: self.process)
            self.process.kill()
        return exchange.drop()


@pytest.mark.sampled
@pytest.mark.parametrize("earlier", ["pushed", "copied"])
@pytest.mark.parametrize("how", ["killed", "outage", "refused", "reply lost"])
def test_a_push_struck_at_each_request_mixes_nothing_and_the_next_completes_it(minio, versions, tmp_path, how, earlier):
    """`killed` and `reply lost` strike after the store has acted, `outage` and `refused` before."""
    old, new, _ = versions

    def read(site, source, node):
        loaded = load_beside_a_push(source, **site.env, MEGA_CACHE_DIR=tmp_path / site.prefix / node)
        assert loaded in (old.digests, new.digests, "changed"), source

    def case(step):
        with Site(minio) as site:
            site.upload(old.folder) if earlier == "copied" else mega("push", old.folder, site.source)
            site.script = fault = Fault(how, step)
            patience = {"MEGA_RETRY_TIMEOUT": 0.2} if how == "outage" else {}
            fault.process = start_push(site, new.folder, *flags_over(earlier), **LEASE, **patience)
            done = finish(fault.process)
            site.settle()
            if how == "reply lost" or not step:
                assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
            else:
                assert done.returncode in (0, 1, -signal.SIGKILL), done.stderr
                site.script = lambda exchange: "authorization" in exchange.headers or site.sign(exchange)
                read(site, site.source, "listing")
                read(site, f"{site.url}/models/{site.prefix}/", "guessing")
                result(start_push(site, new.folder, *flags_over(earlier), **LEASE))
            assert site.names() == {MANIFEST, *tree(new.folder), *["old.txt"] * (earlier == "copied")}
            assert not site.uploads()
            assert load(site.source, MEGA_CACHE_DIR=tmp_path / site.prefix / "listing")["tensors"] == new.digests
            return fault

    # A slow rehearsal may repeat a request, so only those that two rehearsals make are struck.
    counts = case(None).counts & case(None).counts
    steps = [(*key, n + 1) for key, count in counts.items() for n in range(count)]
    with ThreadPoolExecutor(16) as pool:
        cases = {step: pool.submit(case, step) for step in steps}
    assert not {step: done.exception() for step, done in cases.items() if done.exception()}
    # How often a push renews its lease depends on its speed.
    missed = [step for step, done in cases.items() if not done.result().has_struck and step[:2] != ("put", JOURNAL)]
    # Beside the others, a push with little patience may give up before its step. Such a case is run again, alone.
    assert not [step for step in missed if not case(step).has_struck]


@pytest.mark.sampled
@pytest.mark.parametrize("flags", [["--pack"], ["--patch-only"]])
def test_a_push_of_encodings_killed_at_each_write_mixes_nothing_and_leaves_nothing(minio, tmp_path, flags):
    old, new = (Trainer(tmp_path / name, tensors=1, elements=150_000, shards=1) for name in ("old", "new"))
    new.step()

    def case(step):
        with Site(minio) as site:
            pusher, follower, cold = (Node(site, tmp_path / site.prefix / name) for name in ("a", "b", "c"))
            pusher.push(old, site.source, *["--pack"] * (flags == ["--pack"]))
            follower.load(site.source)
            site.script = fault = Fault("killed", step)
            fault.process = start_push(site, new.folder, "--base", site.source, *flags, **pusher.env | LEASE)
            finish(fault.process)
            site.settle()
            site.script = None
            assert load_beside_a_push(site.source, **cold.env) in (old.digests, new.digests, "changed")
            pusher.push(new, site.source, *flags, **LEASE)
            assert follower.load(site.source)["tensors"] == cold.load(site.source)["tensors"] == new.digests
            # A push that follows a killed one may leave its objects to the next.
            pusher.push(new, site.source, *flags)
            listed = re.findall(r'"path":"(.*?)"', site.get(MANIFEST).decode())
            files = {"config.json", MANIFEST, *["model.safetensors"] * (flags == ["--pack"])}
            assert site.names() == files | set(listed) and not site.uploads()
            return fault

    counts = case(None).counts
    steps = [(*key, n + 1) for key, count in counts.items() for n in range(count) if key[0] not in ("get", "list")]
    assert {name for _, name, _ in steps} >= {".patch", ".pack" if flags == ["--pack"] else ".whole"}
    with ThreadPoolExecutor(8) as pool:
        faults = dict(zip(steps, pool.map(case, steps), strict=True))
    assert not [step for step, fault in faults.items() if not fault.has_struck and step[:2] != ("put", JOURNAL)]


@pytest.mark.parametrize("earlier", ["pushed", "copied"])
def test_no_kind_of_reader_gets_a_half_committed_model(site, versions, cache, earlier):
    old, new, _ = versions
    site.upload(old.folder) if earlier == "copied" else mega("push", old.folder, site.source)
    load(site.source)
    fault = Fault("killed", None)
    kill = once(is_at("complete"), lambda exchange: setattr(fault, "step", ("complete", exchange.name, 1)))
    site.script = lambda exchange: kill(exchange) or fault(exchange)
    fault.process = start_push(site, new.folder, *flags_over(earlier))
    finish(fault.process)
    site.settle()
    assert json.loads(site.get(JOURNAL))["state"] == "committing"

    def without_listing(exchange):
        exchange.refuse(403, "AccessDenied") if exchange.action == "list" else site.sign(exchange)

    sources = [site.source, site.source + INDEX, f"{site.url}/models/{site.prefix}/{INDEX}"]
    for script in (site.sign, without_listing):
        site.script = script
        with ThreadPoolExecutor(6) as pool:
            readers = [
                pool.submit(load_beside_a_push, url, MEGA_CACHE_DIR=node) for url in sources for node in (cache, "cold")
            ]
        for reader in readers:
            assert reader.result() in (old.digests, "changed")


@pytest.mark.parametrize("earlier", ["pushed", "copied"])
def test_a_reader_that_a_push_overtakes_gets_one_version(site, versions, earlier):
    old, new, _ = versions
    site.upload(old.folder) if earlier == "copied" else mega("push", old.folder, site.source)
    site.script = once(
        is_at("get", shard_name(2, 2)), lambda _: result(start_push(site, new.folder, *flags_over(earlier)))
    )
    assert load(site.source)["tensors"] == new.digests


@pytest.mark.alone
@pytest.mark.parametrize("how", ["killed", "outage"])
def test_the_next_push_sends_only_the_parts_that_are_missing(site, wide, how):
    def script(exchange):
        if (exchange.name, exchange.query.get("partNumber")) == (SHARD, "3"):
            wait_until(lambda: sum(part.size == PART and part.status == 200 for part in site.seen("part")) >= 2)
            exchange.drop()
            if how == "killed":
                first.kill()

    site.script = script
    first = start_push(site, wide, MEGA_STALL_TIMEOUT=1, MEGA_RETRY_TIMEOUT=1)
    assert finish(first).returncode and site.uploads() and site.names() <= {JOURNAL}
    site.settle()
    site.script, site.up = None, 0
    assert mega("push", wide, site.source, **LEASE)["stats"]["bytes_reused"] >= 2 * PART
    assert site.up < 3e6
    assert_published(site, wide)


@pytest.mark.parametrize("step", [("part", shard_name(1, 2), 1), ("complete", shard_name(1, 2), 1)], ids=str)
@pytest.mark.parametrize("follower", [0, 2], ids=["the old version", "a third version"])
def test_a_dead_push_is_undone_by_a_push_of_other_files(site, versions, step, follower):
    mega("push", versions[0].folder, site.source)
    site.script = fault = Fault("killed", step)
    fault.process = start_push(site, versions[1].folder, **LEASE)
    finish(fault.process)
    site.settle()
    site.script = None
    mega("push", versions[follower].folder, site.source, "--delete", **LEASE)
    assert_published(site, versions[follower].folder)


@pytest.mark.alone
@pytest.mark.parametrize("earlier", [False, True], ids=["first version", "later version"])
def test_of_two_pushes_at_once_one_wins(site, versions, earlier):
    if earlier:
        mega("push", versions[0].folder, site.source)
    site.reset()

    def script(exchange):
        if exchange.action == "put":
            wait_until(lambda: len(site.seen("put")) > 1)
        # Otherwise one could be done before the other's first write is served, and both would rightly win.
        if is_at("put", MANIFEST)(exchange):
            wait_until(lambda: any(push.poll() is not None for push in pushes))

    site.script = script
    pushes = [start_push(site, version.folder, MEGA_STALL_TIMEOUT=2) for version in versions[1:]]
    kinds = [outcome(push) for push in pushes]
    assert set(kinds) == {None, "conflict"}
    assert_published(site, versions[1 + kinds.index(None)].folder)


@pytest.mark.alone
def test_a_slow_push_keeps_its_lease(site, versions):
    release = threading.Event()
    site.script = lambda exchange: exchange.action == "part" and release.wait(60)
    first = start_push(site, versions[1].folder, MEGA_STALL_TIMEOUT=1)
    try:
        wait_until(lambda: site.seen("part"))
        assert site.source in fails("conflict", "push", versions[2].folder, site.source, **site.minio.env | LEASE)
    finally:
        release.set()
        result(first)
    assert_published(site, versions[1].folder)


@pytest.mark.alone
@pytest.mark.parametrize("wakes", ["during", "after"])
@pytest.mark.parametrize(
    "where",
    [is_at("part"), marks_committing, is_at("complete"), is_at("put", MANIFEST)],
    ids=["part", "journal", "completion", "manifest"],
)
def test_a_push_that_wakes_after_a_takeover_loses_and_spoils_nothing(site, versions, where, wakes):
    old, sleeper, taker = versions
    mega("push", old.folder, site.source)
    asleep, awake, kinds = threading.Event(), threading.Event(), []

    def script(exchange):
        if not asleep.is_set() and where(exchange):
            first.send_signal(signal.SIGSTOP)
            asleep.set()
        if asleep.is_set():
            awake.wait(60)

    def wake(_=None):
        awake.set()
        first.send_signal(signal.SIGCONT)
        kinds.append(outcome(first))

    site.script = script
    first = start_push(site, sleeper.folder, **LEASE)
    with Site(site.minio) as other, contextlib.ExitStack() as stack:
        stack.callback(first.kill)
        assert asleep.wait(60)
        other.script = once(lambda it: wakes == "during" and other.seen("part") and marks_committing(it), wake)
        mega("push", taker.folder, site.source, "--delete", **other.env | {"MEGA_STALL_TIMEOUT": 1})
        if wakes == "after":
            wake()
        wait_until(lambda: kinds)
    assert kinds == ["conflict"]
    assert_published(site, taker.folder)


@pytest.mark.parametrize("status", [400, 200])
def test_a_refused_completion_is_shown_and_leaves_the_old_model(site, versions, status):
    mega("push", versions[0].folder, site.source)
    site.script = lambda exchange: exchange.action == "complete" and exchange.refuse(status, "InvalidPart")
    done = finish(start_push(site, versions[1].folder, MEGA_RETRY_TIMEOUT=2))
    assert done.returncode == 1 and "InvalidPart" in done.stderr
    assert_published(site, versions[0].folder)
    assert load(site.source)["tensors"] == versions[0].digests


def test_a_refused_push_aborts_an_upload_that_was_slow_to_begin(site, versions):
    is_on_its_way = threading.Event()

    def script(exchange):
        if (exchange.action, exchange.name) == ("create", shard_name(2, 2)):
            is_on_its_way.set()
            time.sleep(1)
        elif exchange.action == "create":
            wait_until(is_on_its_way.is_set)
            exchange.refuse(403, "AccessDenied")

    site.script = script
    assert outcome(start_push(site, versions[0].folder)) == "access_denied"
    site.settle()
    assert not site.uploads() and not site.names()


def test_a_store_that_wants_equal_parts_takes_uploads_and_copies(site, wide):
    sizes = collections.defaultdict(dict)

    def script(exchange):
        if exchange.action in ("part", "copy"):
            ends = re.findall(r"\d+", exchange.headers.get("x-amz-copy-source-range", f"1-{exchange.size}"))
            sizes[exchange.query["uploadId"]][int(exchange.query["partNumber"])] = int(ends[1]) - int(ends[0]) + 1
        elif exchange.action == "complete":
            *rest, last = (size for _, size in sorted(sizes[exchange.query["uploadId"]].items()))
            if any(size != rest[0] or size < last for size in rest):
                exchange.refuse(400, "InvalidPart")

    site.script = script
    mega("push", wide, site.source)
    flip_byte(wide / SHARD, PART + 5_000_000)
    assert not warnings(mega("push", wide, site.source)) and len(site.seen("copy")) == 2
    assert_published(site, wide)


@pytest.mark.parametrize(("status", "code"), [(501, "NotImplemented"), (400, "InvalidArgument")])
def test_a_store_without_part_copy_gets_the_whole_shard(site, wide, status, code):
    mega("push", wide, site.source)
    flip_byte(wide / SHARD, PART + 5_000_000)
    site.script = lambda exchange: exchange.action == "copy" and exchange.refuse(status, code)
    pushed = mega("push", wide, site.source)
    [warning] = warnings(pushed)
    assert "cop" in warning and pushed["stats"]["bytes_uploaded"] == (wide / SHARD).stat().st_size
    assert_published(site, wide)


@pytest.mark.parametrize("quirk", ["refuses", "ignores", "matches no etag", "matches bare etags"])
def test_a_store_with_odd_conditional_writes_works_and_says_what_was_given_up(site, versions, quirk):
    def script(exchange):
        tag = exchange.headers.get("if-match", "")
        if not exchange.is_conditional_put:
            return
        if quirk == "refuses":
            exchange.refuse(501, "NotImplemented")
        elif quirk == "ignores":
            exchange.headers = {name: value for name, value in exchange.headers.items() if name[:3] != "if-"}
            site.sign(exchange)
        elif '"' in tag or (tag and quirk == "matches no etag"):
            exchange.refuse(412, "PreconditionFailed")

    site.script = script
    for version in versions[:2]:
        site.reset()
        said = warnings(mega("push", version.folder, site.source, "--delete"))
        assert_published(site, version.folder)
        assert len(site.log) < 60
        if quirk == "matches bare etags":
            assert len(said) <= 1 and all(exchange.is_conditional_put for exchange in site.seen("put"))
        else:
            assert len(said) == 1 and "condition" in said[0]


def test_a_manifest_that_another_writer_swapped_is_a_conflict(site, versions):
    mega("push", versions[0].folder, site.source)
    theirs = site.get(MANIFEST) + b"\n"
    site.script = once(is_at("put", MANIFEST), lambda _: site.put(MANIFEST, theirs))
    fails("conflict", "push", versions[1].folder, site.source)
    assert site.get(MANIFEST) == theirs


def test_a_corrupted_part_is_sent_again_even_to_a_store_that_refuses_checksum_headers(site, versions):
    corrupt = once(is_at("part", shard_name(1, 2)), lambda part: setattr(part, "body", flipped(part.body, 500)))

    def script(exchange):
        if any(name.startswith("x-amz-checksum-") for name in exchange.headers):
            exchange.refuse(400, "InvalidArgument")
        else:
            corrupt(exchange)

    site.script = script
    assert not warnings(mega("push", versions[0].folder, site.source))
    assert_published(site, versions[0].folder)


def test_throttling_and_errors_inside_a_200_are_retried(site, wide):
    mega("push", wide, site.source)
    flip_byte(wide / SHARD, 36_000_000)
    tried = set()

    def script(exchange):
        if (exchange.method, exchange.target) not in tried:
            tried.add((exchange.method, exchange.target))
            exchange.refuse(*(200, "InternalError") if exchange.action in ("copy", "complete") else (503, "SlowDown"))

    site.script = script
    pushed = mega("push", wide, site.source)
    assert not warnings(pushed) and pushed["stats"]["bytes_reused"] >= 2 * PART
    assert_published(site, wide)


@pytest.mark.parametrize("edit", ["rewritten", "truncated"])
def test_a_file_edited_during_the_push_publishes_nothing(site, versions, wide, edit):
    mega("push", versions[0].folder, site.source)

    def change(_):
        with open(wide / SHARD, "r+b") as file:
            file.seek(35_000_000)
            file.write(b"a later step") if edit == "rewritten" else file.truncate()

    site.script = once(is_at("part", SHARD), change)
    assert SHARD in fails("changed", "push", wide, site.source)
    assert_published(site, versions[0].folder)
