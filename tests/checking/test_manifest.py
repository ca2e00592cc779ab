"""Checksums beside a model: writing them, verifying a source, and what they do for a load."""

import hashlib
import itertools
import json
import random
import shutil
import struct

import pytest
from servers.stores import published
from servers.wire import INDEX, MANIFEST, flipped, once
from support.command import fails, load, mega, prefetch, run
from support.models import (
    BLOCK,
    cached_files,
    contents,
    disk_use,
    flip_byte,
    flip_inside,
    shard_name,
    tree,
    write_model,
)
from support.writers import digests, layers, raw, save, write_as, write_pipeline

PLACES = ["disk", "s3", "http"]
BRIEF = {"MEGA_RETRY_TIMEOUT": 1}


@pytest.fixture
def listed(model):
    """`model` with a manifest."""
    mega("manifest", model.folder)
    return model


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def damage_in(source):
    """The error's message, and the tensors affected by file."""
    done = run("verify", source, "--json", **BRIEF)
    report = json.loads(done.stdout)
    assert (done.returncode, report["error"]["kind"]) == (1, "corrupt")
    assert all(item["problem"] for item in report["damaged"])
    return report["error"]["message"], {item["file"]: sorted(item["tensors"]) for item in report["damaged"]}


def test_the_manifest_holds_the_hashes_of_each_file_block_and_header(model):
    files = contents(model.folder)
    (model.folder / "pytorch_model.bin").write_bytes(b"another set")
    written = mega("manifest", model.folder)
    manifest = json.loads((model.folder / MANIFEST).read_text())
    assert (manifest["format"], manifest["version"]) == ("mega-manifest", 1)
    assert written["path"].endswith(MANIFEST) and sorted(written["files"]) == sorted(manifest["files"]) == sorted(files)
    for name, data in files.items():
        entry = manifest["files"][name]
        assert (entry["size"], entry["sha256"]) == (len(data), sha256(data))
        if name.endswith(".safetensors"):
            assert entry["blocks"] == [sha256(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
            assert all(sha256(data[at : at + size]) == digest for at, size, digest in entry["header"])
            assert sum(size for _, size, _ in entry["header"]) >= 8 + struct.unpack_from("<Q", data)[0]
            assert sum(size for size, _ in entry["chunks"]) == len(data)


def test_a_manifest_written_in_a_bucket_spares_the_first_push(site, tmp_path):
    write_model(tmp_path / "model", size=300_000)
    site.upload(tmp_path / "model")
    assert sorted(mega("manifest", site.source)["files"]) == sorted(contents(tmp_path / "model"))
    assert {exchange.name for exchange in site.log if exchange.is_write} >= {MANIFEST}
    assert site.files() == contents(tmp_path / "model") and mega("verify", site.source)["verified"]
    assert mega("push", tmp_path / "model", site.source)["stats"]["bytes_uploaded"] == 0


def test_writing_the_manifest_again_keeps_the_files_that_it_listed(tmp_path):
    write_model(tmp_path / "model", size=1000)
    (tmp_path / "model/notes.log").write_text("not a companion")
    mega("push", "model", "out", "--all")
    assert "notes.log" in mega("manifest", "out")["files"]


def test_converting_to_safetensors_writes_a_manifest_of_the_weights(model, tmp_path):
    mega("convert", model.folder, "out", "--format", "safetensors", "--shard-size", "12MB")
    assert set(mega("verify", "out")["files"]) == contents(tmp_path / "out").keys() - {MANIFEST, "config.json"}


def test_a_manifest_survives_an_editor(listed):
    path = listed.folder / MANIFEST
    text = json.dumps(json.loads(path.read_text()), indent=3, sort_keys=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert mega("verify", listed.url)["verified"] and "warning" not in load(listed.url)["stderr"]


@pytest.mark.parametrize("source", ["url", "folder"])
def test_a_damaged_manifest_is_named(listed, source):
    path = listed.folder / MANIFEST
    whole, digest = path.read_text(), sha256(listed.shard(1).read_bytes())
    for text in (whole.replace(digest, digest[::-1]), whole[: len(whole) // 2], ""):
        path.write_text(text)
        assert MANIFEST in fails("corrupt", "load", getattr(listed, source), **BRIEF)
    mega("manifest", listed.folder)
    assert load(getattr(listed, source))["tensors"] == listed.digests


def test_a_later_version_of_the_manifest_is_ignored_with_a_warning(model):
    (model.folder / MANIFEST).write_text('{"format": "mega-manifest", "version": 3, "files": [7]}')
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and "warning" in loaded["stderr"] and MANIFEST in loaded["stderr"]


def test_the_manifest_is_not_a_companion(listed):
    assert contents(prefetch(listed.url)).keys() == contents(listed.folder).keys() - {MANIFEST}


def test_the_hub_is_checked_by_its_own_hashes_alone(hub, listed):
    fresh = write_model(listed.folder, size=1000, seed=1)
    hub.publish()
    assert load(listed.url)["tensors"] == fresh and mega("verify", listed.url)["verified"]
    flip_byte(listed.shard(2), 2000)
    assert damage_in(listed.url)[1].keys() == {shard_name(2)}


@pytest.mark.parametrize("place", PLACES)
def test_verify_names_each_bad_file_and_its_tensors_whatever_the_cache_holds(store, listed, place):
    with published(place, store, listed.folder) as source:
        load(source)
        assert set(mega("verify", source)["files"]) == contents(listed.folder).keys() - {MANIFEST}
        flip_byte(listed.shard(1), 9_500_000)
        flip_byte(listed.folder / "config.json", 3)
        listed.shard(3).unlink()
        message, damaged = damage_in(source)
    assert damaged.keys() == {shard_name(1), shard_name(3), "config.json"} and all(name in message for name in damaged)
    assert damaged[shard_name(1)] == ["layers.1.w3"] and "layers.1.w3" in message


def test_verify_names_a_truncated_shard_and_a_damaged_header(listed):
    listed.shard(1).write_bytes(listed.shard(1).read_bytes()[:-1])
    flip_byte(listed.shard(2), 8)
    assert damage_in(listed.url)[1].keys() == {shard_name(1), shard_name(2)}


def test_verify_with_nothing_on_record_points_to_manifest(model):
    assert "mega manifest" in fails("not_found", "verify", model.url)


@pytest.mark.parametrize("form", ["mega", "pytorch"])
def test_verify_without_a_manifest_uses_the_checksums_of_the_format(folder, tmp_path, form):
    tensors = layers()
    write_as("pytorch", folder if form == "pytorch" else tmp_path / "source", tensors)
    if form == "mega":
        mega("convert", "source", folder, "--format", "mega")
    assert mega("verify", "s3://models/m")["verified"]
    data = raw(tensors["layers.2.w"])
    [path] = [path for path in folder.iterdir() if data in path.read_bytes()]
    flip_inside(path, data)
    damaged = damage_in("s3://models/m")[1]
    assert damaged.keys() == {path.name} and "layers.2.w" in damaged[path.name]


def corrupt_every_fourth(phase):
    turns, chance = itertools.count(phase), random.Random(phase)

    def script(exchange):
        exchange.forward()
        if exchange.reply and next(turns) % 4 == 0:
            exchange.reply = flipped(exchange.reply, chance.randrange(len(exchange.reply)))

    return script


def test_a_load_is_exact_with_a_quarter_of_all_replies_corrupted(site, tmp_path):
    expected = write_model(tmp_path / "model", size=5_000_000)
    mega("push", "model", site.source)
    for phase in range(4):
        site.reset()
        site.script = corrupt_every_fourth(phase)
        loaded = load(site.source, MEGA_CACHE_DIR=tmp_path / f"node-{phase}")
        assert loaded["tensors"] == expected and loaded["verified"]
        assert 60e6 + BLOCK < site.down < 1.5 * 60e6
    assert mega("verify", site.source)["verified"]


@pytest.mark.parametrize("name", [MANIFEST, INDEX, shard_name(2), "config.json"])
def test_a_small_reply_that_is_corrupted_is_asked_for_again(site, tmp_path, name):
    write_model(tmp_path / "model", size=1000)
    mega("push", "model", site.source)

    def corrupt(exchange):
        exchange.forward()
        at = {MANIFEST: b"sha256", INDEX: b"w0", "config.json": b"0"}.get(name, b"layers")
        exchange.reply = flipped(exchange.reply, exchange.reply.index(at))

    site.script = once(lambda exchange: (exchange.action, exchange.name) == ("get", name), corrupt)
    assert contents(prefetch(site.source)) == contents(tmp_path / "model")
    assert load(site.source, MEGA_OFFLINE=1)["tensors"].keys() == {f"layers.{n // 4 + 1}.w{n % 4}" for n in range(12)}


@pytest.mark.parametrize("turn", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("after", ["</Stor", "<ETag>&#34;", "<Size>", "model-00002-of-0000", "mega.mani"])
def test_a_listing_that_is_corrupted_is_asked_for_again(site, tmp_path, after, turn):
    expected = write_model(tmp_path / "model", size=1000)
    mega("push", "model", site.source)

    def corrupt(exchange):
        exchange.forward()
        exchange.reply = flipped(exchange.reply, exchange.reply.rindex(after.encode()) + len(after))

    turns = itertools.count()
    site.script = once(lambda exchange: exchange.action == "list" and next(turns) == turn, corrupt)
    assert load(site.source)["tensors"] == expected


def test_a_reply_that_is_corrupted_into_a_later_version_does_not_turn_the_checks_off(site, tmp_path):
    expected = write_model(tmp_path / "model", size=1000)
    mega("push", "model", site.source)
    spoiled = set()

    def script(exchange):
        exchange.forward()
        if exchange.name == MANIFEST and MANIFEST not in spoiled and b'"version"' in exchange.reply:
            at = exchange.reply.index(b"1", exchange.reply.index(b'"version"'))
            exchange.reply = exchange.reply[:at] + b"3" + exchange.reply[at + 1 :]
        elif exchange.name == shard_name(1) and exchange.name not in spoiled:
            exchange.reply = flipped(exchange.reply, len(exchange.reply) - 1)
        spoiled.add(exchange.name)

    site.script = script
    loaded = load(site.source)
    assert loaded["tensors"] == expected and "warning" not in loaded["stderr"]


def test_a_bad_block_alone_is_fetched_again_from_the_store_or_the_cache(site, tmp_path, cache):
    expected = write_model(tmp_path / "model", shards=1, size=10_000_000)
    mega("push", "model", site.source)

    def corrupt(exchange):
        exchange.reply = flipped(exchange.reply, 100_000)

    site.reset()
    site.script = once(lambda exchange: exchange.forward() or len(exchange.reply) >= BLOCK, corrupt)
    assert load(site.source)["tensors"] == expected
    assert 40e6 < site.down < 40e6 + BLOCK + 300_000
    flip_byte(cached_files(cache, BLOCK)[0], 5 * BLOCK + 9)
    site.reset()
    assert load(site.source)["tensors"] == expected
    assert BLOCK < site.down < BLOCK + 100_000


def test_damage_in_the_bucket_names_the_file_after_bounded_traffic(site, tmp_path):
    write_model(tmp_path / "model")
    mega("push", "model", site.source)

    def rot(exchange):
        exchange.forward()
        exchange.reply = exchange.reply.replace(good, flipped(good, 0))

    good = (tmp_path / "model" / shard_name(2)).read_bytes()[5_000_000:5_000_032]
    site.reset()
    site.script = rot
    message = fails("corrupt", "load", site.source)
    assert shard_name(2) in message and "mega manifest" in message
    assert site.down < 30.5e6 + 16 * BLOCK


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "offset", "named"),
    [
        (shard_name(2), 9_000_000, ""),
        (shard_name(2), 9_000_000, shard_name(2)),
        (shard_name(2), 53, ""),
        (INDEX, 35, ""),
    ],
    ids=["block", "block of a named file", "header", "index"],
)
def test_lasting_damage_names_the_file(store, listed, place, name, offset, named):
    flip_byte(listed.folder / name, offset)
    with published(place, store, listed.folder) as source:
        message = fails("corrupt", "load", f"{source}/{named}", **BRIEF)
    assert name in message and "mega manifest" in message


def test_blocks_cached_before_there_was_a_manifest_are_verified(store, model):
    store.set(flip_rate=1)
    assert load(model.url)["tensors"] != model.digests
    store.set(flip_rate=0)
    mega("manifest", model.folder)
    assert load(model.url)["tensors"] == model.digests
    assert prefetch(model.url).joinpath(shard_name(1)).read_bytes() == model.shard(1).read_bytes()


@pytest.mark.parametrize("writer", ["push", "manifest of the folder"])
@pytest.mark.parametrize("size", [1000, 1002], ids=["same size", "other size"])
def test_an_object_replaced_under_its_manifest_is_an_error_on_cold_and_warm_nodes(site, tmp_path, size, writer):
    write_model(tmp_path / "old", size=1000)
    write_model(tmp_path / "new", size=size, seed=1)
    if writer == "push":
        mega("push", "old", site.source)
    else:
        mega("manifest", "old")
        site.upload(tmp_path / "old")
    load(site.source)
    site.put(shard_name(2), (tmp_path / "new" / shard_name(2)).read_bytes())
    for node, command in itertools.product(("cache", "cold"), ("load", "prefetch")):
        error = json.loads(run(command, site.source, "--json", MEGA_CACHE_DIR=tmp_path / node, **BRIEF).stdout)["error"]
        assert error["kind"] in ("corrupt", "changed")
        assert shard_name(2) in error["message"] and "mega manifest" in error["hint"]
    mega("manifest", site.source)
    assert contents(prefetch(site.source)) == site.files()


def test_weights_that_the_manifest_lacks_load_with_a_warning(folder):
    expected = save(folder / "a.safetensors", layers())
    mega("manifest", folder)
    expected |= save(folder / "b.safetensors", {"extra": layers()["layers.0.w"]})
    loaded = load("s3://models/m", MEGA_SETTLE_TIME=0)
    assert loaded["tensors"] == expected and "warning" in loaded["stderr"] and "b.safetensors" in loaded["stderr"]


def test_an_http_folder_is_listed_by_its_manifest(store, folder):
    expected = save(folder / "a b ü+[1]%20#?.safetensors", layers())
    (folder / "tokenizer.json").write_text("{}")
    fails("not_found", "load", f"{store.url}/models/m/")
    files = contents(folder)
    mega("manifest", folder)
    assert load(f"{store.url}/models/m/")["tensors"] == expected
    assert contents(prefetch(f"{store.url}/models/m")) == files


def test_a_pushed_pipeline_loads_over_http_in_every_variant(store, folder, tmp_path):
    expected = write_pipeline(tmp_path / "pipeline")
    mega("push", "pipeline", folder)
    source = f"{store.url}/models/m"
    assert load(source)["tensors"] == expected[""] and load(source, "--variant", "fp16")["tensors"] == expected["fp16"]
    assert tree(prefetch(source)) == {k: v for k, v in tree(tmp_path / "pipeline").items() if "fp16" not in k}
    flip_byte(folder / "vae/diffusion_pytorch_model.safetensors", 9000)
    assert "vae/diffusion" in fails("corrupt", "load", source, MEGA_CACHE_DIR=tmp_path / "cold", **BRIEF)


@pytest.mark.parametrize("form", ["gguf split", "pytorch sharded", "pytorch deflated", "mega zstd"])
def test_other_formats_are_covered(store, folder, form):
    tensors = layers()
    name = write_as(form, folder, tensors)
    mega("manifest", folder)
    assert load(f"{store.url}/models/m")["tensors"] == digests(tensors)
    path = max((path for path in folder.iterdir() if path.suffix != ".json"), key=lambda path: path.stat().st_size)
    flip_byte(path, path.stat().st_size // 2)
    assert path.name in fails("corrupt", "load", folder / name) and damage_in(folder)[1].keys() == {path.name}


def test_a_server_with_no_etag_is_read_by_ranges_and_stays_cached(store, listed):
    store.set(no_etag=True)
    source = f"{store.url}/models/llama/"
    assert load(source, "--include", "layers.2.w3")["tensors"].keys() == {"layers.2.w3"}
    assert store.moved < 2 * BLOCK
    assert load(source)["tensors"] == listed.digests
    store.reset()
    assert load(source)["tensors"] == listed.digests and store.moved < 100_000
    fresh = write_model(listed.folder, seed=1)
    mega("manifest", listed.folder)
    assert load(source)["tensors"] == fresh


def test_identical_files_at_two_urls_are_fetched_and_stored_once(store, listed, cache):
    shutil.copytree(listed.folder, store.root / "models/twin")
    sources = [listed.url, "s3://models/twin", f"{store.url}/models/twin"]
    assert [load(source)["tensors"] for source in sources] == [listed.digests] * 3
    assert store.moved < 1.02 * listed.size
    assert disk_use(cache) < 1.05 * listed.size
    assert [load(source, MEGA_OFFLINE=1)["tensors"] for source in sources] == [listed.digests] * 3


@pytest.mark.parametrize("name", ["scheduler/scheduler_config.json", "vae/diffusion_pytorch_model.safetensors"])
def test_a_listed_file_that_was_deleted_fails_a_prefetch(folder, tmp_path, name):
    write_pipeline(tmp_path / "pipeline")
    mega("push", "pipeline", folder)
    for path in (folder / name).parent.glob(f"*{(folder / name).suffix}"):
        path.unlink()
    assert name.partition("/")[0] in fails("not_found", "prefetch", "s3://models/m")


def test_a_server_that_fails_on_unknown_names_still_serves_a_model(store, model):
    store.script = lambda handler: "/mega." in handler.path and handler.refuse(500, "InternalError")
    loaded = load(f"{store.url}/models/llama/", **BRIEF)
    assert loaded["tensors"] == model.digests and "warning" in loaded["stderr"]
