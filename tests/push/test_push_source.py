"""Which files of a folder a push takes, what it holds them to, and what it says meanwhile."""

import hashlib
import json
import os
import random
import re
import time

import pytest
from servers.wire import MANIFEST
from support.command import fails, mega, on_terminal, prefetch, run, warnings
from support.models import LFS_POINTER, flip_byte, flip_inside, shard_name, tree, write_model
from support.pushes import Folder, changes
from support.writers import layers, raw, save

SHARD = shard_name(2)


@pytest.fixture
def local(tmp_path):
    write_model(tmp_path / "model", size=1000)
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return Folder(tmp_path / "out")


@pytest.fixture
def refused(site, out):
    """The message of a push that fails alike to a folder, to a bucket and in a dry run, having written nothing."""

    def refused(kind, source, *flags):
        site.reset()
        places = [[out.source], [site.source], [site.source, "--dry-run"]]
        [message] = {fails(kind, "push", source, *place, *flags) for place in places}
        assert not out.path.exists() and not any(exchange.is_write for exchange in site.log)
        return message

    return refused


def write_all(folder, files):
    for name, data in files.items():
        Folder(folder).put(name, data)


def save_later(path, data):
    """Writes in place, with a time that even a coarse clock tells from what came before."""
    path.chmod(0o644)
    path.write_bytes(data)
    os.utime(path, (time.time() + 1,) * 2)


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_rot_under_a_manifest_is_refused_and_an_edit_is_pushed(local, out, refused, name):
    mega("manifest", local)
    flip_byte(local / name, (local / name).stat().st_size - 2)
    assert name in refused("corrupt", local, "--force")
    save_later(local / name, (local / name).read_bytes())
    mega("push", local, out.source)
    assert out.get(name) == (local / name).read_bytes()


@pytest.mark.parametrize("described, pushed", [("model", "."), (".", "model")], ids=["below", "above"])
def test_a_manifest_below_or_just_above_the_folder_counts_too(tmp_path, refused, described, pushed):
    write_model(tmp_path / "top/model", size=1000)
    mega("push", tmp_path / "top" / described, tmp_path / "copy" / described)
    flip_byte(tmp_path / "copy/model" / SHARD, 2000)
    assert SHARD in refused("corrupt", tmp_path / "copy" / pushed)


def test_a_damaged_manifest_in_the_folder_is_refused(local, refused):
    (local / MANIFEST).write_text('{"format": "mega-manifest", "vers')
    assert MANIFEST in refused("corrupt", local)


@pytest.mark.parametrize("form", ["mega", "pytorch"])
def test_a_file_that_fails_its_own_crcs_is_not_given_fresh_checksums(tmp_path, refused, form):
    tensors, folder = layers(), tmp_path / form
    if form == "mega":
        save(tmp_path / "source/model.safetensors", tensors)
        mega("convert", "source", folder)
    else:
        save(folder / "model.safetensors", tensors)
        save(folder / "pytorch_model.bin", tensors)
    [path] = [path for path in folder.iterdir() if path.suffix in (".mega", ".bin")]
    flip_inside(path, raw(tensors["layers.2.w"]))
    message = refused("corrupt", folder)
    assert path.name in message and "layers.2.w" in message
    assert path.name in fails("corrupt", "manifest", path)


@pytest.mark.parametrize("how", ["prefetched", "in another cache", "linked to", "copied"])
@pytest.mark.parametrize("upload", ["pushed", "plain"])
def test_rot_in_what_came_from_the_cache_is_refused(local, site, refused, tmp_path, monkeypatch, how, upload):
    mega("push", local, site.source) if upload == "pushed" else site.upload(local)
    source = prefetch(site.source, *["--to", "copy"] * (how == "copied"))
    if how == "in another cache":
        monkeypatch.setenv("MEGA_CACHE_DIR", str(tmp_path / "other-cache"))
    if how == "linked to":
        (tmp_path / "links").mkdir()
        for path in source.iterdir():
            (tmp_path / "links" / path.name).symlink_to(path)
        source = tmp_path / "links"
    mega("push", source, "sound")
    assert Folder(tmp_path / "sound").files() == tree(local)
    flip_byte(source / SHARD, 2000)
    assert SHARD in refused("corrupt", source)
    save_later(source / SHARD, (source / SHARD).read_bytes())
    assert changes(mega("push", source, "sound")) == {SHARD: "replaced"}


def hub_name(name, data):
    blob = hashlib.sha256(data) if name.endswith(".safetensors") else hashlib.sha1(b"blob %d\0%s" % (len(data), data))
    return blob.hexdigest()


