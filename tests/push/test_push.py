"""What a push publishes, skips, deletes and refuses, in a bucket and in a folder."""

import json
import os
import shutil
import signal
import threading

import mega_loader
import pytest
from servers.wire import INDEX, JOURNAL, MANIFEST, PART, once
from support.command import fails, finish, load, mega, result, start, wait_until
from support.models import LFS_POINTER, contents, flip_byte, read_digests, shard_name, tree, write_model
from support.pushes import Folder, load_beside_a_push, moved
from support.writers import write_pipeline


@pytest.fixture(params=["bucket", "folder"])
def dest(request, tmp_path):
    return request.getfixturevalue("site") if request.param == "bucket" else Folder(tmp_path / "out/deep")


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model", size=1000)
    return tmp_path / "model"


def test_a_push_publishes_every_visible_file_as_it_is(folder, dest, tmp_path):
    for name, data in {"docs/a b ü+[1]~%20&=?#*.md": b"odd", "empty": b"", ".env": b"x", ".git/HEAD": b"x"}.items():
        Folder(folder).put(name, data)
    (folder / shard_name(1)).rename(tmp_path / "blob")
    (folder / shard_name(1)).symlink_to(tmp_path / "blob")
    Folder(tmp_path / "elsewhere").put("vocab.txt", b"linked")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    expected = {k: v for k, v in tree(folder).items() if k[0] != "."} | {"linked/vocab.txt": b"linked"}
    pushed = mega("push", folder, dest.source, "--follow-links")
    assert dest.files() == expected and moved(pushed) == dict.fromkeys(expected, "uploaded")
    assert (pushed["stats"]["bytes_uploaded"], pushed["stats"]["bytes_reused"]) == (sum(map(len, expected.values())), 0)
    assert not pushed["dry_run"] and "warning" not in pushed["stderr"]
    assert set(mega("verify", dest.source)["files"]) == expected.keys()
    assert load(dest.source)["tensors"] == read_digests(folder)
    assert moved(mega("push", folder, dest.source, "--follow-links")) == {}


def test_files_are_skipped_by_content_not_by_size_or_time(folder, dest):
    mega("push", folder, dest.source)
    os.utime(folder / shard_name(1), (0, 0))
    flip_byte(folder / shard_name(2), 2000)
    assert moved(mega("push", folder, dest.source)) == {shard_name(2): "uploaded"}
    assert dest.files() == tree(folder)


def test_only_the_replaced_shards_are_deleted(folder, dest, tmp_path):
    strangers = {"notes.txt": b"mine", "checkpoint-9/model.safetensors": b"mine too"}
    for name, data in strangers.items():
        dest.put(name, data)
    mega("push", folder, dest.source)
    expected = write_model(tmp_path / "next", shards=2, size=1000)
    deleted = [name for name, action in moved(mega("push", "next", dest.source)).items() if action == "deleted"]
    assert sorted(deleted) == [shard_name(number) for number in (1, 2, 3)]
    assert dest.files() == tree(tmp_path / "next") | strangers and load(dest.source)["tensors"] == expected


def test_files_changed_behind_the_manifest_are_uploaded_again_by_force(folder, dest):
    mega("push", folder, dest.source)
    dest.put(shard_name(1), (folder / shard_name(2)).read_bytes())
    dest.delete(shard_name(3))
    assert shard_name(1) in fails("conflict", "push", folder, dest.source)
    pushed = mega("push", folder, dest.source, "--force")
    assert moved(pushed) == {shard_name(1): "uploaded", shard_name(3): "uploaded"}
    assert dest.files() == tree(folder)


def test_a_manifest_that_came_with_the_folder_is_not_believed(folder, dest):
    mega("manifest", folder)
    mega("push", folder, dest.source)
    expected = write_model(folder, size=1000, seed=1)
    assert MANIFEST not in moved(mega("push", folder, dest.source))
    assert load(dest.source)["tensors"] == expected


def test_a_push_replaces_a_damaged_manifest(folder, dest):
    mega("push", folder, dest.source)
    dest.put(MANIFEST, b'{"format": "mega-man')
    mega("push", folder, dest.source)
    assert mega("verify", dest.source)["verified"]


