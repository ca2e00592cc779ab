"""What holds for every format: each source, the cache and each backend give the same tensors."""

import json
import os
import random
import resource
import shutil
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from mega_loader import load_state_dict
from servers.stores import published
from support.command import ROUTES, fails, load, mega, prefetch
from support.machine import evict
from support.models import BLOCK, LFS_POINTER, contents, read_digests, write_model, write_raw
from support.writers import FORMATS, digests, every_dtype, layers, rezip, save, write_as

WITHOUT_CHECKSUMS = ("safetensors", "mega", "mega zstd", "gguf", "gguf split", "pytorch legacy")


@pytest.fixture(scope="module", params=FORMATS)
def _written(request, tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("format"), layers(6, rows=1100, levels=128)
    name = write_as(request.param, folder / "model", tensors)
    yield folder / "model", name, digests(tensors)
    shutil.rmtree(folder)


@pytest.fixture
def written(_written, store):
    """7 MB in each format: the folder in `store`, the file that stands for the model, and the digests."""
    folder, *rest = _written
    return shutil.copytree(folder, store.root / "models/m", copy_function=os.link), *rest


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["s3", "http", "http without ranges", "hub"])
def test_every_format_loads_cold_warm_and_offline(store, written, place, request):
    folder, name, expected = written
    kind = request.node.callspec.params["_written"]
    has_no_checksum = place != "hub" and kind in WITHOUT_CHECKSUMS
    with published(place, store, folder) as source:
        source += f"/{name}" if "http" in place else ""
        cold = load(source)
        assert cold["tensors"] == expected and cold["verified"] != has_no_checksum
        assert place == "http without ranges" or store.moved < size_of(folder) + (1 << 19)
        store.reset()
        warm = load(source)
        assert (
            warm["tensors"] == expected and warm["verified"] == cold["verified"] and warm["stats"]["bytes_fetched"] == 0
        )
        assert place != "s3" or len(store.log) == 1
        store.reset()
        assert load(source, MEGA_OFFLINE=1)["tensors"] == expected and not store.log


@pytest.mark.sampled
def test_every_format_fetches_only_what_is_asked_for(store, written):
    folder, _, expected = written
    listed = mega("inspect", "s3://models/m")["tensors"]
    assert listed == {name: {"dtype": "F32", "shape": [1100, 256]} for name in expected}
    assert store.moved < 1 << 20
    part = {"layers.1.w": expected["layers.1.w"]}
    assert load("s3://models/m", "--include", "*.1.w")["tensors"] == part
    assert store.moved < 0.9 * size_of(folder)
    assert load("s3://models/m", "--include", "*.1.w", MEGA_OFFLINE=1)["tensors"] == part
    fails("offline", "load", "s3://models/m", MEGA_OFFLINE=1)
    local = prefetch("s3://models/m")
    assert contents(local) == contents(folder) and store.moved < size_of(folder) + (1 << 20)
    assert load(local)["tensors"] == expected


@pytest.mark.sampled
def test_every_format_loads_through_every_backend(machine, written, cache):
    folder, _, expected = written
    routes = [("cuda:0", name) for name in ("nogds", "gds", "mmap", "unified")]
    routes += [("cpu", name) for name in ("gds", "mmap")]
    for number, (device, backend) in enumerate(routes):
        if backend == "gds":
            evict(folder, cache)
        source, env = [folder, "s3://models/m"][number % 2], machine.env(MEGA_MEMORY_BUDGET="8MiB")
        assert load(source, "--device", device, "--backend", backend, **env)["tensors"] == expected, (device, backend)
        machine.counts()
    assert load(folder, "--direct-io", "on")["tensors"] == expected


def test_every_format_loads_in_python(written):
    folder, _, expected = written
    for state in (load_state_dict(folder), load_state_dict("s3://models/m", borrow=True)):
        assert digests(state) == expected and all(tensor.data_ptr() % 4 == 0 for tensor in state.values())


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["safetensors", "mega", "mega zstd", "gguf", "gguf split", "pytorch legacy"])
def test_a_file_that_was_cut_is_refused_with_both_sizes(machine, store, form):
    folder = store.root / "models/m"
    write_as(form, folder, layers(2, rows=1500, levels=128))
    path = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    whole = path.read_bytes()
    for cut in (1, 1 << 20):
        path.write_bytes(whole[:-cut])
        for source, backend in [("s3://models/m", "auto"), *((folder, name) for name in ("nogds", "mmap", "gds"))]:
            message = fails("corrupt", "load", source, "--backend", backend, **machine.env())
            assert path.name in message and str(len(whole)) in message and str(len(whole) - cut) in message
    assert not any(len(request.range) > 1 << 20 for request in store.log)