@pytest.mark.parametrize("layout", ["snapshot", "local dir"])
@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_what_the_hubs_client_downloaded_is_held_to_the_hubs_hashes(local, refused, tmp_path, layout, name):
    files, repository = tree(local), tmp_path / "hub/models--org--name"
    source = repository / "snapshots" / ("c" * 40) if layout == "snapshot" else local
    source.mkdir(parents=True, exist_ok=True)
    for each, data in files.items():
        if layout == "snapshot":
            Folder(repository / "blobs").put(hub_name(each, data), data)
            (source / each).symlink_to(f"../../blobs/{hub_name(each, data)}")
        else:
            note = f"{'c' * 40}\n{hub_name(each, data)}\n{time.time()}\n"
            Folder(source).put(f".cache/huggingface/download/{each}.metadata", note.encode())
    mega("push", source, "sound")
    assert Folder(tmp_path / "sound").files() == files
    flip_byte(source / name, len(files[name]) - 2)
    assert name in refused("corrupt", source)
    save_later(source / name, (source / name).read_bytes())
    assert changes(mega("push", source, "sound")) == {name: "replaced"}


@pytest.mark.parametrize("link, target", [("home", "."), ("key", "id_rsa"), ("extra.bin", "id_rsa")])
def test_a_link_out_of_the_folder_is_followed_only_on_request(local, out, refused, tmp_path, link, target):
    Folder(tmp_path / "private").put("id_rsa", b"a made-up private key")
    (tmp_path / "private/id_rsa").chmod(0o600)
    (local / link).symlink_to(tmp_path / "private" / target)
    message = refused("invalid_argument", local, "--force")
    assert link in message and "--follow-links" in message
    assert mega("push", local, out.source, "--exclude-files", link)["left_out"] in ([link], [f"{link}/"])
    assert not any(b"made-up" in data for data in out.files().values())
    [name] = changes(mega("push", local, out.source, "--follow-links"))
    assert out.get(name) == b"a made-up private key" and (out.path / name).stat().st_mode & 0o777 == 0o600


def test_links_to_weights_and_within_the_folder_are_followed(local, out, tmp_path):
    (local / SHARD).rename(tmp_path / "blob")
    (local / SHARD).symlink_to(tmp_path / "blob")
    (tmp_path / "export.onnx").write_bytes(b"\x08\x07 a graph")
    (local / "model.onnx").symlink_to(tmp_path / "export.onnx")
    (local / "params.json").symlink_to("config.json")
    expected = tree(local)
    (local / "loop").symlink_to(".")
    mega("push", local, out.source)
    assert out.files() == expected


LEFTOVERS = {"checkpoint-5/config.json": b"{}", "optimizer.pt": b"state", "runs/a/events": b"x", ".env": b"secret"}


def test_hidden_files_and_leftovers_are_left_out_and_named(local, out):
    model = tree(local)
    write_all(local, LEFTOVERS | {".git/HEAD": b"main", ".git/refs/main": b"0", ".mega-files.json": b"{}"})
    pushed = mega("push", local, out.source)
    assert out.files() == model and pushed["left_out"] == sorted([*LEFTOVERS, ".git/"])
    [line] = pushed["stderr"].splitlines()
    assert all(name in line for name in pushed["left_out"])
    mega("manifest", local)
    pushed = mega("push", local, out.source, "--all")
    assert out.files() == model | LEFTOVERS | {".git/HEAD": b"main", ".git/refs/main": b"0"}
    assert pushed["left_out"] == [] and not pushed["stderr"]


def test_patterns_choose_and_remove_files(local, out, refused):
    write_all(local, LEFTOVERS)
    assert "*.onnx" in refused("not_found", local, "--files", "*.onnx")
    assert "left out" in refused("not_found", local, "--exclude-files", "*")
    pushed = mega("push", local, out.source, "--files", "*config.json", "--files", ".*", "--exclude-files", "check*")
    assert out.files().keys() == {"config.json", ".env"}
    named = tuple(pushed["left_out"])
    assert "checkpoint-5/" in named
    assert {name for name in Folder(local).names() if not name.startswith(named)} == out.files().keys()


UNPARSED = {
    "onnx": {"model.onnx": b"\x08\x07" + b"\1" * 200, "model.onnx_data": b"\2" * 200},
    "ctranslate2": {"model.bin": b"\x06\0\0\0" + b"\1" * 200, "vocabulary.txt": b"a\n"},
    "distributed checkpoint": {"__0_0.distcp": b"rank 0", "__1_0.distcp": b"rank 1", ".metadata": b"pickle"},
    "odd names": {"a b/ü": b"", "empty.txt": b"", "page.txt": b"<!DOCTYPE html><html></html>"},
}


