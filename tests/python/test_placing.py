"""`load_into` and `save_file`, in host memory."""

import os
import resource

import mega_loader
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from mega_loader import load_into, load_state_dict, save_file
from support.models import hash_arrays, hashes
from support.writers import assert_same


def network(seed):
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5))
    module[2].weight = module[0].weight
    return module


def test_arrays_are_filled_in_place(model):
    arrays = {name: np.zeros(digest["shape"], np.int16) for name, digest in model.digests.items()}
    assert load_into(model.url, arrays) == ([], [])
    assert hash_arrays(arrays) == hashes(model.digests)


@pytest.mark.parametrize("keeps_tied", [True, False])
def test_a_module_with_tied_weights_is_filled_in_place(tmp_path, keeps_tied):
    source, module = network(0), network(1)
    save_file(
        {k: v for k, v in source.state_dict().items() if keeps_tied or k != "2.weight"}, tmp_path / "m.safetensors"
    )
    address = module[0].weight.data_ptr()
    load_into(tmp_path, module)
    assert_same(module.state_dict(), source.state_dict())
    assert module[2].weight.data_ptr() == address


def test_other_dtypes_and_layouts_are_converted(tmp_path):
    weights = torch.arange(6.0).reshape(2, 3)
    save_file({"a": weights, "b": weights, "c": weights}, tmp_path / "m.safetensors")
    into = {"A": torch.zeros(2, 3).bfloat16(), "B": torch.zeros(3, 2).T, "C": np.zeros((2, 3), ">f8")}
    load_into(tmp_path, into, key_mapping=str.upper)
    assert [tensor.tolist() for tensor in into.values()] == [weights.tolist()] * 3


def test_a_mismatch_is_refused_before_anything_is_written(tmp_path):
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path / "m.safetensors")
    first, frozen = torch.zeros(6), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    (freed := torch.zeros(4)).untyped_storage().resize_(0)
    for second, words in [
        ({}, "no destination for 'b'"),
        ({"b": torch.zeros(4), "c": torch.zeros(4)}, "no tensor for 'c'"),
        ({"b": torch.zeros(2, 2)}, r"\[4\] in the model"),
        ({"b": first[2:]}, "overlap"),
        ({"b": torch.zeros(4, device="meta")}, "meta"),
        ({"b": freed}, "freed"),
        ({"b": frozen}, "read-only"),
        ({"b": [0.0] * 4}, "list"),
    ]:
        with pytest.raises(mega_loader.InvalidArgumentError, match=words):
            load_into(tmp_path, {"a": first[:4], **second})
        assert not first.any()
    assert load_into(tmp_path, {"a": first[:4], "c": frozen}, strict=False) == (["c"], ["b"])
    assert first.tolist() == [1, 1, 1, 1, 0, 0]


def test_safetensors_reads_what_is_saved(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "transposed": torch.randn(3, 5).T,
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(2, 0),
        "é": torch.nn.Parameter(torch.randn(3_000_001).bfloat16()),
        "flag": torch.tensor([True, False]),
    }
    arrays = {"swapped": np.arange(4, dtype=">i4"), "rank 0": np.array(7, np.int16)}
    save_file(tensors | arrays, tmp_path / "m.safetensors", {"format": "pt"})
    expected = tensors | {"swapped": torch.arange(4, dtype=torch.int32), "rank 0": torch.tensor(7, dtype=torch.int16)}
    assert_same(safetensors.torch.load_file(tmp_path / "m.safetensors"), expected)
    assert_same(load_state_dict(tmp_path, borrow=True), expected)
    assert safetensors.safe_open(tmp_path / "m.safetensors", "pt").metadata() == {"format": "pt"}


def test_a_file_can_be_saved_from_its_own_mapping(tmp_path):
    save_file({"w": torch.arange(5000)}, tmp_path / "m.safetensors")
    state = load_state_dict(tmp_path, borrow=True)
    save_file({"v": state["w"], "u": torch.zeros(9000)}, tmp_path / "m.safetensors")
    assert load_state_dict(tmp_path)["v"].tolist() == state["w"].tolist() == list(range(5000))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "home/m.safetensors"
    path.write_text("old")
    (tmp_path / "home/.mega-save-of-a-killed-run").touch()
    os.utime(tmp_path / "home/.mega-save-of-a-killed-run", (0, 0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(mega_loader.NoSpaceError):
            save_file({"w": torch.zeros(1 << 20)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for arguments in [
        ({"__metadata__": torch.zeros(1)}, path),
        ({}, path, {"n": 1}),
        ({}, "s3://models/m.safetensors"),
    ]:
        with pytest.raises(mega_loader.InvalidArgumentError):
            save_file(*arguments)
    assert path.read_text() == "old" and os.listdir(path.parent) == [path.name]
