"""Pushes whose source is in a store: from the hub to a bucket, from one prefix to another, and to a local folder."""

import json
import os
import shutil
import threading
import time

import mega_loader
import pytest
from servers import clouds
from servers.wire import INDEX, JOURNAL, MANIFEST, PART, Flip, Site, once
from support.command import fails, finish, load, mega, prefetch, start, wait_until, warnings
from support.models import BLOCK, cached_files, flip_byte, flip_inside, shard_name, tree, write_model
from support.pushes import LEASE, SHARD, Folder, changes, is_at


def small_model(folder, seed=0):
    return write_model(folder, shards=2, tensors=2, size=50_000, seed=seed)


def manifest_of(destination):
    return json.loads(destination.get(MANIFEST))


def entries(destination):
    """What the manifest says of the files' contents."""
    return {name: entry | {"etag": None} for name, entry in manifest_of(destination)["files"].items()}


def writes(site):
    """What has been written since the last reset, but for the journal."""
    return [exchange for exchange in site.log if exchange.is_write and exchange.name != JOURNAL]


def make_wide(hub, model):
    """Gives the hub's model one shard of three parts."""
    for path in model.folder.iterdir():
        path.unlink()
    model.digests = write_model(model.folder, shards=1, size=9_000_000)
    hub.publish()


@pytest.fixture
def origin(minio):
    """A second prefix of the same bucket, for sources."""
    with Site(minio) as origin:
        yield origin


@pytest.fixture(params=["bucket", "folder"])
def dest(request, hub, site, tmp_path):
    return site if request.param == "bucket" else Folder(tmp_path / "dest")


def test_the_hub_s_files_are_read_once_and_a_repeat_moves_nothing(hub, store, model, dest, site, cache):
    for name in ("README.md", "LICENSE", ".gitattributes", "pytorch_model.bin", "onnx/model.onnx"):
        (model.folder / name).parent.mkdir(exist_ok=True)
        (model.folder / name).write_text(name)
    (model.folder / "empty.txt").touch()
    hub.publish()
    pushed = mega("push", model.url, dest.source, MEGA_CACHE_LIMIT=0, HF_TOKEN="hf_madeup")
    assert store.moved < 1.01 * model.size and not cached_files(cache) and not warnings(pushed)
    assert pushed["left_out"] == [".gitattributes", "onnx/", "pytorch_model.bin"]
    assert dest.files() == tree(prefetch(model.url, MEGA_CACHE_DIR="elsewhere"))
    assert {"README.md", "LICENSE", "empty.txt"} < dest.names() and b"hf_madeup" not in dest.get(MANIFEST)
    assert load(dest.source, MEGA_CACHE_DIR="elsewhere")["tensors"] == model.digests
    provenance = {"source": "hf://org/name", "commit": hub.commit}
    assert pushed["provenance"] == mega("inspect", dest.source)["provenance"] == provenance

    store.reset(), site.reset()
    before = dest.get(MANIFEST)
    assert changes(mega("push", model.url, dest.source, MEGA_CACHE_DIR="fresh")) == {}
    assert store.moved < 0.01 * model.size and not writes(site) and dest.get(MANIFEST) == before
    assert not any(path.endswith("README.md") for path in store.asked_for)

    mega("push", prefetch(model.url, MEGA_CACHE_DIR="elsewhere"), "from-disk")
    assert entries(dest) == entries(Folder(cache.parent / "from-disk"))


