"""Checkpoints that torch.save wrote, against torch.load."""

import argparse
import collections
import datetime
import decimal
import os
import pathlib
import pickle
import random
import re
import zipfile

import numpy as np
import pytest
import torch
from mega_loader import load_state_dict
from support.command import fails, load, mega
from support.crafted import write_zip64
from support.models import flip_inside
from support.writers import digests, every_dtype, layers, noise, raw, rezip, save, torch_digests

each_layout = pytest.mark.parametrize("layout", ["zip", "deflated", "legacy"])


@pytest.fixture
def path(store):
    return store.root / "models/model.pt"


def write(value, path, layout="zip", **settings):
    torch.save(value, path, _use_new_zipfile_serialization=layout != "legacy", **settings)
    if layout == "deflated":
        rezip(path, zipfile.ZIP_DEFLATED)


def assert_loads(path, expected):
    for source in (path, f"s3://models/{path.name}"):
        assert load(source)["tensors"] == expected


def entries_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@each_layout
def test_every_dtype_and_edge_shape(path, layout):
    tensors = every_dtype()
    write(tensors, path, layout)
    assert layout == "legacy" or torch_digests(path) == digests(tensors)
    assert_loads(path, digests(tensors))
    assert digests(load_state_dict(path, borrow=True)) == digests(tensors)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_training_checkpoint_gives_its_tensors_under_dotted_names(path, layout, protocol):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    moments = {n: {"step": torch.tensor(7.0), "exp_avg": noise(3, seed=abs(n))} for n in (0, 300, 70_000, -1, 2**40)}
    tagged, tagged_parameter = noise(2), torch.nn.Parameter(noise(3))
    tagged.note = tagged_parameter.note = "an attribute"
    checkpoint = {
        "model": network.state_dict(),
        "parameters": dict(network.named_parameters()),
        "optimizer": {"state": moments, "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.99), "params": [0, 1]}]},
        "lists": [noise(1), None, (noise(2), [noise(3)]), (1, 2, 3, noise(4))],
        "tagged": [tagged, tagged_parameter],
        "defaults": collections.defaultdict(list, {"é 日本": noise(5)}),
        "many": {n: torch.tensor(n) if n % 10 == 0 else str(n) for n in range(1100)},
        "others": [2**200, -(2**70), b"\xff", bytearray(b"a"), "x" * 300, {1, 2}, frozenset([3]), 1j, True, range(3)],
        "objects": [np.arange(4), np.float64(1), torch.float16, torch.device("cpu"), torch.Size([2]), len],
        "more": [argparse.Namespace(a=1), datetime.date(2020, 1, 1), decimal.Decimal(1), pathlib.PurePosixPath("a")],
    }
    write(checkpoint, path, layout, pickle_protocol=protocol)
    expected = torch_digests(path)
    assert {"model.1.num_batches_tracked", "lists.2.1.0", "optimizer.state.-1.step"} < expected.keys()
    assert_loads(path, expected)


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_protocol_0_is_refused_as_pytorch_refuses_it(path, layout):
    write(torch.nn.Linear(2, 2).state_dict(), path, layout, pickle_protocol=0)
    with pytest.raises((AssertionError, pickle.UnpicklingError)):
        torch.load(path, weights_only=False)
    assert "pickle protocol 0" in fails("unsupported", "load", path)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_checkpoint_of_numpy_arrays_is_refused(path, layout, protocol):
    write({"model": {"weight": np.ones((2, 3), np.float32)}, "step": 1}, path, layout, pickle_protocol=protocol)
    assert "NumPy arrays" in fails("unsupported", "load", path)


def test_numpy_arrays_beside_tensors_are_warned_of_unless_they_are_a_generator_s_state(path):
    write({"step": torch.tensor(1), "weight": np.ones(3)}, path)
    assert "NumPy arrays" in load(path)["stderr"]
    write({"step": torch.tensor(1), "random": np.random.RandomState(0).get_state()}, path)
    assert load(path)["stderr"] == ""


@each_layout
def test_a_bare_tensor_is_named_tensor(path, layout):
    write(torch.tensor(1.5), path, layout)
    assert_loads(path, torch_digests(path))
    assert load_state_dict(path)["tensor"].shape == ()


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_nothing_in_a_pickle_is_run(path, tmp_path, layout):
    marker = tmp_path / "ran"
    calls = [Call(os.mkdir, str(marker)), Call(exec, f"open({str(marker)!r}, 'w')")]
    write({"before": noise(2), "calls": calls, "after": noise(3)}, path, layout)
    assert_loads(path, digests({"before": noise(2), "after": noise(3)}))
    assert list(load_state_dict(path)) == ["before", "after"] and not marker.exists()


def test_a_dictionary_that_holds_itself_ends(path):
    checkpoint = {"w": noise(2)}
    checkpoint["self"] = checkpoint
    write(checkpoint, path)
    assert_loads(path, digests({"w": noise(2)}))


def test_two_keys_that_join_to_one_name_are_refused(path):
    write({"a.b": noise(2), "a": {"b": noise(3)}}, path)
    assert "a.b" in fails("invalid_format", "load", path)


@each_layout
def test_tied_weights_and_overlapping_views_share_one_fetch(store, path, layout):
    base = noise(3000, 400, levels=128)
    inner = {"w": base[5]}
    views = {"embed": base, "head": base, "a": base[:2000], "b": base[1000:], "c": base[7, 3:9], "d": base.T[1::2]}
    write(views | {"first": inner, "second": inner, "last": base[-1, -1], "none": base[3000:]}, path, layout)
    assert_loads(path, torch_digests(path))
    assert store.moved < path.stat().st_size + (1 << 20)


def test_tied_tensors_are_each_the_callers_own(path):
    base = torch.arange(6.0)
    write({"a": base, "b": base}, path)
    state = load_state_dict(path)
    state["a"].zero_()
    assert state["b"].equal(base)


def test_a_small_view_fetches_little_of_a_large_storage(store, path):
    base = noise(5000, 1000)
    write({"whole": base, "row": base[2500]}, path)
    assert load("s3://models/model.pt", "--include", "row")["tensors"] == digests({"row": base[2500]})
    assert store.moved < 5 << 20


@each_layout
def test_strided_and_lazy_views_give_their_logical_values(machine, path, layout):
    torch.manual_seed(0)
    image, waves = torch.randn(2, 3, 4, 5), torch.randn(3, 4, dtype=torch.complex64)
    views = {
        "transposed": image[0, 0].T,
        "channels last": image.to(memory_format=torch.channels_last),
        "expanded": image[0, :, :1, 0].expand(2, 3, 7),
        "expanded scalar": torch.tensor(3).expand(4, 4),
        "windows": image.flatten().unfold(0, 6, 2),
        "diagonal": image[1, 2].diagonal(1),
        "bytes": noise(5, 7, dtype=torch.float8_e4m3fn).T,
        "conjugate": waves.conj(),
        "conjugate transposed": waves.mH,
        "negative": waves.clone().conj().imag,
    }
    if layout == "legacy":
        del views["bytes"]  # torch.load cannot read FP8 back from this layout.
    write(views, path, layout)
    expected = torch_digests(path)
    assert_loads(path, expected)
    assert digests(load_state_dict(path, borrow=True)) == expected
    for backend in ("nogds", "gds", "mmap", "unified"):
        assert load(path, "--device", "cuda:0", "--backend", backend, **machine.env())["tensors"] == expected
        machine.counts()


@pytest.mark.parametrize("seed", range(3))
def test_any_view_matches_torch(path, seed):
    rng, views = random.Random(seed), {}
    dtypes = [torch.uint8, torch.float16, torch.float32, torch.int64]
    storages = [noise(rng.choice([5000, 1_500_000]), dtype=dtype, seed=seed) for dtype in dtypes]
    while len(views) < 60:
        storage, shape = rng.choice(storages), [rng.choice([0, 1, 2, 3, 3, 33, 70]) for _ in range(rng.randrange(5))]
        strides = [rng.choice([0, 1, 1, 2, 3, 33, 70, 20_011]) for _ in shape]
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        if reach < len(storage) and torch.Size(shape).numel() < 400_000:
            views[f"v{len(views)}"] = storage.as_strided(shape, strides, rng.randrange(len(storage) - reach))
    write(views, path, ["zip", "deflated", "legacy"][seed % 3])
    expected = torch_digests(path)
    assert load("s3://models/model.pt", MEGA_MEMORY_BUDGET="8MiB")["tensors"] == load(path)["tensors"] == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        lambda: torch.ones(3, dtype=torch.complex128),
        lambda: torch.nn.Parameter(torch.eye(3).to_sparse()),
        lambda: torch.ones(3, device="meta"),
    ],
    ids=["sparse", "compressed rows", "quantised", "complex128", "sparse parameter", "meta"],
)
def test_a_tensor_that_cannot_be_represented_is_named(tmp_path, make):
    for layout in ("zip", "legacy"):
        write({"fine": noise(2), "block": {"odd": make()}}, tmp_path / "model.pt", layout)
        assert "block.odd" in fails("unsupported", "load", "model.pt")


