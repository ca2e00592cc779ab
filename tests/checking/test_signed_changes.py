"""After any change to a signed model, mega refuses it and names the file."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import mega_loader
import pytest
from checking.signers import PUBLISHER, SIGNATURE, STRANGER, sign_model, signed_by
from mega_loader import CorruptError, MegaError
from servers.simstore import etag_of
from servers.wire import MANIFEST
from support.command import attempt, checked_by, fails, load, mega, prefetch, run
from support.models import BLOCK, cached_files, contents, flip_byte, hash_arrays, hashes, shard_name, write_model

pytestmark = pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")

URL = "s3://models/m/"
INDEX, SHARD = "model.safetensors.index.json", shard_name(2, 2)
KEY = PUBLISHER.public_pem
# How a model's manifest relates to its signature.
LAYOUTS = ["no manifest", "signed manifest", "unsigned manifest"]
# Adding CRC-32C's own polynomial to bytes changes no CRC-32C that covers them.
POLYNOMIAL = bytes.fromhex("f176ec0501")


def publish(folder, layout, size=20_000, seed=0):
    """Writes a signed model of two shards, and returns its digests."""
    digests = write_model(folder, shards=2, tensors=2, size=size, seed=seed)
    (folder / "modeling.py").write_text("class Model: pass\n")
    (folder / "__init__.py").write_text("")
    if layout == "signed manifest":
        mega("manifest", folder)
    sign_model(folder)
    if layout == "unsigned manifest":
        mega("manifest", folder)
    return digests


def replace(path, old, new):
    """As an upload would: the file gets a new ETag."""
    data = path.read_bytes()
    assert old in data
    path.unlink()
    path.write_bytes(data.replace(old, new, 1))


def change_weight(folder):
    last = (folder / SHARD).read_bytes()[-20:]
    replace(folder / SHARD, last, last[:-1] + bytes([last[-1] ^ 1]))


def add_code(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("import os\n")


# The file that each change is to, and how it is made. All leave a model that loads if no signature is asked for.
CHANGES = {
    "a weight": (SHARD, change_weight),
    "a header": (SHARD, lambda folder: replace(folder / SHARD, b'"I16"', b'"U16"')),
    "the index": (INDEX, lambda folder: replace(folder / INDEX, b'"metadata": {}', b'"metadatb": {}')),
    "the config": ("config.json", lambda folder: replace(folder / "config.json", b"0", b"1")),
    "the code": ("modeling.py", lambda folder: replace(folder / "modeling.py", b"pass", b"evil")),
    "added code": ("evil.py", lambda folder: add_code(folder, "evil.py")),
    "added code in a subfolder": ("lib/evil.py", lambda folder: add_code(folder, "lib/evil.py")),
    "removed code": ("modeling.py", lambda folder: (folder / "modeling.py").unlink()),
    "a removed index": (INDEX, lambda folder: (folder / INDEX).unlink()),
}


def assert_refused(name, source, **env):
    for command in ("load", "prefetch"):
        error = attempt(command, source, *signed_by(), **env).get("error")
        assert error and name in error["message"], (command, source, error)
        assert error["kind"] in ("corrupt", "access_denied", "not_found"), error


@pytest.mark.sampled
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_by_name(folder, tmp_path, layout, change):
    name, make_change = CHANGES[change]
    digests = publish(folder, layout)
    loaded = load(URL, *signed_by())
    assert loaded["tensors"] == digests and checked_by(loaded) == {"signature"}
    prefetch(URL, *signed_by())

    make_change(folder)
    cold = {"MEGA_CACHE_DIR": tmp_path / "cold"}
    for source, env in [(URL, {}), (URL, cold), (folder, {})]:
        assert_refused(name, source, **env)

    # With a manifest that matches the change, a run without the key takes it, and so puts it in the cache.
    mega("manifest", folder)
    prefetch(URL)
    for source, env in [(URL, {}), (URL, {"MEGA_OFFLINE": 1}), (URL, cold), (folder, {})]:
        assert_refused(name, source, **env)


@pytest.mark.parametrize("change", ["a weight", "the config", "added code"])
def test_a_change_on_the_hub_is_refused(hub, model, change):
    shutil.rmtree(model.folder)
    digests = publish(model.folder, "no manifest")
    hub.publish()
    assert load(model.url, *signed_by())["tensors"] == digests
    name, make_change = CHANGES[change]
    make_change(model.folder)
    hub.publish()
    assert_refused(name, model.url)


def read_slice(source, **settings):
    with mega_loader.mega_open(source, framework="numpy", **settings) as model:
        return model.get_slice("layers.2.w1")[-4:]


def read_file(source, **settings):
    with mega_loader.open_file(f"{source}/{SHARD}", **settings) as file:
        return file.read()


def read_by_fsspec(source, **settings):
    from mega_loader.fsspec import MegaFileSystem

    return MegaFileSystem(skip_instance_cache=True, **settings).cat_file(f"{source}/{SHARD}", -8)


def load_all(source, **settings):
    return mega_loader.load_state_dict(source, framework="numpy", **settings)


READS = {
    "slice": read_slice,
    "stream": lambda source, **settings: list(mega_loader.iter_tensors(source, framework="numpy", **settings)),
    "borrow": lambda source, **settings: load_all(source, borrow=True, **settings),
    "mmap": lambda source, **settings: load_all(source, backend="mmap", **settings),
    "cache_local": lambda source, **settings: load_all(source, cache_local=True, **settings),
    "one file": lambda source, **settings: load_all(f"{source}/{SHARD}", **settings),
    "a list": lambda source, **settings: load_all([f"{source}/{shard_name(n, 2)}" for n in (1, 2)], **settings),
    "open_file": read_file,
    "fsspec": read_by_fsspec,
    "no_verify": lambda source, **settings: mega_loader.prefetch(source, no_verify=True, **settings),
    "to": lambda source, **settings: mega_loader.prefetch(source, to=f"copy-{len(os.listdir())}", **settings),
    "convert": lambda source, **settings: mega_loader.convert_model(source, f"new-{len(os.listdir())}", **settings),
    "push": lambda source, **settings: mega_loader.push(source, f"pushed-{len(os.listdir())}", **settings),
}


@pytest.mark.sampled
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", READS)
def test_every_way_to_read_refuses_a_changed_weight(folder, layout, how):
    publish(folder, layout)
    sources = [URL.rstrip("/"), str(folder)]
    for source in sources:
        READS[how](source, signed_by=KEY)
    change_weight(folder)
    for source in sources:
        with pytest.raises(CorruptError, match=SHARD):
            READS[how](source, signed_by=KEY)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_starts_nothing_on_a_changed_model(folder, layout):
    publish(folder, layout)
    assert run("run", URL, *signed_by(), "--", "cp", "-rL", "{}", "seen").returncode == 0
    assert contents("seen") == {name: data for name, data in contents(folder).items() if name != MANIFEST}
    CHANGES["the code"][1](folder)
    for source in (URL, folder):
        done = run("run", source, *signed_by(), "--no-verify", "--", "touch", "started")
        assert done.returncode == 1 and "modeling.py" in done.stderr and not Path("started").exists()


def test_a_watch_keeps_the_signed_version_until_the_next_is_signed(folder, watch):
    publish(folder, "signed manifest")
    watcher = watch(URL, "--interval", "0.1s", *signed_by())
    [first] = watcher.folders(1)
    signed = contents(first)
    change_weight(folder)
    mega("manifest", folder)
    watcher.wait(lambda: watcher.said(f"{SHARD}` does not match its signature"))
    assert len(watcher.out) == 1 and contents(first) == signed
    sign_model(folder)
    assert contents(watcher.folders(2)[1])[SHARD] == (folder / SHARD).read_bytes()


def test_verify_names_each_file_that_differs_from_the_signature(folder):
    publish(folder, "signed manifest")
    assert "modeling.py" in mega("verify", URL, *signed_by())["files"]
    for change in ("a weight", "added code", "removed code"):
        CHANGES[change][1](folder)
    mega("manifest", folder)
    mega("verify", URL)
    said = fails("corrupt", "verify", URL, *signed_by())
    assert f"`{SHARD}` does not match its signature" in said
    assert "`evil.py` is not covered" in said and "`modeling.py` is missing" in said


def rewrite_manifest(folder, change):
    """Edits the manifest's `files`, and gives it the checksum that goes with that."""
    manifest = json.loads((folder / MANIFEST).read_text())
    change(manifest["files"])
    covered = json.dumps([manifest["location"], manifest["files"]], separators=(",", ":"))
    manifest["checksum"] = hashlib.sha256(covered.encode()).hexdigest()
    (folder / MANIFEST).unlink()
    (folder / MANIFEST).write_text(json.dumps(manifest))