@pytest.mark.parametrize("kind", UNPARSED)
def test_a_folder_that_mega_cannot_parse_is_pushed_as_it_is(site, tmp_path, kind):
    write_all(tmp_path / "model", UNPARSED[kind])
    site.upload(tmp_path / "model")
    for dest in (site, Folder(tmp_path / "out")):
        pushed = mega("push", "model", dest.source)
        assert dest.files() == UNPARSED[kind] and not pushed["left_out"] and not warnings(pushed)
        assert json.loads(dest.get(MANIFEST))["files"].keys() == UNPARSED[kind].keys()


def test_fewer_ranks_replace_more(out, tmp_path):
    for ranks in (4, 2):
        for rank in range(ranks):
            save(tmp_path / f"{ranks}/model-rank-{rank}-part-0.safetensors", layers(rows=2, seed=ranks + rank))
        mega("push", str(ranks), out.source)
        assert out.files() == tree(tmp_path / str(ranks))


def test_data_with_a_weight_files_extension_is_not_taken_for_a_cut_shard(local, out):
    write_all(local, {"empty.bin": b"", "short.pt": b"1", "tokens.bin": (9000).to_bytes(8, "little") + b"\n\0" * 9})
    mega("push", local, out.source)
    assert out.files() == tree(local)


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "voices/a.pt", "onnx/model.onnx"])
def test_a_pointer_or_a_cut_file_beside_the_model_is_refused(local, refused, name):
    Folder(local).put(name, LFS_POINTER)
    assert name in refused("invalid_format", local)
    if not name.endswith(".onnx"):
        save(local / name, layers(rows=2))
        (local / name).write_bytes((local / name).read_bytes()[:-30])
        assert name in refused("corrupt", local)
    assert name in mega("push", local, "rest", "--exclude-files", name)["left_out"]


@pytest.mark.parametrize("seed", range(5))
def test_each_file_of_a_random_folder_is_pushed_or_named(local, out, seed):
    chance = random.Random(seed)
    folders = ["", "", "logs/", ".cache/", "checkpoint-3/", "onnx/", "a b/c/"]
    names = ["x", ".x", "x.log", "optimizer.pt", "x.bin", "x.json", "ü[1]*.txt", "x.onnx"]
    write_all(local, {chance.choice(folders) + chance.choice(names): chance.randbytes(n * 7) for n in range(20)})
    files = Folder(local).files()
    left_out = mega("push", local, out.source)["left_out"]
    unentered = tuple(name for name in left_out if name.endswith("/"))
    assert out.files() == {k: v for k, v in files.items() if k not in left_out and not k.startswith(unentered)}
    mega("push", local, out.source, "--all")
    assert out.files() == files


def test_a_mistyped_base_or_destination_is_blamed(local, site):
    message = fails("not_found", "push", local, site.source, "--base", f"{site.source}typo")
    assert "was not found" in message and "manifest" not in message
    for typo in ("s3:/models/x", "ss3://models/x", "s3://", local / "config.json/x"):
        error = json.loads(run("push", local, typo, "--json").stdout)["error"]
        assert "destination" in error["message"] and "source" not in error["message"].replace(str(local), "")


def slow_push(site, tmp_path, seconds):
    """A push in which each of eight files takes `seconds`, one after another."""
    write_all(tmp_path / "model", {f"part-{number}.dat": bytes([number]) * 100_000 for number in range(8)})
    Folder(tmp_path / "base").put("other.dat", b"so that the files are hashed first")
    mega("push", "base", site.source)
    site.script = lambda exchange: exchange.action == "part" and time.sleep(seconds)
    return "push", "model", site.source


def test_the_bar_shows_the_phase_with_its_own_total_and_the_time_left(site, tmp_path):
    screen = on_terminal(*slow_push(site, tmp_path, 0.3), MEGA_CONCURRENCY="1").decode()
    assert "sending" in screen and set(re.findall(r" of ([\d.]+ \w+)", screen)) == {"800.00 kB"}
    assert "s left" in screen and " 0s left" not in screen


def test_the_lines_show_the_phase_too(site, tmp_path):
    stderr = run(*slow_push(site, tmp_path, 0.8), MEGA_CONCURRENCY=1).stderr
    assert re.search(r"mega: sending \d+\.0 kB of 800\.0 kB, [1-9]\d*s left", stderr), stderr
