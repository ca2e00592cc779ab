"""A push destroys nothing at its destination that is not its to replace, and refuses before it writes."""

import json
import shutil

import pytest
from servers.wire import INDEX, JOURNAL, MANIFEST, once
from support.command import fails, finish, load, mega, run, start, wait_until, warnings
from support.models import flip_byte, read_digests, shard_name, snapshot, tree, write_model
from support.pushes import LEASE, Folder, changes, is_at
from support.writers import layers, save

SHARDS = [shard_name(number) for number in (1, 2, 3)]


@pytest.fixture(params=["bucket", "folder"])
def dest(request, tmp_path):
    return request.getfixturevalue("site") if request.param == "bucket" else Folder(tmp_path / "out")


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model", size=1000)
    return tmp_path / "model"


def put_all(dest, files):
    for name, data in files.items():
        dest.put(name, data)


def weights(path, *names, seed=1):
    """Writes a small weight file for each name, and returns the folder's files."""
    for name in names:
        save(path / name, layers(rows=2, seed=seed))
    return tree(path)


def manifest_of(dest):
    return json.loads(dest.get(MANIFEST))


def refused(dest, source, *flags):
    """The message of a push that is a conflict, in a dry run too, and writes nothing."""
    is_local = isinstance(dest, Folder)
    before = snapshot(dest.path) if is_local else dest.reset()
    message = fails("conflict", "push", source, dest.source, *flags)
    assert fails("conflict", "push", source, dest.source, "--dry-run", *flags) == message
    assert snapshot(dest.path) == before if is_local else not any(exchange.is_write for exchange in dest.log)
    return message


def test_files_that_only_a_manifest_listed_stay_even_with_delete(folder, dest):
    (folder / "old.txt").write_text("ours")
    mega("push", folder, dest.source)
    theirs = {"notes.txt": b"a colleague's", "train.py": b"print()"}
    put_all(dest, theirs)
    assert theirs.keys() <= set(mega("manifest", dest.source)["files"])
    (folder / "old.txt").unlink()
    assert changes(mega("push", folder, dest.source)) == {}
    assert changes(mega("push", folder, dest.source, "--delete")) == {"old.txt": "deleted"}
    assert dest.files() == tree(folder) | theirs
    assert set(mega("verify", dest.source)["files"]) == dest.files().keys()


def test_finding_a_file_identical_does_not_make_it_a_pushs_to_delete(folder, dest):
    dest.put("notes.txt", b"a colleague's")
    (folder / "notes.txt").write_bytes(b"a colleague's")
    assert "notes.txt" not in changes(mega("push", folder, dest.source))
    (folder / "notes.txt").unlink()
    assert changes(mega("push", folder, dest.source, "--delete")) == {} and dest.get("notes.txt") == b"a colleague's"


def test_a_manifest_that_does_not_say_who_wrote_what_lets_nothing_else_be_deleted(folder, dest):
    for name in ("notes.txt", "ours.txt"):
        (folder / name).write_text(name)
    mega("push", folder, dest.source)
    dest.put(MANIFEST, json.dumps({k: v for k, v in manifest_of(dest).items() if k != "pushed"}).encode())
    (folder / "notes.txt").unlink()
    pushed = mega("push", folder, dest.source, "--delete")
    assert changes(pushed) == {} and "notes.txt" in warnings(pushed)[0]
    (folder / "ours.txt").unlink()
    assert changes(mega("push", folder, dest.source, "--delete")) == {"ours.txt": "deleted"}


def test_pushing_back_an_edited_copy_keeps_what_the_copy_lacks(dest, tmp_path):
    others = ["model.fp16.safetensors", "pytorch_model.bin", "consolidated.safetensors", "original/consolidated.00.pth"]
    weights(tmp_path / "full", "model.safetensors", *others)
    put_all(Folder(tmp_path / "full"), {"config.json": b"{}", "README.md": b"read me", "LICENSE": b"free"})
    mega("push", "full", dest.source)
    mega("prefetch", dest.source, "--to", "w")
    assert not tree(tmp_path / "w").keys() & set(others)
    (tmp_path / "w/config.json").write_text('{"edited": true}')
    pushed = mega("push", "w", dest.source)
    assert changes(pushed) == {"config.json": "replaced"} and not warnings(pushed)
    assert dest.files() == tree(tmp_path / "full") | {"config.json": b'{"edited": true}'}
    assert set(mega("verify", dest.source)["files"]) == dest.files().keys()

    tuned = save(tmp_path / "w/model.safetensors", layers(rows=2, seed=2))
    pushed = mega("push", "w", dest.source)
    assert changes(pushed) == {"model.safetensors": "replaced"} and "pytorch_model.bin" in warnings(pushed)[0]
    assert load(dest.source)["tensors"] == tuned


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "model.fp16.safetensors", "vae/diffusion_pytorch_model.safetensors"]
)
def test_an_adapter_a_variant_or_a_component_leaves_the_weights(folder, dest, tmp_path, name):
    mega("push", folder, dest.source)
    added = weights(tmp_path / "addition", name)
    assert changes(mega("push", "addition", dest.source)) == {name: "new"}
    assert dest.files() == tree(folder) | added and manifest_of(dest)["files"].keys() == dest.files().keys()
    assert load(dest.source)["tensors"] == read_digests(folder)