def test_a_big_endian_archive_is_refused(path):
    write(layers(), path)
    rezip(path, change=lambda entries: entries | {"model/byteorder": b"big"})
    assert "big-endian" in fails("unsupported", "load", path)


def test_a_checkpoint_saved_on_a_gpu_loads_to_the_host(path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    write(layers(), path)
    assert_loads(path, digests(layers()))


def test_sizes_come_from_the_central_directory(path):
    write(layers(), path)
    write_zip64(path, entries_of(path))
    assert torch_digests(path) == digests(layers())
    assert_loads(path, digests(layers()))
    assert load(path)["verified"]


def test_entries_past_2_and_4_gib_are_found(store, path):
    write(layers(), path)
    write_zip64(path, entries_of(path), {"model/data/1": 2**31 + 1, "model/data/2": 2**32 - 3000})
    assert zipfile.ZipFile(path).testzip() is None and path.stat().st_size > 2**32
    assert_loads(path, digests(layers()))
    assert store.moved < 20 << 20


@pytest.mark.parametrize("change", ["reordered", "commented", "older"])
def test_an_archive_that_another_tool_packed_loads(path, change):
    expected = save(path, layers(12))
    if change == "older":
        rezip(path, change=lambda entries: {k: v for k, v in entries.items() if "/." not in k and "order" not in k})
    else:
        rezip(path, change=lambda entries: {"model/": b"", "model/data/": b""} | dict(sorted(entries.items())))
    if change == "commented":
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = b"a long comment " * 4000
    assert_loads(path, expected)


def test_a_missing_or_short_storage_is_named(path):
    for change in (lambda e: {k: v for k, v in e.items() if k != "model/data/2"}, lambda e: e | {"model/data/2": b"x"}):
        write(layers(), path)
        rezip(path, change=change)
        assert re.search("storage `2`|data/2|layers.2.w", fails("invalid_format", "inspect", path))


def test_other_archives_and_pickles_are_told_apart(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert "data.pkl" in fails("invalid_format", "load", path)
    path.write_bytes(pickle.dumps({"a": 1}, 2))
    fails("invalid_format", "load", path)


@pytest.mark.parametrize("view", [lambda tensor: tensor, torch.t], ids=["dense", "transposed"])
@pytest.mark.parametrize("layout", ["zip", "deflated"])
def test_a_flipped_byte_is_found_and_its_entry_named(path, layout, view):
    tensors = layers(rows=100)
    write({name: view(tensor) for name, tensor in tensors.items()}, path, layout)
    assert load(path)["verified"]
    flip_inside(path, raw(tensors["layers.2.w"])[5000:5016])
    for command in [("load", path), ("load", "s3://models/"), ("prefetch", "s3://models/")]:
        message = fails("corrupt", *command)
        assert "data/2" in message and path.name in message
    assert load(path, "--include", "*.[013].w")["verified"]


def test_a_flipped_byte_in_the_pickle_is_found(path):
    write({"a_long_enough_name": noise(3)}, path)
    flip_inside(path, b"a_long_enough_name")
    assert "data.pkl" in fails("corrupt", "load", path)


def test_views_of_a_damaged_storage_are_never_called_verified(path):
    base = noise(1000, 100)
    write({"top": base[:500], "bottom": base[500:]}, path)
    assert load(path)["verified"]
    flip_inside(path, raw(base[700]))
    assert "data/0" in fails("corrupt", "load", path)


def test_a_checkpoint_without_crcs_is_not_verified(path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        write(layers(), path)
    write(layers(), path.with_name("legacy.pt"), "legacy")
    for loaded in (load(path), load(path.with_name("legacy.pt"))):
        assert loaded["tensors"] == digests(layers()) and not loaded["verified"]


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_opening_many_storages_costs_a_handful_of_requests(store, path, layout):
    tensors = {f"t{n}": noise(20_000 + 7 * n, seed=n) for n in range(300)}
    write(tensors, path, layout)
    assert len(mega("inspect", "s3://models/")["tensors"]) == 300
    assert len(store.log) <= 12 and store.moved < 1 << 20
    assert mega("inspect", "s3://models/")["stats"]["requests"] == 1
    loaded = load("s3://models/")
    assert loaded["tensors"] == digests(tensors) and loaded["stats"]["requests"] < 20


def test_keys_that_are_not_text_do_not_spoil_a_checkpoint(path):
    torch.save({"w": noise(2), "callbacks": {Call: {"best": noise(1)}, (1, 2): noise(3)}}, path)
    loaded = load(path)
    assert loaded["tensors"] == digests({"w": noise(2), "callbacks.Call.best": noise(1)})
    assert "left out" in loaded["stderr"]


def test_an_empty_pickle_in_the_middle_of_an_archive_is_refused(path):
    pickle = zipfile.ZipInfo("a/data.pkl")
    pickle.extra = b"FB\xe8\x03" + bytes(1000)
    with zipfile.ZipFile(path, "w") as archive:
        for entry, data in [("a/before", bytes(40_000)), (pickle, b""), ("a/after", bytes(40_000))]:
            archive.writestr(entry, data)
    assert "pickle" in fails("invalid_format", "inspect", path)