def test_a_new_commit_is_read_once_and_only_its_new_parts_are_sent(hub, store, model, site):
    make_wide(hub, model)
    mega("push", model.url, site.source)
    flip_byte(model.folder / SHARD, PART + 2 * BLOCK)
    hub.publish()
    store.reset(), site.reset()
    assert changes(mega("push", model.url, site.source, "--dry-run")) == {SHARD: "replaced"}
    assert store.moved < BLOCK and not any(exchange.is_write for exchange in site.log)
    store.reset()
    pushed = mega("push", model.url, site.source)
    assert pushed["stats"]["bytes_uploaded"] == PART and site.up < 1.01 * PART and store.moved < 1.01 * model.size
    assert site.files() == tree(model.folder) and manifest_of(site)["provenance"]["commit"] == hub.commit

    store.reset()
    based = mega("push", model.url, f"{site.source}v2/", "--base", site.source)
    assert based["stats"]["bytes_uploaded"] == 0 and store.moved < BLOCK
    assert site.get(f"v2/{SHARD}") == (model.folder / SHARD).read_bytes()


def test_a_file_that_fails_the_hub_s_hash_is_not_published(hub, model, dest, site):
    mega("push", model.url, dest.source)
    before = dest.files(), dest.get(MANIFEST)
    write_model(model.folder, tensors=1, size=300_000, seed=1)
    hub.publish()
    flip_byte(model.shard(2), 200_000)
    assert "the hash that the hub publishes" in fails("corrupt", "push", model.url, dest.source)
    assert (dest.files(), dest.get(MANIFEST)) == before and not site.uploads()


def test_a_cached_model_is_pushed_without_a_download(hub, store, model, dest):
    prefetch(model.url)
    store.reset()
    mega("push", model.url, dest.source)
    assert store.moved == 0 and dest.files() == tree(model.folder)


def test_a_killed_push_does_not_send_its_parts_again(hub, model, site):
    make_wide(hub, model)
    release = threading.Event()

    def hold_last_part(exchange):
        if is_at("part", SHARD)(exchange) and exchange.query["partNumber"] == "3":
            release.wait()
            exchange.drop()

    site.script = hold_last_part
    pushing = start("push", model.url, site.source, **LEASE)
    wait_until(lambda: sum(part.status == 200 and part.name == SHARD for part in site.seen("part")) == 2)
    pushing.kill(), finish(pushing), release.set(), site.settle()
    site.script = None
    assert site.names() == {JOURNAL}
    assert mega("push", model.url, site.source)["stats"]["bytes_uploaded"] < model.size - 2 * PART + 10_000
    assert site.files() == tree(model.folder) and not site.uploads()


def test_a_push_killed_before_its_manifest_is_finished_by_the_next(hub, model, site):
    pushing = []
    site.script = once(is_at("put", MANIFEST), lambda exchange: (pushing[0].kill(), exchange.drop()))
    pushing.append(start("push", model.url, site.source, **LEASE))
    finish(pushing[0]), site.settle()
    assert MANIFEST not in site.names()
    assert mega("push", model.url, site.source)["stats"]["bytes_uploaded"] == 0
    assert site.files() == tree(model.folder) and mega("verify", site.source)["verified"]


def test_conflicts_deletions_and_choices_are_as_for_a_local_folder(hub, model, dest):
    dest.put("config.json", b"someone's")
    assert "--force" in fails("conflict", "push", model.url, dest.source)
    assert dest.names() == {"config.json"}
    assert changes(mega("push", model.url, dest.source, "--force", "--files", "c*")) == {"config.json": "replaced"}
    dest.put(shard_name(1), model.shard(1).read_bytes())
    (model.folder / "notes.txt").write_text("soon gone")
    hub.publish()
    assert changes(mega("push", model.url, dest.source)).keys() == {shard_name(2), shard_name(3), INDEX, "notes.txt"}

    shutil.rmtree(model.folder)
    small_model(model.folder, seed=1)
    hub.publish()
    mega("push", model.url, dest.source)
    assert dest.files() == tree(model.folder) | {"notes.txt": b"soon gone"}
    assert changes(mega("push", model.url, dest.source, "--delete")) == {"notes.txt": "deleted"}