def test_each_sharding_and_format_replaces_the_one_before(folder, dest, tmp_path):
    mega("push", folder, dest.source)
    kept = weights(tmp_path / "half", "model.fp16.safetensors") | {"config.json": (folder / "config.json").read_bytes()}
    mega("push", "half", dest.source)
    for seed, name in enumerate(["model.safetensors", "pytorch_model.bin", None, "model.gguf", "model.safetensors"]):
        path = tmp_path / f"version-{seed}"
        expected = save(path / name, layers(rows=2, seed=seed)) if name else write_model(path, 2, size=1000)
        assert not warnings(mega("push", path, dest.source))
        if name == "model.gguf":
            # An export is an addition: it replaces nothing, and is not replaced.
            kept |= tree(path)
            assert dest.files() == kept | tree(tmp_path / f"version-{seed - 1}")
        else:
            assert dest.files() == kept | tree(path)
        assert manifest_of(dest)["files"].keys() == dest.files().keys()
        source = dest.source if name in (None, "model.safetensors") else f"{dest.source.rstrip('/')}/{name}"
        assert load(source)["tensors"] == expected


def test_shards_of_any_name_go_with_their_index(folder, dest, tmp_path):
    for number, name in enumerate(SHARDS):
        (folder / name).rename(folder / f"layers{number}.safetensors")
        (folder / INDEX).write_text((folder / INDEX).read_text().replace(name, f"layers{number}.safetensors"))
    weights(folder, "mtp.safetensors")
    mega("push", folder, dest.source)
    weights(tmp_path / "next", "model.safetensors")
    mega("push", "next", dest.source)
    assert dest.files().keys() == {"model.safetensors", "mtp.safetensors", "config.json"}


def test_a_checkpoint_pushed_to_the_folder_above_it_stays(folder):
    write_model(folder / "checkpoint-500", shards=2, size=1000, seed=1)
    mega("push", folder, "dest", "--all")
    before = tree(folder / "checkpoint-500")
    mega("push", "dest/checkpoint-500", "dest", "--delete")
    assert Folder(folder.with_name("dest")).files() == before | {f"checkpoint-500/{k}": v for k, v in before.items()}
    assert mega("verify", "dest")["verified"]


def test_a_push_does_not_write_into_its_own_source(tmp_path):
    write_model(tmp_path / "out/run", size=1000)
    Folder(tmp_path / "out/run").put("run/config.json", b"would land on the source's")
    assert "part of the folder" in refused(Folder(tmp_path / "out"), "out/run", "--force")


@pytest.mark.parametrize("how", ["never pushed", "replaced since"])
@pytest.mark.parametrize("name", ["README.md", SHARDS[1]])
def test_a_strangers_file_is_replaced_only_by_force(folder, dest, how, name):
    (folder / "README.md").write_text("ours")
    if how == "replaced since":
        mega("push", folder, dest.source)
    theirs = (folder / name).read_bytes()[:-1] + b"!"
    dest.put(name, theirs)
    message = refused(dest, folder)
    assert name in message and "--force" in message and dest.get(name) == theirs
    assert changes(mega("push", folder, dest.source, "--force"))[name] == "replaced" and dest.files() == tree(folder)


def test_identical_files_are_read_once_and_not_sent(folder, site):
    site.upload(folder)
    assert changes(mega("push", folder, site.source)) == {}
    assert sorted(call.name for call in site.seen("get") if call.status < 300) == sorted(tree(folder))
    assert not site.seen("part") and mega("verify", site.source)["verified"]


def test_a_folder_copied_with_its_manifest_is_known_by_content(folder, site, tmp_path):
    mega("push", folder, "staged")
    site.upload(tmp_path / "staged")
    expected = write_model(tmp_path / "next", shards=2, size=1000, seed=1)
    mega("push", "next", site.source)
    assert site.files() == tree(tmp_path / "next") and load(site.source)["tensors"] == expected


