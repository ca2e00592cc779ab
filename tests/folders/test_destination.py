"""`prefetch --to` and `convert` in a folder that also holds files of the user's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from servers.faults import held
from support.command import ROOT, attempt, fails, finish, load, mega, prefetch, run, start, wait_until, warnings
from support.models import FIXTURES, flip_byte, shard_name, snapshot, tree, write_model

LEDGER = ".mega-files.json"
COMMANDS = {
    "to": lambda source, folder: ["prefetch", source, "--to", folder],
    "convert": lambda source, folder: ["convert", source, folder, "--format", "safetensors", "--shard-size", "2000"],
}
SHARD = shard_name(1, 2)


@pytest.fixture(params=COMMANDS)
def command(request):
    """The arguments that write a source into a folder. Both commands give the files the same names."""
    return COMMANDS[request.param]


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def model_at(folder, seed=0, shards=2, files=None):
    digests = write_model(Path(folder), shards, tensors=2, size=1000, seed=seed)
    write(folder, files or {})
    return digests


def state(folder):
    """Differs after any write to a file below `folder`, or a new name there."""
    return {path: None if path.is_dir() else times for path, times in snapshot(Path(folder)).items()}


def refused(arguments, folder="out"):
    before = state(folder)
    message = fails("conflict", *arguments)
    assert state(folder) == before
    return message


def test_identical_files_stay_the_users(command):
    model_at("a")
    new = model_at("b", seed=1, shards=3)
    mega(*command("a", "scratch"))
    shutil.copytree("scratch", "out", ignore=shutil.ignore_patterns(LEDGER))
    before = state("out")
    mega(*command("a", "out"))
    assert state("out") == before
    message = refused(command("b", "out"))
    assert "--force" in message and ("config.json" in message or "index.json" in message)
    mega(*command("b", "out"), "--force")
    assert load("out")["tensors"] == new


@pytest.mark.parametrize("source", ["a", "b"])
@pytest.mark.parametrize("how", ["in place", "by rename", "by a link"])
def test_an_edited_file_is_replaced_only_by_force(command, source, how):
    digests = {"a": model_at("a"), "b": model_at("b", seed=1)}
    mega(*command("a", "out"))
    model_at("tuned", seed=2)
    shard, tuned = Path("out", SHARD), Path("tuned", SHARD).absolute()
    mine = tuned.read_bytes()
    if how == "in place":
        shard.write_bytes(mine)
    elif how == "by rename":
        os.utime(shutil.copy(tuned, "new"), ns=(0, shard.stat().st_mtime_ns))
        os.replace("new", shard)
    else:
        shard.unlink()
        shard.symlink_to(tuned)
    message = refused(command(source, "out"))
    assert SHARD in message and "--force" in message
    mega(*command(source, "out"), "--force")
    assert load("out")["tensors"] == digests[source] and tuned.read_bytes() == mine
    mega(*command("b" if source == "a" else "a", "out"))


def test_force_removes_only_the_weights_that_would_hide_the_model():
    model_at("out", files={"notes.txt": "mine", "head.pt": "mine too"})
    expected = model_at("single", seed=1, shards=1)
    Path("single/model.safetensors.index.json").unlink()
    Path("single", shard_name(1, 1)).rename("single/model.safetensors")
    assert "other weights" in refused(["prefetch", "single", "--to", "out"])
    prefetch("single", "--to", "out", "--force")
    assert tree("out") == tree("single") | {"notes.txt": b"mine", "head.pt": b"mine too"}
    assert load("out")["tensors"] == expected


@pytest.mark.parametrize("flags", [[], ["--force"]], ids=str)
def test_nothing_is_written_through_a_linked_subfolder(command, flags):
    model_at("a", files={"extra/deep/vocab.txt": "new"})
    write("elsewhere", {"deep/vocab.txt": "mine"})
    os.mkdir("out")
    os.symlink("../elsewhere", "out/extra")
    assert "link" in refused([*command("a", "out"), *flags])
    os.unlink("elsewhere/deep/vocab.txt")
    assert "link" in refused([*command("a", "out"), *flags])
    assert tree("elsewhere") == {}


def test_nothing_is_removed_through_a_linked_subfolder(command):
    model_at("a", files={"extra/deep/vocab.txt": "old"})
    model_at("b", seed=1)
    mega(*command("a", "out"))
    os.rename("out/extra", "elsewhere")
    os.symlink("../elsewhere", "out/extra")
    mega(*command("a", "out"))
    mega(*command("b", "out"), "--force")
    assert tree("elsewhere") == {"deep/vocab.txt": b"old"} and Path("out/extra").is_symlink()


def test_links_in_the_place_of_megas_own_files_lead_nowhere(command):
    model_at("a")
    write("elsewhere", {"file": "mine"})
    os.mkdir("out")
    os.symlink("../elsewhere", "out/.mega-staging")
    os.symlink("../elsewhere/file", f"out/{LEDGER}")
    mega(*command("a", "out"))
    assert os.listdir("elsewhere") == ["file"] and tree("elsewhere") == {"file": b"mine"}


def test_subfolders_that_mega_made_go_once_they_are_empty(command):
    model_at("a", files=dict.fromkeys(["made/deep/x.txt", "shared/x.txt", "users/x.txt", "p", "q/x.txt"], "a"))
    model_at("b", files={"p/x.txt": "b", "q": "b"})
    os.makedirs("out/users")
    mega(*command("a", "out"))
    write("out", {"shared/notes.txt": "mine"})
    mega(*command("b", "out"))
    assert {path.name for path in Path("out").iterdir() if path.is_dir()} == {"shared", "users", "p"}
    assert tree("out").items() > {"shared/notes.txt": b"mine", "p/x.txt": b"b", "q": b"b"}.items()


def test_a_folder_of_the_users_is_never_replaced_by_a_file(command):
    model_at("a")
    write("out", {"config.json/notes.txt": "mine"})
    assert "is a folder" in refused([*command("a", "out"), "--force"])


@pytest.mark.parametrize("flags", [[], ["--cache-local"]], ids=str)
def test_a_destination_inside_its_source_is_not_copied_into_itself(command, flags):
    expected = model_at("a", files={"extra/vocab.txt": "words"})
    mega(*command("a", "a/out"), *flags)
    first = tree("a/out")
    mega(*command("a", "a/out"), *flags)
    assert tree("a/out") == first and load("a/out")["tensors"] == expected


def test_a_source_inside_its_destination_stays(command):
    model_at("a")
    inner = model_at("a/checkpoint-5", seed=1, files={"optimizer.pt": "state"})
    prefetch("a", "--to", "out", "--all")
    mega(*command("out/checkpoint-5", "out"), "--force")
    assert tree("out/checkpoint-5") == tree("a/checkpoint-5") and load("out")["tensors"] == inner


def test_a_folder_that_mega_cannot_parse_is_copied_and_replaced():
    write("a", {"config.json": "{}", "model.onnx": "\x08\x07" + "a" * 200, "model.onnx_data": "a" * 200})
    write("b", {"config.json": "{}", "model.onnx": "\x08\x07" + "b" * 200, "é x/y.weird": "b"})
    for source in "ab":
        assert tree(prefetch(source, "--to", "out")) == tree(source)


def test_a_conversion_carries_every_companion_and_names_what_it_leaves_out():
    extras = {"spk_dict.pt": "voices", "qformer_tokenizer/vocab.txt": "words", "LICENSE": "terms"}
    model_at("a", files=extras | {"optimizer.pt": "state"})
    assert "optimizer.pt" in mega("convert", "a", "out")["left_out"]
    assert tree("out").items() > {name: text.encode() for name, text in extras.items()}.items()


@pytest.mark.parametrize("keeps_a_file", [False, True])
def test_a_manifest_is_not_left_to_contradict_the_folder(command, keeps_a_file):
    model_at("a", files={"vocab.txt": "same"} if keeps_a_file else {})
    new = model_at("b", seed=1, files={"vocab.txt": "same"} if keeps_a_file else {})
    mega(*command("a", "out"))
    mega("manifest", "out")
    assert any("mega manifest" in line for line in warnings(mega(*command("b", "out"))))
    assert load("out")["tensors"] == new
    if keeps_a_file:
        assert "vocab.txt" in json.loads(Path("out/mega.manifest.json").read_text())["files"]
        mega("verify", "out")


def test_a_repair_leaves_the_manifest_as_it_is():
    model_at("a")
    mega("manifest", prefetch("a", "--to", "out"))
    before = tree("out")
    flip_byte(Path("out", SHARD), 1500)
    assert tree(prefetch("a", "--to", "out")) == before


@pytest.mark.parametrize("evidence", ["size", "manifest", "other weights"])
def test_a_refusal_comes_before_the_weights_are_fetched(store, model, evidence):
    mega("manifest", model.folder)
    os.mkdir("out")
    if evidence == "manifest":
        flip_byte(Path(shutil.copy(model.shard(2), "out")), 1 << 20)
    else:
        write("out", {"config.json" if evidence == "size" else "model.mega.index.json": "mine"})
    refused(["prefetch", model.url, "--to", "out"])
    assert store.moved < 1 << 20


def test_a_file_that_the_user_writes_meanwhile_is_not_replaced(store, model, command):
    with held(store, lambda path: 1 << 20):
        process = start(*command(model.url, "out"), "--json")
        wait_until(lambda: any(request.is_bulk for request in store.log))
        write("out", {"config.json": "mine"})
    assert json.loads(finish(process).stdout)["error"]["kind"] == "conflict"
    assert tree("out") == {"config.json": b"mine"}


@pytest.mark.parametrize("url", ["s3://models/x/", "s3:/models/x", "https://me:made-up@127.0.0.1/x?sig=made-up"])
def test_a_url_is_no_destination(store, model, command, url):
    message = fails("invalid_argument", *command(model.url, url))
    assert "mega push" in message and "made-up" not in message
    assert not store.log and not list(Path().glob("*:"))


def test_copies_follow_the_umask(store, folder, command):
    model_at(folder, files={"extra/vocab.txt": "words"})
    mega(*command("s3://models/m", "out"), preexec_fn=lambda: os.umask(0o027))
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in Path("out").rglob("*")} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_the_first_releases_ledger_still_says_what_is_megas():
    out = Path(shutil.copytree(FIXTURES / "cache-v1/model", "out"))
    ledger = json.loads((out / LEDGER).read_text())
    for name, row in ledger["files"].items():
        status = (out / name).stat()
        row["stamp"] = f"{status.st_ino} {status.st_size} {status.st_mtime_ns // 10**9}.{status.st_mtime_ns % 10**9:09}"
    (out / LEDGER).write_text(json.dumps(ledger))
    model_at("b", shards=3)
    assert tree(prefetch("b", "--to", out)) == tree("b")


@pytest.mark.sampled
def test_a_run_that_is_killed_at_any_change_needs_no_clean_up_and_no_force(command, tmp_path):
    flags = ["-shared", "-fPIC", "-O1", "-fno-delete-null-pointer-checks"]
    subprocess.run(["cc", *flags, ROOT / "tests/fakes/disk.c", "-o", "disk.so", "-ldl"], check=True)
    disk = {"LD_PRELOAD": tmp_path / "disk.so", "FAKE_DISK": tmp_path / "out"}
    versions = [model_at("a", files={"old/x.txt": "a"}), model_at("b", seed=1, files={"new/x.txt": "b"})]
    mega(*command("a", "clean"))
    mega(*command("a", "out"))
    trace = run(*command("b", "out"), **disk, FAKE_TRACE=1).stderr.splitlines()
    calls = [line.removeprefix("disk call: ") for line in trace if line.startswith("disk call: ")]
    changes = [number for number, call in enumerate(calls, 1) if call in ("rename", "unlink", "rmdir")]
    assert len(changes) > 10
    mega(*command("a", "out"))
    for number in changes:
        assert run(*command("b", "out"), **disk, FAKE_NTH=number).returncode == -9
        loaded = attempt("load", "out", "--digest", MEGA_SETTLE_TIME=0)
        assert "error" in loaded or loaded["tensors"] in versions
        mega(*command("a", "out"))
        assert tree("out") == tree("clean") and sorted(os.listdir("out")) == sorted(os.listdir("clean")), number


def test_a_copy_of_a_model_with_a_manifest_is_not_pushed_once_it_has_rotted(folder):
    model_at(folder)
    mega("manifest", folder)
    flip_byte(prefetch("s3://models/m", "--to", "out") / SHARD, 1500)
    assert SHARD in fails("corrupt", "push", "out", "pushed")