def test_a_manifest_that_claims_the_signed_hash_for_other_blocks_is_refused(folder):
    publish(folder, "signed manifest")
    load(URL, *signed_by())
    signed_hash = json.loads((folder / MANIFEST).read_text())["files"][SHARD]["sha256"]
    change_weight(folder)
    mega("manifest", folder)
    rewrite_manifest(folder, lambda files: files[SHARD].update(sha256=signed_hash))
    assert load(URL)["verified"]
    assert_refused(SHARD, URL)
    assert_refused(SHARD, folder)


def test_a_manifest_with_the_signed_blocks_and_another_header_is_refused(store, folder, tmp_path):
    digests = publish(folder, "unsigned manifest")
    evil = shutil.copytree(folder, tmp_path / "evil")
    CHANGES["a header"][1](evil)
    mega("manifest", evil)
    header = json.loads((evil / MANIFEST).read_text())["files"][SHARD]["header"]
    rewrite_manifest(folder, lambda files: files[SHARD].update(header=header))

    def send_another_header(handler):
        if handler.path.endswith(SHARD) and len(handler.asked.range) == header[0][1]:
            with open(evil / SHARD, "rb") as file:
                headers = {"Content-Range": f"bytes 0-{header[0][1] - 1}/{(folder / SHARD).stat().st_size}"}
                headers["ETag"] = etag_of((folder / SHARD).stat())
                handler.reply(206, file.read(header[0][1]), "application/octet-stream", headers)
            return True
        return False

    store.script = send_another_header
    fooled = load(URL)["tensors"]
    assert fooled != digests and hashes(fooled) == hashes(digests)
    assert_refused(SHARD, URL)


