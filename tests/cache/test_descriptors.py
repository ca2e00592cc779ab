"""Models with more files than the process may have open."""

import errno
import os
import resource
import shutil

import pytest
from support.command import attempt, load, mega, prefetch, warnings
from support.models import contents, write_model

URL = "s3://models/m/"


def at_most(descriptors):
    """The setting that runs a command under `ulimit -n`, with no way to raise it."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))}


@pytest.fixture(scope="module", params=[700, 1500])
def _shards(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    yield folder, write_model(folder, shards=request.param, tensors=1, size=1000)
    shutil.rmtree(folder)


@pytest.fixture
def digests(_shards, folder):
    """Of a model with hundreds of small shards, in `folder` and at `URL`."""
    shutil.copytree(_shards[0], folder, copy_function=os.link)
    return _shards[1]


@pytest.fixture
def unlimited(mounts, cache):
    """The setting that puts the cache in memory: syncing thousands of files to a disk takes up to a minute."""
    mounts.mount("tmpfs", cache, "mode=700")
    return {"launch": mounts.launch}


@pytest.fixture
def limited(unlimited):
    return unlimited | at_most(1024)


@pytest.mark.sampled
def test_a_prefetch_is_whole_and_a_second_fetches_nothing(store, folder, digests, mounts, limited):
    assert contents(mounts.inside(prefetch(URL, **limited))) == contents(folder)
    store.reset()
    assert not warnings(mega("prefetch", URL, **limited)) and len(store.asked_for) == 0


@pytest.mark.sampled
def test_what_is_prefetched_loads_with_no_refetch(store, digests, unlimited, limited):
    prefetch(URL, **unlimited)
    store.reset()
    for flags in ([], ["--backend", "mmap"]):
        loaded = load(URL, *flags, **limited)
        assert loaded["tensors"] == digests
        assert len(store.asked_for) == 0 and not warnings(loaded)


@pytest.mark.sampled
def test_a_cold_load_caches_every_shard(digests, limited):
    loaded = load(URL, **limited)
    assert loaded["tensors"] == digests
    assert not warnings(loaded)
    assert load(URL, MEGA_OFFLINE=1, **limited)["tensors"] == digests


def test_a_local_folder_loads_and_is_copied(folder, digests, cache, mounts, limited):
    loaded = load(folder, **limited)
    assert loaded["tensors"] == digests and not warnings(loaded)
    assert contents(mounts.inside(prefetch(folder, "--to", cache / "copy", **limited))) == contents(folder)


@pytest.mark.parametrize("command", [["load", "--digest"], ["prefetch"]], ids=["load", "prefetch"])
def test_when_descriptors_run_out_the_advice_names_the_limit(publish, tmp_path, command):
    model, advice = publish("a", shards=8, size=1000), []
    for descriptors in (10, 12, 16, 24):
        env = at_most(descriptors) | {"MEGA_CACHE_DIR": tmp_path / f"cache-{descriptors}", "MEGA_RETRY_TIMEOUT": 0.3}
        done = attempt(*command, model.url, **env)
        advice += [line for line in warnings(done) if os.strerror(errno.EMFILE) in line]
        if "error" in done:
            advice.append(done["error"]["hint"])
        elif "tensors" in done:
            assert done["tensors"] == model.digests
        else:
            assert contents(done["models"][0]["path"]) == contents(model.folder)
    assert advice and [line for line in advice if "ulimit -n" not in line] == []
