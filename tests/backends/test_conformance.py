"""One suite for every backend and engine. With --real-gpu it runs on this machine's drivers instead of the fakes."""

import json
import os
import random
import subprocess
import sys

import pytest
from support.command import ROOT, load, mega, on_gpu, run
from support.machine import evict
from support.models import BLOCK, FIXTURES, MEGA_FIXTURES, hashes, read_digests, write_raw

SMALL_BUFFERS = {"memory_budget": "8MiB", "gds": {"max_request_size": "256KiB"}, "3fs": {"entries": 5}}
HEADER_ENDS = [*range(496, 529), *range(4088, 4105)]


def route(device, backend, *faults, **settings):
    name = "-".join([device, backend, *faults, *map(str, settings.values())])
    needs_fakes = [pytest.mark.fakes_only] * bool(faults or backend == "3fs")
    return pytest.param((device, backend, faults, settings), id=name, marks=needs_fakes)


ROUTES = [
    *(route(on, "nogds", MEGA_DIRECT_IO=mode) for on in ("cpu", "cuda:0") for mode in ("on", "off")),
    *(route(on, "gds", MEGA_GDS_ENGINE=engine) for on in ("cpu", "cuda:0") for engine in ("mt", "batch")),
    *(route(on, backend) for on in ("cpu", "cuda:0") for backend in ("auto", "mmap", "3fs")),
    route("cuda:0", "mmap", "no_read_only"),
    route("cuda:0", "mmap", "no_register"),
    route("cuda:0", "unified"),
    route("cuda:0", "unified", "shared_memory"),
]


@pytest.fixture(params=ROUTES)
def read(request, machine):
    """Loads by one route, and returns the digests."""
    device, backend, faults, settings = request.param

    def read(source, *arguments, fault=None):
        env = machine.env(*faults, *[fault] * bool(fault), MEGA_BACKEND=backend, **settings)
        loaded = load(source, "--device", device, *arguments, **env)
        assert backend == "auto" or {route["backend"] for route in loaded["routes"]} == {backend}
        machine.counts()
        return loaded["tensors"]

    return read


@pytest.fixture
def awkward(store):
    """Tensors across blocks and staging buffers, at odd offsets, in a file whose end is not aligned."""
    rng, folder = random.Random(0), store.root / "models"
    sizes = [3, 17 * 2**20 + 1, 0, 4096, BLOCK - 1, 1, 300_001, 2, 700_001]
    tensors = {f"t{n}": ("U8", [size], rng.randbytes(size)) for n, size in enumerate(sizes)}
    write_raw(folder / "model.safetensors", tensors, 1001)
    return folder, read_digests(folder)


def test_headers_of_every_length_with_empty_and_scalar_tensors(read, tmp_path):
    rng, folder = random.Random(1), tmp_path / "model"
    folder.mkdir()
    for end in HEADER_ENDS:
        shapes = {"a": [0], "b": [], "c": [2, 0], "d": [3, 700], "e": [0]}
        sizes = {"b": 4, "d": 8400}
        tensors = {f"{end}{n}": ("F32", shape, rng.randbytes(sizes.get(n, 0))) for n, shape in shapes.items()}
        write_raw(folder / f"{end}.safetensors", tensors, end)
    evict(folder)
    assert read(folder) == read_digests(folder)


def test_tensors_that_span_copies_after_headers_of_every_remainder(machine, tmp_path):
    data, folder = random.Random(2).randbytes(BLOCK + 10_000), tmp_path / "model"
    folder.mkdir()
    for end in (*range(505, 513), *range(4097, 4105)):
        write_raw(folder / f"{end}.safetensors", {str(end): ("U8", [len(data) - end], data[end:])}, end)
    (tmp_path / "megatensors.json").write_text(json.dumps(SMALL_BUFFERS))
    expected = read_digests(folder)
    backends = ["nogds", "mmap", "unified"]
    if not machine.gds_problem:
        backends.append("gds")
    if machine.counts() is not None:
        backends.append("3fs")
    for backend in backends:
        assert load(folder, "--device", "cuda:0", "--backend", backend, **machine.env())["tensors"] == expected, backend


