"""One id for each version, whoever shows it, and `--revision`."""

import os
import shutil
from pathlib import Path

import mega_loader
import pytest
from support.command import fails, listed, load, mega, prefetch, run
from support.models import FIXTURES, contents, hash_arrays, hashes, read_digests, write_model

SAMPLE_ENDPOINTS = {"AWS_ENDPOINT_URL": "http://127.0.0.1:47001", "MEGA_OFFLINE": 1}


def version_of(source, *arguments, **env):
    return mega("inspect", source, *arguments, **env)["version"]


def ids_shown(source, **env):
    """The id according to each command and to Python. The load comes first, and so sees no companions."""
    stats = {}
    shown = [load(source, **env)["version"], version_of(source, **env)]
    shown.append(mega("prefetch", source, **env)["models"][0]["version"])
    shown.append(run("run", source, "--", "printenv", "MEGA_VERSION", **env).stdout.strip())
    mega_loader.load_state_dict(source, framework="np", stats=stats)
    return {*shown, stats["version"]}


@pytest.fixture
def two_versions(publish):
    """s3://models/m/ has moved on, and both versions are cached."""
    first = publish("m")
    first.files, first.version = contents(first.folder), mega("prefetch", first.url)["models"][0]["version"]
    second = publish("m")
    second.version = mega("prefetch", second.url)["models"][0]["version"]
    assert first.version != second.version
    return first, second


def test_with_a_manifest_the_id_depends_on_the_content_alone(store, site, tmp_path):
    write_model(Path("m"), 2, 2, 1000)
    version = mega("push", "m", site.source)["version"]
    assert mega("push", "m", site.source, "--dry-run")["version"] == version
    assert mega("push", "m", store.root / "models/copy")["version"] == version
    for source in (site.source, f"{store.url}/models/copy/", store.root / "models/copy"):
        assert ids_shown(source) == {version}
    assert {model["version"] for model in listed()} == {version}

    config = Path("m/config.json").read_text()
    Path("m/config.json").write_text("{}")
    edited = mega("push", "m", site.source)["version"]
    assert edited != version and load(site.source)["version"] == edited
    assert {model["version"] for model in listed()} == {version, edited}
    Path("m/config.json").write_text(config)
    assert mega("push", "m", site.source)["version"] == version


def test_the_ids_of_a_stored_manifest_and_of_a_listing_never_change():
    assert version_of(FIXTURES / "manifest-v1/model") == "cb90f8f575b7"
    shutil.copytree(FIXTURES / "cache-v1/model", "local")
    for path in Path("local").iterdir():
        os.utime(path, (1, 1))
    assert version_of("local") == "4a2806a6353d"


@pytest.mark.parametrize("kind", ["s3", "local"])
def test_without_a_manifest_the_id_follows_the_weights_and_the_config(publish, tmp_path, kind):
    model = publish("m")
    source = model.url if kind == "s3" else model.folder
    (first,) = ids_shown(source)
    assert version_of(source, MEGA_CACHE_DIR=tmp_path / "another node") == first
    for name in ("README.md", "server.log", "optimizer.pt"):
        (model.folder / name).write_text("no part of the model")
    assert version_of(source) == first
    (model.folder / "config.json").write_text("{}")
    (second,) = ids_shown(source)
    publish("m")
    assert len({first, second, version_of(source)}) == 3


def test_an_old_version_is_used_from_the_cache_without_a_request(store, two_versions):
    first, second = two_versions
    store.reset()
    loaded = load(first.url, "--revision", first.version[:6].upper(), "--no-stale")
    assert (loaded["tensors"], loaded["version"], loaded["stale"]) == (first.digests, first.version, False)
    assert contents(prefetch(first.url, "--revision", first.version, "--to", "copy")).items() >= first.files.items()
    assert run("run", first.url, "--revision", first.version, "--", "cat", "{}/config.json").stdout == '{"seed": 1}'
    tensors = mega_loader.load_state_dict(first.url, framework="np", revision=first.version)
    assert hash_arrays(tensors) == hashes(first.digests) and not store.log
    # The rollback has not made it the latest.
    assert load(first.url, MEGA_OFFLINE=1)["version"] == load(first.url)["version"] == second.version