def test_a_dry_run_tells_what_would_move_and_moves_nothing(folder, dest):
    assert len(moved(mega("push", folder, dest.source, "--dry-run"))) == 5 and not dest.names()
    mega("push", folder, dest.source)
    before = dest.files()
    flip_byte(folder / shard_name(2), 2000)
    (folder / "config.json").unlink()
    plan = mega("push", folder, dest.source, "--dry-run", "--delete")
    assert plan["dry_run"] and moved(plan) == {shard_name(2): "uploaded", "config.json": "deleted"}
    assert dest.files() == before and mega("push", folder, dest.source, "--delete")["files"] == plan["files"]


def test_everything_is_staged_before_anything_is_published(folder, site, tmp_path):
    (folder / "old.txt").write_text("soon gone")
    mega("push", folder, site.source)
    write_model(tmp_path / "next", size=1002, seed=1)
    (tmp_path / "next" / INDEX).write_text((folder / INDEX).read_text() + "\n")
    site.reset()
    mega("push", "next", site.source, "--delete")

    def step(exchange):
        if exchange.name == JOURNAL:
            return json.loads(exchange.body)["state"] if exchange.action == "put" else "unlock"
        return f"{exchange.action} {exchange.name}" if exchange.name in (INDEX, MANIFEST) else exchange.action

    steps = [step(exchange) for exchange in site.log if exchange.is_write]
    order = ["part", "committing", "complete", f"complete {INDEX}", f"put {MANIFEST}", "delete", "unlock"]
    assert steps[0] == "staging" and steps.count("complete") == 4
    assert [step for step in steps if step in order] == sorted(filter(order.__contains__, steps), key=order.index)
    assert all(exchange.is_conditional_put for exchange in site.seen("put"))
    assert all("/moon-1/s3/aws4_request" in exchange.headers["authorization"] for exchange in site.log)


def test_parts_are_equal_and_go_side_by_side(site, tmp_path):
    write_model(tmp_path / "model", shards=1, size=9_000_000)
    site.script = once(
        lambda exchange: exchange.size == PART,
        lambda _: wait_until(lambda: sum(exchange.size == PART for exchange in site.log) > 1),
    )
    mega("push", "model", site.source, MEGA_STALL_TIMEOUT=100)
    sizes = {part.query["partNumber"]: part.size for part in site.seen("part") if part.name == shard_name(1, 1)}
    assert sizes == {"1": PART, "2": PART, "3": (tmp_path / "model" / shard_name(1, 1)).stat().st_size - 2 * PART}


@pytest.mark.parametrize("harm", ["truncated", "pointer", "missing"])
def test_a_broken_shard_is_refused_before_anything_is_sent(folder, site, harm):
    path = folder / shard_name(2)
    path.write_bytes(LFS_POINTER if harm == "pointer" else path.read_bytes()[:-1])
    if harm == "missing":
        path.unlink()
    error = json.loads(finish(start("push", folder, site.source, "--json")).stdout)["error"]
    assert error["kind"] in ("invalid_format", "corrupt", "not_found") and path.name in error["message"]
    assert not any(exchange.is_write for exchange in site.log)


def test_a_folder_without_weights_cannot_wipe_a_model(folder, dest, tmp_path):
    mega("push", folder, dest.source)
    Folder(tmp_path / "bare").put("notes.txt", b"no weights")
    (tmp_path / "empty").mkdir()
    for name in ("empty", "absent"):
        assert name in fails("not_found", "push", name, dest.source, "--delete")
    assert moved(mega("push", "bare", dest.source)) == {"notes.txt": "uploaded"}
    assert dest.files() == tree(folder) | tree(tmp_path / "bare")


def test_a_missing_bucket_and_a_wrong_key_are_named(folder, site):
    assert "NoSuchBucket" in fails("not_found", "push", folder, "s3://absent/m")
    message = fails("access_denied", "push", folder, site.source, AWS_SECRET_ACCESS_KEY="not-the-right-one")
    assert site.source in message and "not-the-right-one" not in message


def test_a_folder_pushed_onto_or_into_itself_comes_to_no_harm(folder):
    before = contents(folder)
    assert "onto itself" in fails("invalid_argument", "push", folder, folder)
    assert moved(mega("push", folder, folder / "copy")).keys() == before.keys()
    assert moved(mega("push", folder, folder / "copy")) == {}
    assert {name: (folder / name).read_bytes() for name in before} == before and not (folder / "copy/copy").exists()


def test_editing_the_folder_afterwards_does_not_reach_a_local_copy(folder):
    mega("push", folder, "v1")
    assert "warning" in mega("push", folder, "v2", "--base", "v1")["stderr"]
    flip_byte(folder / shard_name(1), 2000)
    mega("push", folder, "v1")
    assert mega("verify", "v1")["verified"] and mega("verify", "v2")["verified"]


