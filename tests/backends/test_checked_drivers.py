"""What a driver reads from the cache is checked by its CRCs, which for GDS a kernel computes on the fake GPU."""

import json
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import mega_loader
import pytest
from servers.simstore import etag_of
from support.command import ROOT, checked_by, fails, load, mega, prefetch, warnings
from support.machine import evict
from support.models import BLOCK, flip_byte, read_digests, shard_name, write_raw

GPU = ["--device", "cuda:0"]
# The launches of the kernel's own test.
FIRST_LAUNCHES = 7


def backends(loaded):
    return [route["backend"] for route in loaded["routes"]]


@pytest.fixture
def cached(publish, cache):
    """Two shards of two blocks, with a manifest. They are in the cache, and not in the page cache."""
    model = publish("m", size=2_200_000)
    mega("manifest", model.folder)
    model.handed_over = prefetch(model.url)
    evict(cache)
    return model


def test_the_shipped_ptx_is_that_of_the_source():
    subprocess.run([sys.executable, ROOT / "scripts/make-ptx", "--check"], check=True)


@pytest.mark.parametrize("target", ["sm_52", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_ptxas_accepts_the_ptx(target):
    ptxas = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    command = [ptxas, "--warning-as-error", "--gpu-name", target, ROOT / "drivers/src/cuda/crc32c.ptx"]
    subprocess.run([*command, "--output-file", "kernel.cubin"], check=True)
    assert b"crc32c" in Path("kernel.cubin").read_bytes()


@pytest.mark.parametrize("request_size", ["16MiB", "1004KiB"])
def test_the_kernel_agrees_with_the_caches_crcs_on_odd_lengths(machine, folder, tmp_path, request_size):
    rng = random.Random(0)
    sizes = [*range(201, 206), 1023, 1024, 1025, 131_071, 131_073, BLOCK - 1, BLOCK + 1]
    sizes += [rng.randrange(300, 50_000) for _ in range(20)]
    folder.mkdir()
    for number, size in enumerate(sizes, 1):
        tensors = {str(number): ("U8", [size - 200], rng.randbytes(size - 200))}
        write_raw(folder / shard_name(number, len(sizes)), tensors, 200)
    assert sorted(path.stat().st_size for path in folder.iterdir()) == sorted(sizes)
    (tmp_path / "megatensors.json").write_text(json.dumps({"gds": {"max_request_size": request_size}}))
    loaded = load("s3://models/m/", *GPU, "--backend", "gds", **machine.env())
    # A file whose CRC differed would have gone by nogds.
    assert (loaded["tensors"], backends(loaded), warnings(loaded)) == (read_digests(folder), ["gds"] * len(sizes), [])
    assert machine.counts()["launches"] >= FIRST_LAUNCHES + len(sizes)


def test_auto_reads_the_cache_by_gds_and_calls_it_verified(machine, store, cached):
    store.reset()
    loaded = load(cached.url, *GPU, **machine.env())
    assert (loaded["tensors"], backends(loaded), warnings(loaded)) == (cached.digests, ["gds"] * 2, [])
    assert loaded["verified"] and checked_by(loaded) == {"manifest"} and store.moved == 0
    counts = machine.counts()
    assert (counts["launches"], counts["contexts"]) == (FIRST_LAUNCHES + 2, 1)


def test_auto_shares_the_page_cache_with_another_reader_instead(machine, cached):
    tensors = mega_loader.iter_tensors(cached.url, framework="numpy")
    loaded = load(cached.url, *GPU, **machine.env())
    assert loaded["routes"][0]["reason"] == "other loaders are reading it too" and backends(loaded) == ["nogds"] * 2
    assert loaded["tensors"] == cached.digests and len(dict(tensors)) == len(cached.digests)


@pytest.mark.parametrize(
    ("backend", "flags", "env"),
    [
        ("gds", GPU, {}),
        ("gds", [*GPU, "--backend", "gds"], {}),
        ("gds", [*GPU, "--backend", "gds"], {"MEGA_GDS_ENGINE": "batch"}),
        ("gds", ["--backend", "gds"], {}),
        ("mmap", [*GPU, "--backend", "mmap"], {}),
        ("3fs", ["--backend", "3fs"], {}),
    ],
    ids=["auto", "gds", "batch", "gds to the host", "mmap", "3fs"],
)
def test_a_rotten_byte_is_found_and_mended(machine, store, cached, cache, backend, flags, env):
    flip_byte(cached.handed_over / cached.shard(2).name, BLOCK - 1)
    evict(cache)
    store.reset()
    loaded = load(cached.url, *flags, **machine.env(**env))
    assert (loaded["tensors"], backends(loaded), store.moved) == (cached.digests, [backend, "nogds"], BLOCK)
    (warning,) = warnings(loaded)
    assert loaded["verified"] and "damaged in the cache" in warning and "block 0" in loaded["routes"][1]["reason"]
    assert not warnings(load(cached.url, MEGA_OFFLINE=1))
    machine.counts()


def test_rot_beside_a_wanted_tensor_is_found_and_offline_is_an_error(machine, cached):
    flip_byte(cached.handed_over / cached.shard(1).name, BLOCK - 1)
    first = ["--include", "layers.1.w0"]
    assert cached.shard(1).name in fails(
        "offline", "load", cached.url, *GPU, "--backend", "gds", *first, **machine.env(MEGA_OFFLINE=1)
    )


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["auto", "gds"])
@pytest.mark.parametrize(
    ("faults", "env", "words"),
    [
        (["no_jit"], {}, "cannot load the CRC kernel"),
        (["wrong_kernel"], {}, "gives a wrong answer"),
        ([], {"FAKE_LAUNCHES": FIRST_LAUNCHES}, "cannot compute CRCs"),
        (["wrong_dma"], {}, "has failed its check"),
    ],
    ids=["no_jit", "wrong_kernel", "failed_launch", "wrong_dma"],
)
def test_nogds_takes_over_from_a_gpu_that_cannot_be_trusted(machine, store, cached, backend, faults, env, words):
    store.reset()
    loaded = load(cached.url, *GPU, "--backend", backend, **machine.env(*faults, **env))
    assert (loaded["tensors"], backends(loaded), store.moved) == (cached.digests, ["nogds"] * 2, 0)
    (warning,) = warnings(loaded)
    assert words in warning and loaded["verified"]
    machine.counts()


def test_a_header_that_differs_from_its_block_is_not_believed(machine, store, folder):
    """The header arrives by a request of its own, here with two tensors' names swapped."""
    folder.mkdir()
    path = folder / "model.safetensors"
    write_raw(path, {name: ("U8", [BLOCK], name.encode() * BLOCK) for name in "ab"}, 200)
    data, lies = path.read_bytes(), []

    def swap_names(handler):
        asked = handler.asked.range
        if lies or not asked or asked.start > 0 or handler.asked.is_bulk:
            return False
        lies.append(data[: asked.stop].replace(b'"a"', b'"_"').replace(b'"b"', b'"a"').replace(b'"_"', b'"b"'))
        headers = {"Content-Range": f"bytes 0-{asked.stop - 1}/{len(data)}", "ETag": etag_of(path.stat())}
        handler.reply(206, lies[0], "application/octet-stream", headers)
        return True

    store.script = swap_names
    loaded = load("s3://models/m/", *GPU, "--backend", "gds", **machine.env())
    assert lies and loaded["tensors"] == read_digests(folder)


def test_auto_leaves_a_files_own_checksums_to_nogds_until_they_have_passed(machine, model, folder, cache):
    mega("convert", model.shard(1), folder)
    (path,) = folder.glob("*.mega")
    prefetch(f"s3://models/m/{path.name}", "--no-verify")
    # One of them says that the checksums have passed.
    for note in cache.rglob("*.note"):
        note.unlink()
    for expected in ("nogds", "gds"):
        evict(cache)
        loaded = load(f"s3://models/m/{path.name}", *GPU, **machine.env())
        assert backends(loaded) == [expected] and checked_by(loaded) == {"file"}
