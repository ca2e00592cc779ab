"""`mega push` to a real registry."""

import json
from pathlib import Path

import numpy as np
import pytest
from registries.clients import CONTAINER, GZIP_LAYER, below, oras_pull, oras_push, tar
from servers.registry import TITLE
from servers.wire import MANIFEST, Flip, flipped, once
from support.command import checked_by, fails, finish, load, mega, prefetch, start
from support.models import BLOCK, flip_byte, hash_arrays, hashes, read_digests, shard_name, size_of, tree, write_model

FOLDER, SHARD = Path("model"), shard_name(1, 2)


@pytest.fixture
def digests():
    """Of a model in FOLDER, with two shards of three blocks."""
    return write_model(FOLDER, 2, 4, 2_300_000)


def changes(pushed):
    return {file["name"]: file["change"] for file in pushed["files"] if file["change"] != "unchanged"}


def without_manifest(files):
    return {name: data for name, data in files.items() if name != MANIFEST}


def test_oras_pulls_what_was_pushed_byte_for_byte(repository, digests):
    (FOLDER / "sub folder").mkdir()
    for name, text in {"sub folder/ünï.json": "{}", "merges.txt": "", "README.md": "# M", "modeling.py": "a"}.items():
        (FOLDER / name).write_text(text)
    pushed = mega("push", FOLDER, repository.source)
    assert pushed["stats"]["bytes_uploaded"] == sum(map(len, tree(FOLDER).values())) and not pushed["stderr"]
    assert without_manifest(oras_pull(repository.direct, "pulled")) == tree(FOLDER)
    loaded = load(repository.source)
    assert loaded["tensors"] == digests and checked_by(loaded) == {"manifest"}
    assert (
        loaded["version"] == pushed["version"] == mega("push", FOLDER, "copy")["version"] == load("pulled")["version"]
    )

    manifest = repository.manifest()
    assert manifest["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    kinds = {it["annotations"]["org.cncf.model.filepath"]: it["mediaType"] for it in manifest["layers"]}
    for name, kind in {
        SHARD: "weight",
        "config.json": "weight.config",
        "README.md": "doc",
        "modeling.py": "code",
    }.items():
        assert kinds[name] == f"application/vnd.cncf.model.{kind}.v1.raw"
    config = json.loads(repository.server.blob_path(manifest["config"]["digest"]).read_bytes())
    assert config["modelfs"] == {"type": "layers", "diffIds": [it["digest"] for it in manifest["layers"]]}


def test_only_changed_files_go_up_and_only_changed_tensors_come_down(repository, digests):
    mega("push", FOLDER, repository.source)
    prefetch(repository.source)
    before = repository.manifest()
    repository.traffic()
    assert not changes(mega("push", FOLDER, repository.source)) and repository.manifest() == before
    assert mega("push", FOLDER, repository.at(":v2"))["stats"]["bytes_uploaded"] == 0
    assert repository.manifest("v2") == before and repository.traffic()[0] < 30_000

    flip_byte(FOLDER / SHARD, 1_000_000)
    assert changes(mega("push", FOLDER, repository.source, "--dry-run")) == {SHARD: "replaced"}
    assert not any(it.is_write for it in repository.log)
    assert changes(mega("push", FOLDER, repository.source)) == {SHARD: "replaced"}
    assert repository.traffic()[0] < 0.51 * size_of(FOLDER)
    assert load(repository.source)["tensors"] == read_digests(FOLDER) != digests
    assert repository.traffic()[1] < BLOCK + 100_000


def test_a_promotion_moves_no_weights(repository, digests):
    version = mega("push", FOLDER, repository.source)["version"]
    for target in (repository.at(":prod"), repository.at("-promoted:v1")):
        repository.traffic()
        pushed = mega("push", repository.source, target)
        assert pushed["version"] == version and pushed["provenance"]["source"] == repository.source
        assert sum(repository.traffic()) < 100_000
    assert load(target, MEGA_CACHE_DIR="cold")["tensors"] == digests
    repository.traffic()
    mega("push", FOLDER, repository.at("-based:v1"), "--base", repository.source)
    assert repository.traffic()[0] < 100_000


def test_a_model_goes_from_a_bucket_or_a_modelcar_to_a_registry_and_back(repository, model):
    pushed = mega("push", model.url, repository.source, MEGA_CACHE_LIMIT=0)
    assert without_manifest(oras_pull(repository.direct, "pulled")) == tree(model.folder)
    assert mega("push", repository.source, "back")["version"] == pushed["version"]
    assert without_manifest(tree("back")) == tree(model.folder)

    layer = repository.blob(tar(below("models/", tree(model.folder)), "gz"), GZIP_LAYER)
    repository.publish([layer], CONTAINER, tag="car")
    repository.traffic()
    assert (
        mega("push", repository.at(":car"), repository.at(":raw"), MEGA_CACHE_DIR="other")["version"]
        == pushed["version"]
    )
    assert sum(repository.traffic()) < 1.03 * layer["size"]


def test_a_tag_keeps_only_the_files_that_a_push_leaves_out(repository, digests):
    import mega_loader

    (FOLDER / "README.md").write_text("# M")
    (FOLDER / "chat_template.jinja").write_text("old")
    mega("push", FOLDER, repository.source)
    (FOLDER / "chat_template.jinja").unlink()
    version = mega("push", FOLDER, repository.at(":new"))["version"]
    promoted = mega("push", repository.at(":new"), repository.source)
    assert changes(promoted) == {"chat_template.jinja": "deleted"} and promoted["version"] == version
    (FOLDER / "README.md").write_text("# Edited")
    assert changes(mega("push", FOLDER, repository.source, "--files", "README.md")) == {"README.md": "replaced"}
    assert without_manifest(oras_pull(repository.direct, "edited")) == tree(FOLDER)

    state = {"w": np.arange(1000, dtype=np.float32)}
    mega_loader.push(state, repository.source)
    mega_loader.push(state, repository.at(":v2"), base=repository.source)
    for tag in (":v1", ":v2"):
        assert hashes(load(repository.at(tag))["tensors"]) == hash_arrays(state)
        assert tree(prefetch(repository.at(tag))).keys() == {"README.md", "config.json", "model.safetensors"}


def test_an_image_that_mega_did_not_write_is_replaced_only_by_force(repository, digests):
    oras_push(repository.direct, FOLDER, "config.json")
    repository.publish([repository.blob(tar({"bin/sh": b"#!"}, "gz"), GZIP_LAYER)], CONTAINER, tag="app")
    mega("push", FOLDER, repository.at(":added"))
    added = repository.blob(b"{}", annotations={TITLE: "added.json"})
    repository.publish([*repository.manifest("added")["layers"], added], tag="added")
    for tag in ("v1", "app", "added"):
        before = repository.manifest(tag)
        assert "--force" in fails("conflict", "push", FOLDER, repository.at(f":{tag}"))
        assert repository.manifest(tag) == before
        mega("push", FOLDER, repository.at(f":{tag}"), "--force")
        assert tree(prefetch(repository.at(f":{tag}"))) == tree(FOLDER)


def test_what_a_registry_cannot_hold_is_refused_before_any_request(repository, digests):
    for target in (repository.at(":v1/folder"), repository.at("@sha256:" + "0" * 64)):
        assert "only a tag" in fails("invalid_argument", "push", FOLDER, target)
    for flag in ("--pack", "--patch-only"):
        fails("invalid_argument", "push", FOLDER, repository.source, flag)
    fails("unsupported", "manifest", repository.source)
    fails("offline", "push", FOLDER, repository.source, MEGA_OFFLINE=1)
    assert not repository.log


def is_large_upload(exchange):
    return exchange.method == "PATCH" and exchange.size > BLOCK


def damage(exchange):
    exchange.body = flipped(exchange.body, 5_000_000)


def lose_reply(exchange):
    exchange.forward()
    exchange.drop()


FAULTS = {
    "an upload is dropped": (is_large_upload, lambda it: it.drop()),
    "an upload is throttled": (is_large_upload, lambda it: it.refuse(503, "SlowDown")),
    "an upload is damaged": (is_large_upload, damage),
    "an upload's reply is lost": (is_large_upload, lose_reply),
    "a commit's reply is lost": (lambda it: "digest" in it.query, lose_reply),
    "the tag's reply is lost": (lambda it: it.method == "PUT" and "/manifests/" in it.path, lose_reply),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_push_outlasts_a_fault(repository, fault):
    # The registry checks an upload only if it lacks a blob with that digest, in any repository.
    write_model(FOLDER, 1, 4, 2_300_000, seed=200 + list(FAULTS).index(fault))
    repository.script = once(*FAULTS[fault])
    assert mega("push", FOLDER, repository.source)["stats"]["retries"] >= 1
    assert without_manifest(oras_pull(repository.direct, "pulled")) == tree(FOLDER)


def test_a_source_that_is_damaged_on_the_way_is_sent_again(repository, digests, site):
    mega("push", FOLDER, site.source, **site.env)
    site.script = flip = Flip((FOLDER / SHARD).read_bytes()[6_000_000:6_000_100])
    mega("push", site.source, repository.source, **site.env)
    assert flip.count == 1 and without_manifest(oras_pull(repository.direct, "pulled")) == tree(FOLDER)


def test_a_killed_push_leaves_the_old_version_and_the_next_sends_only_the_rest(repository, digests):
    mega("push", FOLDER, repository.source)
    newer = write_model(FOLDER, 2, 4, 2_300_000, seed=1)

    def kill(exchange):
        process.kill()
        exchange.drop()

    repository.script = once(lambda it: it.method == "PUT" and "/manifests/" in it.path, kill)
    process = start("push", FOLDER, repository.source)
    assert finish(process).returncode == -9 and load(repository.source)["tensors"] == digests
    assert mega("push", FOLDER, repository.source)["stats"]["bytes_uploaded"] == 0
    assert load(repository.source)["tensors"] == newer


def test_a_manifest_that_disagrees_with_a_layer_does_not_answer_for_it_from_the_cache(repository, digests):
    mega("push", FOLDER, "pushed")
    mega("push", FOLDER, repository.at(":first"))
    load(repository.at(":first"))
    flip_byte(Path("pushed") / SHARD, 9_000_000)
    oras_push(repository.direct, "pushed")
    assert SHARD in fails("corrupt", "load", repository.source)
