"""Pushes to Google Cloud Storage and Azure."""

import collections
import json
import shutil
import threading

import pytest
from servers.azurite import ACCOUNT
from servers.clouds import SECRET, WRONG, each
from servers.wire import INDEX, JOURNAL, MANIFEST, PART, flipped, once
from support.command import fails, finish, load, mega, start, wait_until
from support.models import flip_byte, read_digests, tree, write_model
from support.pushes import LEASE, SHARD, is_at, load_beside_a_push, moved
from support.training import Trainer

both = each("gs", "az")


@pytest.fixture
def dest(cloud):
    return cloud.url("llama/")


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model", 1, 1, 1000)
    return tmp_path / "model"


@pytest.fixture
def successor(tmp_path):
    """Another version of `folder`, with the same sizes."""
    write_model(tmp_path / "next", 1, 1, 1000, seed=1)
    return tmp_path / "next"


@pytest.fixture(scope="module")
def _wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_model(folder, 1, 1, PART + 5_000_000)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def wide(_wide, tmp_path):
    """One shard of two parts."""
    return shutil.copytree(_wide, tmp_path / "wide")


def bytes_in_parts(cloud):
    return sum(call.size for call in cloud.seen("part"))


def killed_at(cloud, wanted, folder, dest):
    """Kills a push once the store has acted on the request that is `wanted`."""
    pushes = []

    def kill(call):
        call.forward()
        wait_until(lambda: pushes)
        pushes[0].kill()

    cloud.script = once(wanted, kill)
    pushes.append(start("push", folder, dest, **LEASE))
    assert finish(pushes[0]).returncode < 0
    cloud.reset()


def assert_published(cloud, folder, key="llama"):
    assert cloud.files(key) == tree(folder)
    assert mega("verify", cloud.url(key))["verified"]
    assert cloud.kind != "gs" or not cloud.uploads


@both
def test_a_push_publishes_what_another_client_reads_and_then_has_nothing_to_do(cloud, dest, folder):
    (folder / "docs").mkdir()
    (folder / "docs/a b ü+[1]~%20&=?#*.md").write_text("odd")
    (folder / "empty").touch()
    assert len(moved(mega("push", folder, dest, "--dry-run"))) == 5 and not cloud.names()
    pushed = mega("push", folder, dest)
    assert moved(pushed) == dict.fromkeys(tree(folder), "uploaded") and "warning" not in pushed["stderr"]
    assert_published(cloud, folder)
    assert json.loads(cloud.get(f"llama/{MANIFEST}"))["location"] == dest
    completed = [call.name for call in cloud.log if call.is_write and call.action != "part" and call.name != JOURNAL]
    assert completed[-2:] == [INDEX, MANIFEST]
    assert load(dest)["tensors"] == read_digests(folder)
    cloud.reset()
    assert moved(mega("push", folder, dest)) == {}
    assert {call.name for call in cloud.log if call.is_write} <= {JOURNAL, MANIFEST}


@both
def test_what_changed_on_either_side_is_sent_and_what_went_is_deleted(cloud, dest, folder):
    for name in ("old.txt", "gone already.txt", "shrinks.txt"):
        (folder / name).write_text(name)
    cloud.put("llama/notes.txt", b"a stranger's")
    mega("push", folder, dest)
    for name in ("old.txt", "gone already.txt"):
        (folder / name).unlink()
    (folder / "shrinks.txt").write_text("")
    flip_byte(folder / SHARD, 500)
    cloud.put("llama/config.json", b"{}")
    cloud.delete("llama/gone already.txt")
    assert "config.json" in fails("conflict", "push", folder, dest, "--delete")
    actions = moved(mega("push", folder, dest, "--delete", "--force"))
    assert actions == dict.fromkeys([SHARD, "config.json", "shrinks.txt"], "uploaded") | {"old.txt": "deleted"}
    assert cloud.files() == tree(folder) | {"notes.txt": b"a stranger's"}
    assert load(dest)["tensors"] == read_digests(folder)