def test_provenance_follows_the_weights(hub, model, site, tmp_path):
    provenance = mega_loader.push(model.url, tmp_path / "disk")["provenance"]
    assert provenance["commit"] == hub.commit
    (tmp_path / "disk/README.md").write_text("ours")
    assert mega("push", "disk", site.source)["provenance"] == provenance
    mega("manifest", site.source)
    small_model(tmp_path / "other", seed=1)
    mega("push", "other", site.source, "--files", "config.json")
    assert manifest_of(site)["provenance"] == provenance
    assert mega("push", "other", site.source)["provenance"] is None
    assert mega("inspect", site.source)["provenance"] is None


def test_a_promotion_takes_every_listed_file_and_reads_none(site, origin, tmp_path):
    folder = tmp_path / "m"
    write_model(folder, shards=1, size=5_000_000)
    (folder / INDEX).unlink()
    (folder / SHARD).rename(folder / "model.fp16.safetensors")
    small_model(tmp_path / "small")
    shutil.copy(tmp_path / "small" / shard_name(1, 2), folder / "model.bf16.safetensors")
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(os.urandom(300_000))
    (folder / "empty").touch()
    version = mega("push", folder, origin.source)["version"]
    origin.put("scores.txt", b"not part of the model")
    site.reset()
    pushed = mega("push", origin.source, site.source)
    assert site.up + site.down < 200_000 and pushed["left_out"] == ["scores.txt"] and not warnings(pushed)
    assert site.files() == tree(folder) and entries(site) == entries(origin) and pushed["version"] == version
    assert pushed["provenance"] == {"source": origin.source} and mega("verify", site.source)["verified"]
    site.reset()
    assert changes(mega("push", origin.source, site.source)) == {} and not writes(site)

    one = mega("push", origin.source, "one", "--variant", "bf16")
    assert "model.fp16.safetensors" in one["left_out"] and (tmp_path / "one/model.bf16.safetensors").exists()
    some = mega("push", origin.source, "some", "--exclude-files", "*.fp16.*")
    assert tree(tmp_path / "some").keys() == {MANIFEST, *tree(folder)} - {"model.fp16.safetensors"}
    assert some["left_out"] == ["model.fp16.safetensors", "scores.txt"]


def test_a_promotion_keeps_what_a_prefetch_leaves_out_and_what_a_load_needs(site, origin, tmp_path):
    small_model(tmp_path / "m")
    (tmp_path / "m/original").mkdir()
    (tmp_path / "m/original/params.json").write_text("{}")
    mega("push", "m", origin.source)
    origin.put("chat_template.jinja", b"added by another tool")
    pushed = mega("push", origin.source, site.source)
    assert site.files() == origin.files() and pushed["left_out"] == []
    assert "`chat_template.jinja`, so the copy is another version" in pushed["stderr"]
    origin.delete("original/params.json")
    assert "though the manifest lists it" in fails("not_found", "push", origin.source, "copy")


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("copies", [True, False])
def test_another_bucket_is_copied_from_or_else_streamed(site, minio, tmp_path, has_manifest, copies):
    write_model(tmp_path / "m", shards=2, tensors=1, size=2_000_000)
    size, bucket = 4_000_000, f"staging-{site.prefix}"
    minio.client.create_bucket(Bucket=bucket)
    for name, data in tree(tmp_path / "m").items():
        minio.client.put_object(Bucket=bucket, Key=name, Body=data)
    if has_manifest:
        mega("manifest", f"s3://{bucket}/")
    site.reset()
    site.script = lambda exchange: not copies and exchange.action == "copy" and exchange.refuse(403, "AccessDenied")
    pushed = mega("push", f"s3://{bucket}/", site.source)
    assert site.files() == tree(tmp_path / "m") and bool(warnings(pushed)) != copies
    assert round(site.up / size, 1) == (0 if copies else 1)
    assert round(site.down / size, 1) == (0 if copies and has_manifest else 1)
    site.reset()
    assert changes(mega("push", f"s3://{bucket}/", site.source)) == {} and site.down < 0.05 * size


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("to", ["bucket", "folder"])
def test_bytes_that_are_damaged_on_the_way_are_read_again(site, origin, tmp_path, has_manifest, to):
    write_model(tmp_path / "m", shards=1, tensors=2, size=2_500_000)
    mega("push", "m", origin.source) if has_manifest else origin.upload(tmp_path / "m")
    flip = Flip((tmp_path / "m" / SHARD).read_bytes()[BLOCK + 100 :][:32])
    site.script = lambda exchange: (
        exchange.refuse(501, "NotImplemented") if exchange.action == "copy" else flip(exchange)
    )
    dest = site if to == "bucket" else Folder(tmp_path / "dest")
    mega("push", origin.source, dest.source)
    assert flip.count == 1 and dest.files() == tree(tmp_path / "m") and mega("verify", dest.source)["verified"]