def test_the_store_s_version_is_fetched_and_any_other_is_not_found(store, publish, tmp_path):
    model = publish("m")
    gone = version_of(model.url, MEGA_CACHE_DIR=tmp_path / "another node")
    assert load(model.url, "--revision", gone, "--include", "layers.1.*")["version"] == gone
    model = publish("m")
    current = version_of(model.url, MEGA_CACHE_DIR=tmp_path / "another node")
    store.reset()
    for command in ("load", "prefetch", "inspect", "verify"):
        message = fails("not_found", command, model.url, "--revision", gone)
        assert gone in message and current in message
    assert current in fails("offline", "load", model.url, "--revision", current, MEGA_OFFLINE=1)
    fails("not_found", "load", model.folder, "--revision", gone)
    assert not any(request.is_bulk for request in store.log)
    assert load(model.url, "--revision", current)["tensors"] == model.digests


def test_an_outage_never_gives_another_version_than_the_one_asked_for(store, two_versions):
    store.set(down=True)
    message = fails("unreachable", "load", two_versions[0].url, "--revision", "0" * 12, MEGA_RETRY_TIMEOUT=0.2)
    assert "the cache cannot supply version 000000000000" in message


def test_a_version_that_was_deleted_from_the_store_is_refused_for_that_reason(publish):
    model = publish("m")
    deleted = load(model.url)["version"]
    shutil.rmtree(model.folder)
    fails("not_found", "load", model.url)
    assert "deleted" in fails("not_found", "load", publish("m").url, "--revision", deleted)


@pytest.mark.parametrize("options", [[], ["--unpin-others"]])
def test_a_pin_with_a_revision_keeps_only_that_version(two_versions, options):
    first, second = two_versions
    prefetch(first.url, "--revision", first.version, "--pin", *options)
    assert {model["version"]: model["pinned"] for model in listed()} == {first.version: True, second.version: False}


@pytest.mark.parametrize("revision", ["", " ", "abc", "main"])
def test_a_revision_that_can_be_no_id_is_refused(store, revision):
    assert "revision" in fails("invalid_argument", "load", "s3://models/m/", "--revision", revision) and not store.log


def test_a_version_keeps_its_id_when_only_other_files_of_its_folder_change(store, publish):
    model = publish("m")
    first = load(model.url)["version"]
    (model.folder / "generation_config.json").write_text("{}")
    assert load(model.url)["version"] != first
    store.reset()
    assert load(model.url, "--revision", first)["version"] == first and not store.log


def test_files_of_one_manifest_are_one_version_in_a_list_too(store, folder):
    digests = write_model(Path("m"), 2, 2, 1000)
    version = mega("push", "m", folder)["version"]
    shards, stats = [f"s3://models/m/{path.name}" for path in Path("m").glob("*.safetensors")], {}
    mega_loader.load_state_dict(shards, framework="np", stats=stats)
    write_model(Path("m"), 2, 2, 1000, seed=1)
    mega("push", "m", folder)
    tensors = mega_loader.load_state_dict(shards, framework="np", revision=version)
    assert stats["version"] == version and hash_arrays(tensors) == hashes(digests)


def test_a_revision_narrows_what_the_cache_removes(two_versions):
    first, second = two_versions
    fails("not_found", "cache", "rm", first.url, "--revision", "0" * 12)
    mega("cache", "rm", first.url, "--revision", first.version)
    assert [model["version"] for model in listed()] == [second.version]
    assert len(mega("cache", "rm", second.version)["removed"]) == 1


def test_on_the_hub_the_id_is_the_commit(hub, model, tmp_path):
    first, digests = hub.commit, model.digests
    assert ids_shown(model.url) == {first[:12]}
    for revision in (first[:12], first, "main"):
        assert version_of(model.url, "--revision", revision, MEGA_CACHE_DIR=tmp_path / revision) == first[:12]
    write_model(model.folder, 1, 1, 1000, seed=1)
    hub.publish()
    assert version_of(model.url) == hub.commit[:12] != first[:12]
    hub.front.reset()
    for revision in (first[:12], first):
        assert load(model.url, "--revision", revision)["tensors"] == digests and not hub.front.log
    fails("invalid_argument", "load", f"{model.url}@v1", "--revision", "v2")
    fails("invalid_argument", "load", model.url, "--revision", "..")


def test_the_ids_that_the_first_release_showed_are_still_accepted(cache):
    shutil.copytree(FIXTURES / "catalog-v1", cache)
    ids = {model["source"]: model["version"] for model in listed()}
    assert sorted(ids.values()) == ["3bfa34dd", "6878b6ea"]
    loaded = load("s3://models/tiny/", "--revision", ids["s3://models/tiny/"], **SAMPLE_ENDPOINTS)
    assert loaded["tensors"] == read_digests(FIXTURES / "cache-v1/model")
    assert listed()[0]["version"] == loaded["version"]
    assert len(mega("cache", "rm", "--force", *ids.values())["removed"]) == 2