def forge(path, offset):
    """Changes bytes of a file, which keeps its ETag, and the CRC-32C of each block."""
    for at, byte in enumerate(POLYNOMIAL):
        flip_byte(path, offset + at, byte)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_that_is_fetched_again_is_checked_again(folder, cache, layout):
    publish(folder, layout, size=600_000)
    prefetch(URL, *signed_by())
    for path in cached_files(cache, 1 << 20):
        flip_byte(path, 500_000)
    forge(folder / SHARD, 600_000)
    assert_refused(SHARD, URL)


def test_a_block_that_a_run_without_the_key_has_fetched_again_is_not_trusted(folder, cache):
    digests = publish(folder, "no manifest", size=600_000)
    prefetch(URL, *signed_by())
    for path in cached_files(cache, 1 << 20):
        flip_byte(path, 500_000)
    forge(folder / SHARD, 600_000)
    prefetch(URL)
    assert load(URL)["tensors"] != digests
    assert_refused(SHARD, URL)


def test_a_file_that_changes_after_it_was_hashed_is_refused_without_a_cache(folder):
    digests = publish(folder, "no manifest", size=BLOCK)
    settings = {"signed_by": KEY, "cache_limit": "1MB"}
    assert hash_arrays(load_all(URL, **settings)) == hashes(digests)
    with mega_loader.mega_open(URL, framework="numpy", **settings) as model:
        forge(folder / SHARD, BLOCK + 500_000)
        with pytest.raises(CorruptError, match=f"{SHARD}` does not match its signature"):
            model.get_tensor("layers.2.w1")


def test_a_copy_that_was_made_without_the_key_is_made_again(folder, cache):
    publish(folder, "no manifest", size=600_000)
    forge(folder / SHARD, 600_000)
    prefetch(URL, "--to", "copy")
    forge(folder / SHARD, 600_000)
    shutil.rmtree(cache)
    assert contents("copy") != contents(folder)
    assert contents(prefetch(URL, "--to", "copy", *signed_by())) == contents(folder)