def test_an_object_that_was_replaced_under_its_manifest_is_not_promoted(site, origin, tmp_path):
    small_model(tmp_path / "m")
    mega("push", "m", origin.source)
    name = shard_name(2, 2)
    origin.put(name, (tmp_path / "m" / name).read_bytes())
    assert mega("push", origin.source, site.source)["stats"]["bytes_uploaded"] == 0
    flip_inside(tmp_path / "m" / name, origin.get(name)[-32:])
    origin.put(name, (tmp_path / "m" / name).read_bytes())
    assert "does not match its manifest" in fails("corrupt", "push", origin.source, f"{site.source}v2/")
    assert not any(name.startswith("v2/") for name in site.names())


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("moment", ["create", "copy"])
def test_a_source_that_is_replaced_in_mid_push_leaves_the_destination_as_it_was(
    site, origin, tmp_path, has_manifest, moment
):
    for seed, name in enumerate(["old", "next", "later"]):
        small_model(tmp_path / name, seed)
    mega("push", "old", site.source)
    mega("push", "next", origin.source) if has_manifest else origin.upload(tmp_path / "next")
    name = shard_name(2, 2)

    def replace(exchange):
        exchange.forward()
        origin.put(name, (tmp_path / "later" / name).read_bytes())

    site.script = once(is_at(moment, name), replace)
    fails("changed", "push", origin.source, site.source)
    assert site.files() == tree(tmp_path / "old") and not site.uploads()


def test_a_source_that_is_or_holds_or_lies_in_the_destination_comes_to_no_harm(site, tmp_path):
    small_model(tmp_path / "m")
    site.upload(tmp_path / "m")
    files = tree(tmp_path / "m")
    for source in (site.source, site.source.rstrip("/"), site.source + INDEX):
        assert "onto itself" in fails("invalid_argument", "push", source, site.source)
    inner = f"{site.source}v[2]/"
    assert changes(mega("push", site.source, inner)).keys() == files.keys()
    again = mega("push", site.source, inner)
    assert changes(again) == {} and again["left_out"] == []

    small_model(tmp_path / "run/epoch-2", seed=1)
    small_model(tmp_path / "run", seed=2)
    run = f"{site.source}run/"
    mega("push", "run", run)
    assert "holds files of the model" in fails("conflict", "push", run, f"{run}epoch-2/")
    mega("push", f"{run}epoch-2/", run, "--delete")
    for name, data in tree(tmp_path / "run/epoch-2").items():
        assert site.get(f"run/{name}") == site.get(f"run/epoch-2/{name}") == data