def test_a_local_push_locks_its_folder_until_it_dies(folder, tmp_path):
    new = write_model(tmp_path / "new", size=8_000_000, seed=1)
    mega("push", folder, "out")
    first = start("push", "new", "out")
    try:
        wait_until((tmp_path / "out/.mega-push").exists)
        first.send_signal(signal.SIGSTOP)
        fails("conflict", "push", folder, "out")
    finally:
        first.kill()
        finish(first)
    assert load("out")["tensors"] == read_digests(folder)
    mega("push", "new", "out")
    assert load("out")["tensors"] == new and Folder(tmp_path / "out").names() == {MANIFEST, *os.listdir("new")}


@pytest.mark.parametrize("earlier", ["pushed", "copied"])
def test_a_half_committed_folder_is_changed_until_the_next_push(folder, tmp_path, earlier):
    new, out = write_model(tmp_path / "new", size=1000, seed=1), Folder(tmp_path / "out")
    mega("push", folder, "out") if earlier == "pushed" else shutil.copytree(folder, "out")
    out.put(JOURNAL, b'{"format": "mega-journal", "version": 1, "state": "committing"}')
    out.put(shard_name(1), (tmp_path / "new" / shard_name(1)).read_bytes())
    fails("changed", "load", "out", MEGA_RETRY_TIMEOUT=0.2, MEGA_STALL_TIMEOUT=0.5)
    fails("changed", "push", "out", "onward", MEGA_RETRY_TIMEOUT=0.2, MEGA_STALL_TIMEOUT=0.5)
    mega("push", "new", "out", *["--force"] * (earlier == "copied"))
    assert load("out")["tensors"] == new and Folder(tmp_path / "out").files() == tree(tmp_path / "new")


def test_python_pushes_as_the_command_does(folder, dest):
    plan, printed = mega_loader.push(folder, dest.source, dry_run=True), mega("push", folder, dest.source, "--dry-run")
    assert plan["dry_run"] and plan["files"] == printed["files"] and plan["stats"].keys() == printed["stats"].keys()
    assert mega_loader.push(str(folder), dest.source)["files"] == plan["files"] and dest.files() == tree(folder)
    with pytest.raises(mega_loader.NotFoundError):
        mega_loader.push(folder / "absent", dest.source)


def test_a_base_needs_a_manifest(folder, site):
    site.upload(folder)
    assert "mega manifest" in fails("not_found", "push", folder, f"{site.source}v2", "--base", site.source)
    mega("manifest", site.source)
    assert mega_loader.push(folder, f"{site.source}v2", base=site.source)["stats"]["bytes_reused"] > 12_000


def test_a_component_of_a_half_committed_pipeline_is_changed(site, tmp_path):
    write_pipeline(tmp_path / "pipeline")
    site.script = lambda exchange: exchange.action == "put" and exchange.name == MANIFEST and exchange.refuse(403, "No")
    fails("access_denied", "push", "pipeline", site.source)
    assert json.loads(site.get(JOURNAL))["state"] == "committing"
    assert load_beside_a_push(f"{site.source}vae") == "changed"


@pytest.mark.alone
def test_writing_a_manifest_does_not_stop_a_push_that_is_staging(folder, site, tmp_path):
    mega("push", folder, site.source)
    site.put("config.json", b"{}")
    new, release = write_model(tmp_path / "new", size=1000, seed=1), threading.Event()
    site.reset()
    site.script = lambda exchange: exchange.action == "part" and release.wait(60)
    push = start("push", "new", site.source, "--json", "--force", MEGA_STALL_TIMEOUT=2)
    wait_until(lambda: site.seen("part"))
    fails("conflict", "manifest", site.source)
    release.set()
    result(push)
    assert load(site.source)["tensors"] == new and site.files() == tree(tmp_path / "new")


def test_a_local_file_that_becomes_a_folder_is_a_conflict_that_changes_nothing(folder, tmp_path):
    (folder / "notes").write_text("a file")
    mega("push", folder, "out")
    before = tree(tmp_path / "out")
    write_model(tmp_path / "new", size=1000, seed=1)
    Folder(tmp_path / "new").put("notes/first.txt", b"in a folder")
    assert "notes" in fails("conflict", "push", "new", "out")
    assert tree(tmp_path / "out") == before