def test_what_a_stranger_replaced_or_removed_leaves_the_manifest_and_is_not_deleted(folder, dest, tmp_path):
    put_all(Folder(folder), {"replaced.txt": b"ours", "removed.txt": b"ours", "rewritten.txt": b"ours"})
    mega("push", folder, dest.source)
    theirs = {"replaced.txt": b"mine", SHARDS[0]: b"mine too"}
    put_all(dest, theirs | {"rewritten.txt": b"ours"})
    dest.delete("removed.txt")
    write_model(tmp_path / "next", shards=2, size=1000)
    assert "replaced.txt" in warnings(mega("push", "next", dest.source))[0]
    assert manifest_of(dest)["files"].keys() == {*tree(tmp_path / "next"), "rewritten.txt"}
    assert mega("verify", dest.source)["verified"]
    mega("push", "next", dest.source, "--delete")
    assert dest.files() == tree(tmp_path / "next") | theirs


@pytest.mark.parametrize("ours", ["single", "sharded"])
def test_a_strangers_weights_that_would_rival_the_new_ones_are_a_conflict(folder, dest, tmp_path, ours):
    weights(tmp_path / "single", "model.safetensors")
    source, theirs = (tmp_path / "single", tree(folder)) if ours == "single" else (folder, tree(tmp_path / "single"))
    put_all(dest, theirs)
    rival = INDEX if ours == "single" else "model.safetensors"
    assert rival in refused(dest, source, "--delete")
    assert rival in warnings(mega("push", source, dest.source, "--force"))[0]
    assert dest.files() == theirs | tree(source)


def test_pushed_weights_of_another_name_go_only_with_delete(dest, tmp_path):
    weights(tmp_path / "old", "model.safetensors", seed=0)
    new = weights(tmp_path / "new", "tuned.safetensors")
    mega("push", "old", dest.source)
    assert "--delete" in refused(dest, "new")
    mega("push", "new", dest.source, "--delete")
    assert dest.files() == new


def test_files_left_out_by_choice_are_never_deleted(folder, dest):
    put_all(Folder(folder), {"a.txt": b"a", "b.md": b"b", "train.log": b"log", ".git/HEAD": b"main"})
    mega("push", folder, dest.source, "--all")
    before = dest.files()
    (folder / "a.txt").unlink()
    for flags in (["--exclude-files", "*.txt"], ["--files", "config.json"]):
        assert changes(mega("push", folder, dest.source, "--delete", *flags)) == {}
    assert dest.files() == before and manifest_of(dest)["files"].keys() == before.keys()


def test_a_choice_of_files_cannot_mix_two_versions(folder, dest, tmp_path):
    mega("push", folder, dest.source)
    write_model(tmp_path / "resharded", shards=2, size=1000, seed=1)
    assert INDEX in refused(dest, "resharded", "--exclude-files", INDEX)
    expected = write_model(folder, size=1000, seed=1)
    assert SHARDS[2] in refused(dest, folder, "--exclude-files", SHARDS[2])
    mega("push", folder, dest.source, "--files", "*.safetensors")
    assert load(dest.source)["tensors"] == expected


def test_a_file_does_not_become_a_folder_in_a_bucket_while_it_stays(folder, site):
    (folder / "notes").write_text("a file")
    mega("push", folder, site.source)
    (folder / "notes").unlink()
    Folder(folder).put("notes/first.txt", b"in a folder")
    assert "notes" in refused(site, folder)


def test_a_push_neither_writes_nor_deletes_through_a_link_in_the_destination(folder, tmp_path):
    Folder(folder).put("docs/guide.md", b"first")
    mega("push", folder, "out")
    (tmp_path / "out/docs").rename(tmp_path / "elsewhere")
    (tmp_path / "out/docs").symlink_to(tmp_path / "elsewhere")
    Folder(folder).put("docs/guide.md", b"second")
    assert "is a link" in refused(Folder(tmp_path / "out"), folder, "--force")
    shutil.rmtree(folder / "docs")
    assert changes(mega("push", folder, "out", "--delete")) == {}
    assert tree(tmp_path / "elsewhere") == {"guide.md": b"first"}


def test_a_dry_run_tells_new_replaced_and_deleted_apart(folder, dest):
    (folder / "old.txt").write_text("soon gone")
    mega("push", folder, dest.source)
    (folder / "old.txt").rename(folder / "new.txt")
    flip_byte(folder / SHARDS[0], 2000)
    plan = mega("push", folder, dest.source, "--dry-run", "--delete")
    assert changes(plan) == {"new.txt": "new", SHARDS[0]: "replaced", "old.txt": "deleted"}
    assert {(file["change"], file["action"]) for file in plan["files"]} == {
        ("new", "uploaded"),
        ("replaced", "uploaded"),
        ("deleted", "deleted"),
        ("unchanged", "unchanged"),
    }
    *lines, version, _ = run("push", folder, dest.source, "--dry-run", "--delete").stdout.splitlines()
    assert version == f"version {plan['version']}"
    assert [line.split()[:2] for line in lines] == [["replace", SHARDS[0]], ["new", "new.txt"], ["delete", "old.txt"]]