@pytest.mark.parametrize("cut", [1, 1 << 20])
@pytest.mark.parametrize("deflated", [False, True])
def test_an_archive_that_was_cut_is_refused(store, cut, deflated):
    path = store.root / "models/pytorch_model.bin"
    save(path, layers(2, rows=1500))
    if deflated:
        rezip(path, zipfile.ZIP_DEFLATED)
    path.write_bytes(path.read_bytes()[:-cut])
    for source in (path, "s3://models"):
        message = fails("corrupt", "inspect", source)
        assert path.name in message and "truncated" in message


@pytest.mark.parametrize("name", ["model.safetensors", "model.mega", "model.gguf", "pytorch_model.bin", "model.pt"])
def test_what_stands_in_for_a_file_is_recognised(store, name):
    path = store.root / "models" / name
    for data, kind, words in [
        (LFS_POINTER, "invalid_format", ["Git LFS pointer", "git lfs pull"]),
        (b"<!DOCTYPE html>\n<html>Please sign in</html>", "invalid_format", ["HTML page"]),
        (b"", "corrupt", ["is empty"]),
        (random.Random(0).randbytes(5000), "invalid_format", []),
    ]:
        path.write_bytes(data)
        for source in (path, "s3://models"):
            message = fails(kind, "load", source)
            assert all(word in message for word in [name, *words]), message


@pytest.mark.parametrize("borrow", [False, True])
def test_every_dtype_and_edge_shape_matches_safetensors(store, borrow):
    tensors = every_dtype()
    safetensors.torch.save_file(tensors, store.root / "models/model.safetensors")
    assert load("s3://models")["tensors"] == read_digests(store.root / "models") == digests(tensors)
    assert digests(load_state_dict("s3://models", borrow=borrow)) == digests(tensors)


def test_an_unknown_dtype_is_named_with_its_tensor(tmp_path):
    header = json.dumps({"odd.weight": {"dtype": "F7_E9", "shape": [4], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    message = fails("unsupported", "load", tmp_path / "model.safetensors")
    assert "F7_E9" in message and "odd.weight" in message


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["model.safetensors", "model.mega", "model.gguf", "model.pt"])
def test_empty_and_scalar_tensors_need_no_empty_range(machine, store, name):
    tensors = {
        "a": torch.ones(0),
        "b": torch.tensor(2.0),
        "c": torch.ones(2, 0),
        "d": torch.ones(3),
        "e": torch.ones(0),
    }
    expected = save(store.root / "models" / name, tensors)
    assert load("s3://models", "--include", "[ace]")["tensors"] == {key: expected[key] for key in "ace"}
    for device, backend in [("cpu", "nogds"), ("cpu", "mmap"), *(("cuda:0", b) for b in ("nogds", "gds", "unified"))]:
        assert load("s3://models", "--device", device, "--backend", backend, **machine.env())["tensors"] == expected
        machine.counts()
    ranges = [request for request in store.log if request.headers.get("range", "bytes=-")[6] != "-"]
    assert all(request.range or request.headers["range"].endswith("-") for request in ranges)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_any_alignment_and_selection_reads_the_same_on_every_route(store, seed):
    rng, tensors = random.Random(seed), {}
    for number in range(12):
        size = 4 * rng.choice([0, 1, rng.randrange(10_000), BLOCK // 4, rng.randrange(BLOCK // 3)])
        tensors[f"t{number}"] = "F32", [size // 4], rng.randbytes(size)
    path = write_raw(store.root / "models/model.safetensors", tensors, rng.choice([1032, 4088, 70_008]) + seed * 3)
    expected = read_digests(path)
    for route in ROUTES:
        names = rng.sample(sorted(expected), rng.randint(1, 6))
        for source in (path, "s3://models/"):
            loaded = load(source, *route, *(f"--include={name}" for name in names))
            assert loaded["tensors"] == {name: expected[name] for name in names}
    assert all(tensor.data_ptr() % 4 == 0 for tensor in load_state_dict(path, borrow=True).values())


def test_a_thousand_shards_fit_a_low_limit_on_open_files(store):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    expected = write_model(store.root / "models/many", shards=1000, tensors=1, size=100)
    for source in ("s3://models/many", "s3://models/many", store.root / "models/many"):
        loaded = load(source, preexec_fn=limit)
        assert loaded["tensors"] == expected and "warning" not in loaded["stderr"]