@each("az")
def test_azure_copies_the_parts_of_a_changed_shard_that_it_has(cloud, dest, wide):
    mega("push", wide, dest)
    flip_byte(wide / SHARD, PART + 4_900_000)
    cloud.reset()
    pushed = mega("push", wide, dest)
    assert moved(pushed) == {SHARD: "uploaded"} and "warning" not in pushed["stderr"]
    assert bytes_in_parts(cloud) == pushed["stats"]["bytes_uploaded"] == (wide / SHARD).stat().st_size - PART
    assert cloud.files() == tree(wide)


@pytest.mark.parametrize("login", ["key", "signature", "token"])
@each("az")
def test_azure_copies_from_a_base_with_each_kind_of_login(cloud, dest, folder, monkeypatch, login):
    if login != "key":
        monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
        setting = ("AZURE_STORAGE_TOKEN", SECRET) if login == "token" else ("AZURE_STORAGE_SAS_TOKEN", cloud.sas())
        monkeypatch.setenv(*setting)
        cloud.accepts = SECRET.__eq__
    mega("push", folder, cloud.url("a b+ü%20"))
    cloud.reset()
    pushed = mega("push", folder, dest, "--base", cloud.url("a b+ü%20"))
    assert "warning" not in pushed["stderr"] and pushed["stats"]["bytes_uploaded"] == bytes_in_parts(cloud) == 0
    assert cloud.files() == tree(folder)


@each("az")
def test_a_base_that_changes_under_a_copy_is_not_copied(cloud, dest, folder, successor):
    mega("push", folder, cloud.url("base"))
    cloud.script = once(is_at("copy", SHARD), lambda _: cloud.put(f"base/{SHARD}", (successor / SHARD).read_bytes()))
    assert f"base/{SHARD}" in fails("changed", "push", folder, dest, "--base", cloud.url("base"))
    assert {call.status for call in cloud.seen("copy") if call.name == SHARD} == {412} and not cloud.files()


@both
def test_a_store_that_cannot_copy_gets_whole_files_and_a_warning(cloud, dest, folder):
    cloud.can_copy = False
    mega("push", folder, cloud.url("base"))
    pushed = mega("push", folder, dest, "--base", cloud.url("base"))
    assert pushed["stats"]["bytes_reused"] == 0 and pushed["stderr"].count("warning") == 1
    assert_published(cloud, folder)


@pytest.mark.alone
@pytest.mark.parametrize("earlier", [False, True], ids=["first version", "later version"])
@both
def test_of_two_pushes_at_once_one_wins(cloud, dest, folder, successor, earlier):
    if earlier:
        mega("push", folder, dest)
        flip_byte(folder / SHARD, 500)
    cloud.reset()

    def script(call):
        if call.action == "put":
            wait_until(lambda: len(cloud.seen("put")) > 1)
        # Otherwise one could be done before the other's first write is served, and both would rightly win.
        if is_at("put", MANIFEST)(call):
            wait_until(lambda: any(push.poll() is not None for push in pushes.values()))

    cloud.script = script
    pushes = {it: start("push", it, dest, "--json", MEGA_STALL_TIMEOUT=2) for it in (folder, successor)}
    outcomes = {json.loads(finish(push).stdout).get("error", {}).get("kind"): it for it, push in pushes.items()}
    assert outcomes.keys() == {None, "conflict"}
    assert_published(cloud, outcomes[None])


@both
def test_a_manifest_that_another_writer_swapped_is_a_conflict(cloud, dest, folder, successor):
    mega("push", folder, dest)
    cloud.script = once(is_at("put", MANIFEST), lambda _: cloud.put(f"llama/{MANIFEST}", b"theirs"))
    fails("conflict", "push", successor, dest)
    assert cloud.get(f"llama/{MANIFEST}") == b"theirs"


@both
def test_the_push_after_a_killed_one_sends_only_the_missing_part(cloud, dest, wide):
    def is_first_part(call):
        if call.name == SHARD and call.action == "part" and call.size < PART:
            call.drop()
        return call.size == PART

    killed_at(cloud, is_first_part, wide, dest)
    assert cloud.names() == {f"llama/{JOURNAL}"}
    assert mega("push", wide, dest, **LEASE)["stats"]["bytes_reused"] >= PART > bytes_in_parts(cloud)
    assert cloud.files() == tree(wide)


@both
def test_the_parts_of_a_killed_push_do_not_get_into_other_files(cloud, dest, folder, successor):
    killed_at(cloud, is_at("part", SHARD), folder, dest)
    mega("push", successor, dest, **LEASE)
    assert_published(cloud, successor)