@pytest.mark.parametrize("name", ["config.json", "README.md", SHARDS[0], "model.safetensors"])
def test_a_strangers_write_while_a_push_sends_is_a_conflict(folder, site, tmp_path, name):
    mega("push", folder, site.source)
    write_model(tmp_path / "next", shards=2, size=1000, seed=1)
    (tmp_path / "next/README.md").write_text("ours")
    site.script = once(is_at("part"), lambda _: site.put(name, b"theirs"))
    assert name in fails("conflict", "push", "next", site.source)
    assert site.files() == tree(folder) | {name: b"theirs"} and not site.uploads()


def test_a_shard_that_a_stranger_writes_during_the_commit_is_not_deleted(folder, site, tmp_path):
    mega("push", folder, site.source)
    write_model(tmp_path / "next", shards=2, size=1000)
    site.script = once(is_at("put", MANIFEST), lambda _: site.put(SHARDS[0], b"theirs"))
    assert SHARDS[0] in warnings(mega("push", "next", site.source))[0]
    assert site.files() == tree(tmp_path / "next") | {SHARDS[0]: b"theirs"}


def kill_push(site, source, wanted):
    """Kills a push of `source` once the store has acted on the first request that is `wanted`."""
    pushes = []

    def kill(exchange):
        exchange.forward()
        wait_until(lambda: pushes)
        pushes[0].kill()
        exchange.drop()

    site.script = once(wanted, kill)
    pushes.append(start("push", source, site.source, **LEASE))
    assert finish(pushes[0]).returncode < 0
    site.settle()
    site.script = None


def test_what_killed_pushes_wrote_is_replaced_without_force(folder, site, tmp_path):
    mega("push", folder, site.source)
    for seed in (1, 2, 3):
        write_model(tmp_path / f"v{seed}", size=1000, seed=seed)
    kill_push(site, "v1", is_at("complete", SHARDS[0]))
    weights(tmp_path / "adapter", "adapter_model.safetensors")
    assert "killed" in refused(site, "adapter")
    kill_push(site, "v2", is_at("part"))
    mega("push", "v3", site.source, **LEASE)
    assert site.files() == tree(tmp_path / "v3")


def test_the_deletions_of_a_killed_push_spare_what_a_stranger_wrote_since(folder, site, tmp_path):
    mega("push", folder, site.source)
    write_model(tmp_path / "next", shards=2, size=1000)
    kill_push(site, "next", is_at("put", MANIFEST))
    site.put(SHARDS[0], b"theirs")
    mega("push", "next", site.source, **LEASE)
    assert site.files() == tree(tmp_path / "next") | {SHARDS[0]: b"theirs"}


def test_what_a_failed_local_commit_wrote_is_replaced_without_force(folder, tmp_path, mounts):
    out = Folder(tmp_path / "out")
    Folder(folder).put("sub/last.txt", b"first")
    mega("push", folder, out.source)
    write_model(folder, size=1000, seed=1)
    Folder(folder).put("sub/last.txt", b"second")
    mounts.make_read_only(out.path / "sub")
    assert "last.txt" in fails("io", "push", folder, out.source, launch=mounts.launch)
    assert out.get(SHARDS[0]) == (folder / SHARDS[0]).read_bytes() and JOURNAL in out.names()
    write_model(folder, size=1000, seed=2)
    out.put(SHARDS[1], b"theirs")
    message = refused(out, folder)
    assert SHARDS[1] in message and SHARDS[0] not in message
    out.delete(SHARDS[1])
    mega("push", folder, out.source)
    assert out.files() == tree(folder)


def test_a_local_journal_without_versions_is_carried_on_from(folder, tmp_path):
    out = Folder(tmp_path / "out")
    put_all(out, {"config.json": b"added by the killed push", "notes.txt": b"a colleague's"})
    journal = {"format": "mega-journal", "version": 1, "state": "committing", "owner": "1", "lease_ms": 0, "beat": 0}
    journal |= {"files": {"config.json": {"upload": None, "sha256": None}}, "stale": ["notes.txt"]}
    out.put(JOURNAL, json.dumps(journal).encode())
    mega("push", folder, out.source)
    assert out.files() == tree(folder) | {"notes.txt": b"a colleague's"}