def test_deleting_files_cannot_choose_another_signed_variant(folder):
    digests = write_model(folder / "one", shards=1, tensors=1, size=100)
    for name in ("model.safetensors", "model.fp16.safetensors"):
        shutil.copy(folder / "one" / shard_name(1, 1), folder / name)
    shutil.rmtree(folder / "one")
    sign_model(folder)
    (folder / "model.safetensors").unlink()
    assert load(URL)["tensors"] == digests
    assert_refused("`model.safetensors`", URL)
    assert load(URL, "--variant", "fp16", *signed_by())["tensors"] == digests


@pytest.mark.parametrize("name", [".hidden.py", "logs/evil.py", "pytorch_model.bin"])
def test_a_local_folder_is_handed_over_only_if_all_of_it_is_signed(folder, name):
    digests = publish(folder, "signed manifest")
    add_code(folder, name)
    assert name in fails("access_denied", "prefetch", folder, *signed_by())
    # Nothing else takes such a file.
    assert load(folder, *signed_by())["tensors"] == digests
    for handed_over in (prefetch(URL, *signed_by()), prefetch(folder, "--to", "copy", *signed_by())):
        assert (handed_over / SIGNATURE).exists() and not (handed_over / name).exists()

    sign_model(folder)
    assert prefetch(folder, *signed_by()) == folder
    replace(folder / name, b"os", b"re")
    assert name in fails("corrupt", "prefetch", folder, *signed_by())


@pytest.mark.parametrize("name", [".mega-push/evil.py", ".mega-staging/x.safetensors", ".mega-encodings/evil.py"])
def test_nothing_can_hide_in_mega_s_own_folders(folder, name):
    publish(folder, "signed manifest")
    add_code(folder, name)
    assert name in fails("access_denied", "prefetch", folder, *signed_by())


@pytest.mark.parametrize("choice", [["--exclude-files", "*.pt"], ["--all"]])
@pytest.mark.parametrize("change", ["the config", "added code"])
def test_a_load_checks_what_a_prefetch_with_other_files_has_cached(folder, change, choice):
    name, make_change = CHANGES[change]
    digests = publish(folder, "no manifest")
    add_code(folder, "logs/unsigned.py")
    prefetch(URL, *signed_by())
    prefetch(URL, *choice)
    assert load(URL, *signed_by(), MEGA_OFFLINE=1)["tensors"] == digests

    make_change(folder)
    prefetch(URL, *choice)
    assert name in attempt("load", URL, *signed_by(), MEGA_OFFLINE=1)["error"]["message"]


def test_a_model_that_a_stranger_has_signed_again_is_refused(folder):
    publish(folder, "signed manifest")
    prefetch(URL, *signed_by())
    change_weight(folder)
    mega("manifest", folder)
    sign_model(folder, STRANGER)
    prefetch(URL, *signed_by(STRANGER))
    assert_refused(SIGNATURE, URL)
    assert_refused(SIGNATURE, URL, MEGA_OFFLINE=1)


def test_an_engine_is_shown_only_signed_files(folder, tmp_path):
    from mega_loader._engines.outline import Origin, Outline, Reading

    publish(folder, "signed manifest")
    reading = Reading({"signed_by": KEY}, False, tmp_path / "outlines")
    for source in (URL, str(folder)):
        assert Path(Outline(Origin(source), reading).path, "modeling.py").read_text() == "class Model: pass\n"
    add_code(folder, ".evil.py")
    with pytest.raises(MegaError, match=r"\.evil\.py"):
        Outline(Origin(str(folder)), reading)
    CHANGES["the code"][1](folder)
    with pytest.raises(CorruptError, match=r"modeling\.py"):
        Outline(Origin(URL), reading)


@pytest.mark.parametrize("name", ["speakers.pt", "voices.npz", "2_Dense/pytorch_model.bin"])
def test_an_engine_is_not_shown_changed_weights_that_it_would_read_itself(folder, tmp_path, name):
    from mega_loader._engines.outline import Origin, Outline, Reading

    add_code(folder, name)
    publish(folder, "signed manifest")
    reading = Reading({"signed_by": KEY}, False, tmp_path / "outlines")
    Outline(Origin(str(folder)), reading)
    replace(folder / name, b"os", b"re")
    with pytest.raises(CorruptError, match=name):
        Outline(Origin(str(folder)), reading)
