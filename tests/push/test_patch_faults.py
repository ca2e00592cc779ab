"""Patches and packs that are lost or damaged, and pushes that would break a version which is built on them."""

import hashlib
import json
import os
import shutil
import time

import pytest
import torch
from servers.wire import JOURNAL, MANIFEST, flipped, once
from support.command import fails, mega, warnings
from support.models import cached_files, flip_byte, write_model
from support.training import Node, Trainer, hidden

DAMAGE = {
    "missing": lambda data: None,
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: flipped(data, len(data) // 2),
    "bad frame": lambda data: b"\xff" * 10 + data[10:],
    "bad table": lambda data: flipped(data, len(data) - 5),
}


@pytest.fixture
def trainer(tmp_path):
    """One file of two blocks."""
    return Trainer(tmp_path / "model", tensors=3, elements=800_000, shards=1)


@pytest.fixture
def node(site, tmp_path):
    return lambda name: Node(site, tmp_path / name)


def damage(site, name, how):
    data = DAMAGE[how](site.get(name))
    site.delete(name) if data is None else site.put(name, data)


@pytest.mark.sampled
@pytest.mark.parametrize("how", DAMAGE)
def test_a_reader_falls_back_from_a_patch_to_the_pack_to_the_file(site, trainer, node, how):
    pusher, first, second = node("pusher"), node("first"), node("second")
    pusher.push(trainer, site.source)
    first.load(site.source), second.load(site.source)
    pusher.push(trainer.step(), site.source, "--base", site.source, "--pack")
    for reader, kind, limit in (first, ".patch", 0.7), (second, ".pack", 1.7):
        [name] = hidden(site, kind)
        damage(site, name, how)
        loaded = reader.load(site.source)
        assert loaded["tensors"] == trainer.digests and loaded["verified"] and loaded["down"] < limit * trainer.size
        assert len(warnings(loaded)) == 1 and ".patch" in loaded["stderr"]
        assert name in fails("corrupt", "verify", site.source)


@pytest.mark.sampled
@pytest.mark.parametrize("how", DAMAGE)
def test_a_patch_only_version_that_cannot_be_built_is_a_named_error(site, trainer, node, how):
    pusher, follower = node("pusher"), node("follower")
    pusher.push(trainer, site.source, "--patch-only")
    follower.load(site.source)
    pusher.push(trainer.step(), site.source, "--patch-only")
    [pack], [patch] = hidden(site, ".pack"), hidden(site, ".patch")
    whole = site.get(pack)
    damage(site, pack, how)
    assert pack in fails("corrupt", "load", site.source)
    assert pack in fails("corrupt", "verify", site.source)

    site.put(pack, whole)
    damage(site, patch, how)
    assert patch in fails("corrupt", "load", site.source, **follower.env)
    # The next push sees that, and starts afresh, even with an empty cache.
    node("restarted").push(trainer.step(), site.source, "--patch-only")
    assert node("new").load(site.source)["tensors"] == trainer.digests and mega("verify", site.source)["verified"]


@pytest.mark.parametrize("flags", [[], ["--patch-only"]])
def test_a_wrong_base_in_the_cache_or_damage_on_the_way_costs_only_bytes(site, trainer, node, flags):
    pusher, follower, unlucky = node("pusher"), node("follower"), node("unlucky")
    pusher.push(trainer, site.source, *flags)
    follower.load(site.source), unlucky.load(site.source)
    pusher.push(trainer.step(), site.source, "--base", site.source, *flags)
    [data] = cached_files(follower.env["MEGA_CACHE_DIR"], 1_000_000)
    flip_byte(data, 2_000_000)
    assert follower.load(site.source)["tensors"] == trainer.digests

    def flip(exchange):
        exchange.forward()
        exchange.reply = flipped(exchange.reply, len(exchange.reply) // 2)

    site.script = once(lambda it: it.name.endswith(".patch") and it.headers["range"].startswith("bytes=0-"), flip)
    assert unlucky.load(site.source)["tensors"] == trainer.digests


def test_a_rotten_base_in_the_trainers_cache_never_reaches_a_patch(site, trainer, node):
    pusher = node("pusher")
    pusher.push(trainer, site.source, "--patch-only")
    [data] = cached_files(pusher.env["MEGA_CACHE_DIR"], 1_000_000)
    flip_byte(data, 2_000_000)
    assert pusher.push(trainer.step(), site.source, "--patch-only")["up"] < 0.02 * trainer.size
    assert node("new").load(site.source)["tensors"] == trainer.digests


def test_failing_to_patch_does_not_fail_a_push(site, trainer, node):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    site.script = lambda it: it.is_write and it.name.endswith(".patch") and it.refuse(403, "AccessDenied")
    assert "going on without patches" in pusher.push(trainer.step(), site.source, "--base", site.source)["stderr"]
    assert node("new").load(site.source)["tensors"] == trainer.digests
    before = site.files()
    trainer.step()
    assert pusher.attempt("push", trainer.folder, site.source, "--patch-only")["error"]["kind"] == "access_denied"
    assert site.files() == before


def test_a_store_that_cannot_copy_gets_a_full_version(site, trainer, node):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    site.script = lambda exchange: exchange.action == "copy" and exchange.refuse(501, "NotImplemented")
    pusher.push(trainer.step(), site.source, "--patch-only")
    assert hidden(site, ".pack") and not hidden(site, ".whole") and not site.uploads()
    assert node("new").load(site.source)["tensors"] == trainer.digests


def test_no_push_breaks_a_version_that_is_built_on_its_folder(site, trainer, node, tmp_path):
    pusher = node("pusher")
    steps = [f"{site.source}{number}/" for number in range(3)]
    pusher.push(trainer, steps[0])
    for number in (1, 2):
        assert not warnings(pusher.push(trainer.step(), steps[number], "--base", steps[number - 1], "--patch-only"))
    other = Trainer(tmp_path / "other", tensors=1, elements=1000, shards=1, seed=1)
    before = site.files()
    for flags in [], ["--dry-run"], ["--patch-only"]:
        assert "model.safetensors" in fails("conflict", "push", other.folder, steps[0], *flags)
    assert site.files() == before

    # The middle one can be replaced, since its patch stays. The last one then keeps the first by itself.
    pusher.push(other, steps[1])
    pusher.push(other, steps[0], "--files", "config.json")
    assert steps[2] in fails("conflict", "push", other.folder, steps[0])
    assert node("new").load(steps[2])["tensors"] == trainer.digests

    assert steps[2] in pusher.push(other, steps[0], "--force")["stderr"]
    assert "0/model.safetensors" in fails("corrupt", "load", steps[2])
    pusher.push(trainer, steps[2])
    for step in steps[:2]:
        pusher.push(other.step(0.5), step)
    assert not hidden(site, below="0/") + hidden(site, below="1/")


@pytest.mark.parametrize("first", ["the base's", "the dependent's"])
def test_two_pushes_at_once_do_not_miss_each_other(site, trainer, node, tmp_path, first):
    pusher = node("pusher")
    base, dependent = f"{site.source}base/", f"{site.source}dependent/"
    pusher.push(trainer, base)
    other = Trainer(tmp_path / "other", tensors=1, elements=1000, shards=1, seed=1)
    pushes = [(other.folder, base), (trainer.step().folder, dependent, "--base", base, "--patch-only")]
    outer, inner = pushes if first == "the base's" else reversed(pushes)

    def is_about_to_commit(exchange):
        is_committing = exchange.name == JOURNAL and b'"committing"' in exchange.body
        return exchange.action == "put" and is_committing

    outcomes = []
    site.script = once(is_about_to_commit, lambda _: outcomes.append(node("inner").attempt("push", *inner)))
    mega("push", *outer)
    assert outcomes[0]["error"]["kind"] == "conflict"
    source, version = (base, other) if first == "the base's" else (dependent, trainer)
    assert node("new").load(source)["tensors"] == version.digests


def test_an_older_copy_of_the_weights_is_not_left_for_other_tools(site, trainer, node):
    torch.save({"a": torch.ones(2)}, trainer.folder / "pytorch_model.bin")
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    (trainer.folder / "pytorch_model.bin").unlink()
    assert "pytorch_model.bin" in fails("conflict", "push", trainer.step().folder, site.source, "--patch-only")
    pusher.push(trainer, site.source, "--patch-only", "--delete")
    assert site.names() - set(hidden(site)) == {MANIFEST, "config.json"}


def test_an_ordinary_push_starts_no_chain_at_its_base(site, trainer, node):
    pusher, own, other = node("pusher"), f"{site.source}own/", f"{site.source}other/"
    pusher.push(trainer, own, "--patch-only")
    pusher.push(trainer.step(), own, "--patch-only")
    pusher.push(trainer, other, "--pack")
    digests = trainer.digests
    pusher.push(trainer, own, "--files", "config.json", "--base", other)
    pusher.push(trainer, own, "--files", "config.json")
    pusher.push(trainer.step(), other)
    assert node("new").load(own)["tensors"] == digests


def test_objects_that_were_restored_with_other_etags_are_not_deleted(site, trainer, node):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    pusher.push(trainer.step(), site.source, "--patch-only")
    [whole] = hidden(site, ".whole")
    site.put(whole, site.get(whole))
    pusher.push(trainer, site.source, "--files", "config.json")
    assert node("new").load(site.source)["tensors"] == trainer.digests


def test_a_promotion_takes_every_variant_and_no_damaged_pack(site, trainer, node):
    pusher, staging, live = node("pusher"), f"{site.source}staging/", f"{site.source}live/"
    write_model(trainer.folder / "extra", shards=1, tensors=1, size=1000)
    next((trainer.folder / "extra").glob("*.safetensors")).rename(trainer.folder / "model.fp16.safetensors")
    shutil.rmtree(trainer.folder / "extra")
    version = pusher.push(trainer, staging, "--pack")["version"]
    damage(site, *hidden(site, ".pack", "staging/"), "flipped")
    mega("push", staging, live, "--patch-only")
    assert mega("push", live, f"{site.source}plain/")["version"] == version
    assert node("new").load(live)["tensors"] == trainer.digests


def test_a_pack_does_not_hide_a_file_that_was_replaced_by_hand(store, folder, trainer):
    mega("push", trainer.folder, folder, "--pack")
    flip_byte(folder / "model.safetensors", 4_500_000)
    later = time.time() + 5
    os.utime(folder / "model.safetensors", (later, later))
    assert "does not match its manifest" in fails("corrupt", "load", "s3://models/m/")


def first_patch(contents):
    return next(content["patch"] for content in contents.values() if "patch" in content)


@pytest.mark.parametrize(
    "edit",
    [
        lambda contents: first_patch(contents).update(path="../private/note"),
        lambda contents: contents[first_patch(contents)["bases"][0]].update(size=2**64 - 1),
        lambda contents: contents[first_patch(contents)["bases"][0]].update(pack=first_patch(contents)),
    ],
)
def test_a_list_of_encodings_that_no_push_writes_is_refused(site, trainer, node, edit):
    pusher = node("pusher")
    pusher.push(trainer, site.source, "--patch-only")
    pusher.push(trainer.step(), site.source, "--patch-only")
    manifest = json.loads(site.get(MANIFEST))
    edit(manifest["encodings"]["contents"])
    site.put(MANIFEST, json.dumps(manifest).encode())
    assert "fails its own checksum" in fails("corrupt", "load", site.source)

    compact = json.dumps(manifest["encodings"], separators=(",", ":"))
    manifest["encodings_checksum"] = hashlib.sha256(compact.encode()).hexdigest()
    site.put(MANIFEST, json.dumps(manifest).encode())
    assert "is not valid" in fails("corrupt", "load", site.source)
    assert "damaged" in fails("conflict", "push", trainer.folder, site.source, "--files", "config.json")
