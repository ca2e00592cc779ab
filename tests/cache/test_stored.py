"""What an earlier release stored still opens. The samples must never be written again."""

import json
import re
import shutil

import pytest
from servers.wire import MANIFEST
from support.command import listed, load, mega, prefetch
from support.models import FIXTURES, cached_files, contents, read_digests

SAMPLE = FIXTURES / "cache-v1"
OFFLINE = {"MEGA_OFFLINE": 1, "AWS_ENDPOINT_URL": "http://127.0.0.1:47001", "HF_ENDPOINT": "http://127.0.0.1:47002"}
SOURCES = ["s3://models/tiny/", "http://127.0.0.1:47001/models/tiny/", "hf://org/name"]


def test_a_version_1_cache_opens(cache):
    shutil.copytree(SAMPLE / "cache", cache)
    for source in SOURCES:
        loaded = load(source, **OFFLINE)
        assert loaded["tensors"] == read_digests(SAMPLE / "model") and loaded["stale"]
        assert loaded["verified"] == source.startswith("hf://")
    assert contents(prefetch(SOURCES[0], **OFFLINE)) == contents(SAMPLE / "model")


@pytest.mark.parametrize(("sample", "sources"), [(SAMPLE, SOURCES), (FIXTURES / "manifest-v1", SOURCES[:1])])
def test_a_cache_without_a_catalog_is_listed_once_loaded_and_kept_until_it_is_removed(cache, sample, sources):
    shutil.copytree(sample / "cache", cache)
    assert mega("cache", "prune", **OFFLINE)["removed"] == []
    for source in sources:
        assert load(source, **OFFLINE)["tensors"] == read_digests(sample / "model")
    models = listed(**OFFLINE)
    assert sorted(model["source"] for model in models) == sorted(sources)
    assert all(model["cached"] == model["size"] > 0 and not model["old"] for model in models)
    assert mega("cache", "verify", **OFFLINE)["damaged"] == []
    assert len(mega("cache", "rm", *sources, **OFFLINE)["removed"]) == len(sources)
    # An earlier release's record does not name the entry that its manifest was fetched into.
    assert listed(**OFFLINE) == [] and all(b"mega-manifest" in path.read_bytes() for path in cached_files(cache))
    mega("cache", "prune", "--to", 0, **OFFLINE)
    assert cached_files(cache) == []


def test_a_version_1_cache_survives_a_prune_with_other_endpoints(cache):
    shutil.copytree(SAMPLE / "cache", cache)
    assert mega("cache", "prune")["removed"] == []
    for source in SOURCES:
        assert load(source, **OFFLINE)["tensors"] == read_digests(SAMPLE / "model")


def test_a_version_1_catalog_keeps_its_pin_and_its_counters(cache):
    shutil.copytree(FIXTURES / "catalog-v1", cache)
    assert {model["source"]: model["pinned"] for model in listed()} == {SOURCES[0]: True, SOURCES[1]: False}
    counts = mega("cache", "metrics")
    assert (counts["mega_cache_hits_total"], counts["mega_cache_misses_total"]) == (1, 2)
    assert [model["source"] for model in mega("cache", "prune", "--to", 0)["removed"]] == [SOURCES[1]]
    assert load(SOURCES[0], **OFFLINE)["tensors"] == read_digests(SAMPLE / "model")


def test_a_version_1_copy_is_known_to_be_ours(model, tmp_path):
    to = shutil.copytree(SAMPLE / "model", tmp_path / "to")
    # A checkout keeps neither inodes nor times, so the list is given those that the files have here.
    listed = json.loads((to / ".mega-files.json").read_text())
    for name, entry in listed["files"].items():
        stat = (to / name).stat()
        seconds, nanoseconds = divmod(stat.st_mtime_ns, 10**9)
        entry["stamp"] = f"{stat.st_ino} {stat.st_size} {seconds}.{nanoseconds:09}"
    (to / ".mega-files.json").write_text(json.dumps(listed))
    assert contents(model.folder).items() <= contents(prefetch(model.url, "--to", to)).items()


def test_a_version_1_manifest_opens_and_is_written_the_same(cache, tmp_path):
    sample = FIXTURES / "manifest-v1"
    shutil.copytree(sample / "cache", cache)
    for source in (sample / "model", SOURCES[0]):
        loaded = load(source, **OFFLINE)
        assert loaded["tensors"] == read_digests(sample / "model") and loaded["verified"]
    assert len(mega("verify", sample / "model")["files"]) == 4
    # Chunks that were cut or hashed in another way would not be found in what is stored.
    mega("push", sample / "model", tmp_path / "again")
    again, original = contents(tmp_path / "again"), contents(sample / "model")
    again[MANIFEST] = re.sub(rb',"pushed":\[.*?\]', b"", again[MANIFEST])
    assert again == original