def test_a_cached_revision_is_published_again_after_the_store_has_moved_on(site, origin, tmp_path):
    small_model(tmp_path / "v1"), small_model(tmp_path / "v2", seed=1)
    (tmp_path / "v2/notes.txt").write_text("only in the second version")
    first = mega("push", "v1", origin.source)["version"]
    prefetch(origin.source)
    second = mega("push", "v2", origin.source)["version"]
    fails("not_found", "push", "v2", site.source, "--revision", first)
    fails("not_found", "push", origin.source, site.source, "--revision", first, MEGA_CACHE_DIR="empty")
    assert mega("push", origin.source, site.source, "--revision", second)["version"] == second
    for dest in (site, origin):
        pushed = mega("push", origin.source, dest.source, "--revision", first, "--delete")
        assert pushed["version"] == first and dest.files() == tree(tmp_path / "v1") and not warnings(pushed)


def test_a_revision_of_the_hub_is_pushed(hub, model):
    pushed = mega_loader.push(model.url, "copy", revision=hub.commit)
    assert pushed["provenance"]["commit"] == hub.commit and load("copy")["version"] == pushed["version"]
    fails("not_found", "push", model.url, "none", "--revision", "absent")


@clouds.each("http", "gs", "az", "webhdfs")
def test_every_store_can_be_a_source(cloud, site, tmp_path):
    digests = small_model(tmp_path / "m")
    pushed = mega("push", cloud.upload(tmp_path / "m"), site.source)
    assert site.files() == tree(tmp_path / "m") and not warnings(pushed)
    assert load(site.source)["tensors"] == digests and cloud.secret.encode() not in site.get(MANIFEST)


@clouds.each("gs", "az")
def test_a_model_is_promoted_within_each_cloud(cloud, tmp_path):
    small_model(tmp_path / "m")
    version = mega("push", "m", cloud.url("staging/"))["version"]
    assert mega("push", cloud.url("staging/"), cloud.url("live/"))["version"] == version
    assert cloud.files("live") == tree(tmp_path / "m") and mega("verify", cloud.url("live/"))["verified"]


@pytest.mark.parametrize("server", [{"ignore_range": True}, {"no_etag": True}])
def test_a_server_that_sends_only_whole_files_is_read_twice_at_most(store, site, tmp_path, server):
    folder = store.root / "models/m"
    write_model(folder, shards=1, tensors=2, size=9_000_000)
    store.set(**server)
    pushed = mega("push", f"{store.url}/models/m/", site.source)
    assert site.files() == tree(folder) and pushed["stats"]["bytes_fetched"] < 2.1 * 18_000_000
    assert pushed["provenance"] == {"source": f"{store.url}/"}


def test_pushes_to_a_healthy_store_need_no_retry(minio, origin, tmp_path):
    small_model(tmp_path / "m")
    mega("push", "m", f"{origin.source}0/")
    for number in range(5):
        pushed = mega("push", f"{origin.source}{number}/", f"{origin.source}{number + 1}/", "--verbose")
        assert "connection closed" not in pushed["stderr"]


def test_a_local_weight_file_goes_by_itself(tmp_path):
    small_model(tmp_path / "m")
    assert changes(mega("push", f"m/{shard_name(1, 2)}", "one")) == {shard_name(1, 2): "new"}
    assert changes(mega("push", f"m/{INDEX}", "all")).keys() == tree(tmp_path / "m").keys()
    fails("invalid_format", "push", "m/config.json", "none")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_source_is_not_read_far_ahead_of_a_destination_that_waits(store, site, has_ranges):
    folder = store.root / "models/m"
    folder.mkdir()
    with open(folder / "model.onnx", "wb") as file:
        file.truncate(1 << 30)
    store.set(ignore_range=not has_ranges, no_etag=not has_ranges)
    release = threading.Event()
    site.script = lambda exchange: exchange.action == "part" and release.wait() and exchange.drop()
    pushing = start("push", f"{store.url}/models/m/model.onnx", site.source, MEGA_MEMORY_BUDGET="32MiB")
    try:
        wait_until(lambda: site.seen("part"))
        # With ranges, each block is read twice, since this server has no checksums.
        time.sleep(0.3)
        assert 0 < store.moved < 8 * PART
    finally:
        pushing.kill(), finish(pushing), release.set()