def test_a_request_for_empty_tensors_alone(read, awkward):
    assert read(awkward[0], "--include", "t2") == {"t2": awkward[1]["t2"]}


def test_mega_files_with_unaligned_tensors_of_every_dtype(read, tmp_path):
    for artifact in ("all-dtypes/model.mega", "edge-shapes/model.mega"):
        (tmp_path / "model.mega").write_bytes((FIXTURES / "mega" / artifact).read_bytes())
        assert read(tmp_path / "model.mega") == MEGA_FIXTURES[artifact]


@pytest.mark.sampled
@pytest.mark.parametrize("buffers", [{}, SMALL_BUFFERS], ids=["default", "small"])
def test_tensors_across_buffers_cold_warm_and_in_part(read, store, awkward, cache, tmp_path, buffers):
    (tmp_path / "megatensors.json").write_text(json.dumps(buffers))
    folder, digests = awkward
    assert read("s3://models/") == digests
    assert store.moved < 1.03 * (folder / "model.safetensors").stat().st_size
    evict(cache)
    assert read("s3://models/") == digests
    assert read(folder, "--include", "t[0358]") == {name: digests[name] for name in ("t0", "t3", "t5", "t8")}


@pytest.mark.sampled
@pytest.mark.fakes_only
def test_short_and_interrupted_reads_go_on_to_the_end(read, awkward):
    evict(awkward[0])
    assert read(awkward[0], fault="short") == awkward[1]


@pytest.mark.parametrize("cut", [1, 1 << 20])
@pytest.mark.parametrize(
    "backend", ["nogds", "mmap", "gds", "unified", pytest.param("3fs", marks=pytest.mark.fakes_only)]
)
def test_a_truncated_file_is_refused(machine, awkward, backend, cut):
    path = awkward[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-cut])
    done = run("load", path, "--device", "cuda:0", **machine.env(MEGA_BACKEND=backend))
    size = path.stat().st_size
    assert done.returncode == 1 and f"is truncated: it should have {size + cut} bytes, and has {size}" in done.stderr


BACKENDS = [{"MEGA_BACKEND": name} for name in ("nogds", "mmap", "unified")]
BACKENDS += [{"MEGA_BACKEND": "gds", "MEGA_GDS_ENGINE": engine} for engine in ("mt", "batch")]
each_backend = pytest.mark.parametrize("settings", BACKENDS, ids=lambda settings: "-".join(settings.values()))


@pytest.mark.sampled
@each_backend
def test_dlpack_tensors_are_complete_for_any_stream_and_outlive_the_cache(machine, model, settings):
    assert on_gpu("export", model.url, **machine.env(**settings)) == hashes(model.digests)
    machine.counts()


@each_backend
def test_loading_into_gpu_arrays_comes_after_their_pending_writes(machine, model, settings):
    assert on_gpu("load_into", model.url, **machine.env(MEGA_MEMORY_BUDGET="8MiB", **settings)) == hashes(model.digests)
    if counts := machine.counts():
        assert counts["peak_device"] + counts["peak_managed"] <= 30_000_000 + (4 << 20) + 8192


@each_backend
def test_saving_from_the_gpu_comes_after_pending_writes(machine, tmp_path, settings):
    saved = on_gpu("save", tmp_path / "out.safetensors", **machine.env(**settings))
    assert hashes(read_digests(tmp_path / "out.safetensors")) == saved
    if counts := machine.counts():
        assert (counts["cufile_written"] > 9_000_000) == (settings["MEGA_BACKEND"] == "gds")


def test_pytorch_allocates_takes_gives_and_frees_gpu_tensors(machine, model):
    backends = ["nogds", "mmap", "unified"] + ["gds"] * (not machine.gds_problem)
    command = [sys.executable, ROOT / "tests/support/pytorch_on_gpu.py", model.url, model.folder, *backends]
    done = subprocess.run(
        command, env=os.environ | machine.env_for_pytorch(), capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr


def test_the_crc_kernel_passes_its_own_test(machine):
    checks = {check["name"]: check for check in mega("doctor", **machine.env())["checks"]}
    assert checks["CRCs on the GPU"]["status"] == "ok", checks["CRCs on the GPU"]