@both
def test_a_push_killed_as_it_commits_is_changed_until_the_next(cloud, dest, folder, successor):
    mega("push", folder, dest)
    killed_at(cloud, is_at("complete", SHARD), successor, dest)
    assert load_beside_a_push(dest) == "changed"
    mega("push", successor, dest, **LEASE)
    assert_published(cloud, successor)


@both
def test_a_push_that_wakes_after_a_takeover_spoils_nothing(cloud, dest, folder, successor):
    """The second push restores the old model, so it has no reason to write the shard."""
    release, slow = threading.Event(), cloud.open_door(f"http://{cloud.doors[0].upstream}")

    def hold_from_the_completion_on(call):
        if call.door is slow and any(it.door is slow for it in cloud.seen("complete")):
            release.wait(60)

    mega("push", folder, dest)
    cloud.script = hold_from_the_completion_on
    cloud.configure(endpoint=slow.url)
    sleeper = start("push", successor, dest, **LEASE)
    try:
        wait_until(lambda: any(call.door is slow and call.name == SHARD for call in cloud.seen("complete")))
        cloud.configure()
        mega("push", folder, dest, **LEASE)
    finally:
        release.set()
        assert finish(sleeper).returncode
    cloud.reset()
    assert_published(cloud, folder)


@pytest.mark.parametrize("fault", ["throttled", "reply lost"])
@both
def test_a_push_outlasts_a_fault_at_each_write(cloud, dest, folder, successor, fault):
    tries = collections.Counter()

    def strike(call):
        tries[step := (call.action, call.name, b"committing" in call.body)] += 1
        if tries[step] == 1 and fault == "throttled":
            call.refuse(429 if cloud.kind == "gs" else 503, "SlowDown")
        elif tries[step] == 1:
            call.forward()
            call.drop()

    (folder / "old.txt").write_text("soon gone")
    mega("push", folder, dest)
    cloud.script = lambda call: call.is_write and strike(call)
    mega("push", successor, dest, "--delete")
    assert_published(cloud, successor)


@pytest.mark.parametrize(("action", "name"), [("part", SHARD), ("put", MANIFEST)])
@both
def test_what_is_damaged_on_the_way_is_sent_again(cloud, dest, folder, action, name):
    cloud.script = once(is_at(action, name), lambda call: setattr(call, "body", flipped(call.body, 500)))
    mega("push", folder, dest)
    assert_published(cloud, folder)


@both
def test_a_refused_completion_is_shown_and_leaves_the_old_model(cloud, dest, folder, successor):
    mega("push", folder, dest)
    cloud.script = lambda call: call.action == "complete" and call.refuse(403, "RetentionPolicyNotMet")
    assert "RetentionPolicyNotMet" in fails("access_denied", "push", successor, dest)
    assert_published(cloud, folder)


@both
def test_a_missing_bucket_and_a_wrong_secret_are_named(cloud, dest, folder):
    assert "absent" in fails("not_found", "push", folder, f"{cloud.kind}://absent/llama")
    cloud.configure(secret=WRONG)
    message = fails("access_denied", "push", folder, dest)
    assert dest in message and WRONG not in message and not cloud.names()


@both
def test_a_manifest_written_in_the_bucket_spares_the_first_push(cloud, dest, folder):
    cloud.upload(folder)
    assert mega("verify", dest)["verified"]
    assert mega("manifest", dest)["path"] == dest + MANIFEST
    assert_published(cloud, folder)
    assert moved(mega("push", folder, dest)) == {}


@both
def test_steps_are_pushed_as_patches(cloud, tmp_path):
    trainer = Trainer(tmp_path / "trained", tensors=1, elements=200_000, shards=1)
    live, next_one = cloud.url("live/"), cloud.url("next/")
    mega("push", trainer.folder, live)
    mega("push", trainer.step().folder, live, "--patch-only")
    pushed = mega("push", trainer.step().folder, next_one, "--base", live, "--patch-only")
    assert pushed["stats"]["bytes_uploaded"] < 0.01 * trainer.size
    assert load(next_one, MEGA_CACHE_DIR="new")["tensors"] == trainer.digests
    assert mega("verify", next_one)["verified"]
