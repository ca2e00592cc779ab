"""`get_slice`, and tensors whose values are packed."""

import random

import gguf
import mega_loader
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from mega_loader import DType, load_into, load_state_dict, load_tensor, mega_open
from support.models import BLOCK, FIXTURES

QUANTISED = ["Q4_0", "Q8_0", "Q4_K", "Q8_K", "IQ4_NL", "TQ1_0", "MXFP4"]


def random_index(rng, shape):
    def item(length):
        if length and rng.random() < 0.3:
            return rng.randrange(-length, length)
        bounds = (rng.choice([None, rng.randint(-length - 2, length + 2)]) for _ in range(2))
        return slice(*bounds, rng.choice([None, None, 1, 2, 3, 1 << 70, -1, -2]))

    items = [item(length) for length in shape]
    start = rng.randint(0, len(shape))
    if rng.random() < 0.4:
        items[start : rng.randint(start, len(shape))] = [...]
    elif rng.random() < 0.4:
        del items[start:]
    if rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return items[0] if len(items) == 1 else tuple(items)


def as_integers(tensor):
    if isinstance(tensor, torch.Tensor):
        assert tensor.is_contiguous()
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    assert tensor.flags.c_contiguous and tensor.flags.writeable
    return tensor.view(f"i{tensor.itemsize}")


def assert_slices_match(opened, name, rounds):
    whole, lazy, rng = opened.get_tensor(name), opened.get_slice(name), random.Random(name)
    assert lazy.get_shape() == list(whole.shape)
    for _ in range(rounds):
        index = random_index(rng, whole.shape)
        part, expected = lazy[index], as_integers(whole)[index]
        assert (part.dtype, tuple(part.shape)) == (whole.dtype, expected.shape), (name, index)
        assert as_integers(part).tobytes() == expected.tobytes(), (name, index)


@pytest.fixture
def quantised(tmp_path):
    writer, rng = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), np.random.default_rng(0)
    writer.add_tensor("plain", rng.random((3, 4), np.float32))
    for name in QUANTISED:
        kind = gguf.GGMLQuantizationType[name]
        blocks = rng.integers(0, 256, (2, 3, 12 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_a_slice_equals_the_whole_tensor_indexed(tmp_path, framework):
    torch.manual_seed(0)
    shapes = [(), (9,), (5, 7), (4, 0, 3), (3, 4, 2, 5)]
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.bool]
    tensors = {f"{shape} {dtype}": (torch.randn(shape) * 2).round().to(dtype) for shape in shapes for dtype in dtypes}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with mega_open(tmp_path, framework) as opened:
        for name in tensors:
            assert_slices_match(opened, name, 40)


def test_slices_agree_with_safetensors(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"w": torch.arange(120.0).reshape(4, 5, 6), "scalar": torch.tensor(7)}, path)
    with mega_open(path) as opened, safetensors.safe_open(path, "pt") as reference:
        for name, indices in [("w", np.s_[1, -1, 1:3, (..., 2), np.s_[:, ::2, 1:4], np.int64(2)]), ("scalar", [...])]:
            ours, theirs = opened.get_slice(name), reference.get_slice(name)
            assert (ours.get_shape(), ours.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
            for index in indices:
                torch.testing.assert_close(ours[index], theirs[index], rtol=0, atol=0)


@pytest.mark.parametrize("fixture", ["all-dtypes", "edge-shapes", "checksums", "tables", "zstd"])
def test_packed_compressed_and_chunked_tensors_can_be_sliced(fixture):
    with mega_open(FIXTURES / "mega" / fixture) as opened:
        names = opened.keys()
        for name in names:
            assert_slices_match(opened, name, 20)


def test_pytorch_scalars_and_strided_views_can_be_sliced(tmp_path):
    base = torch.arange(60.0).reshape(3, 4, 5)
    tensors = {"scalar": base[1, 2, 3], "permuted": base.permute(2, 0, 1), "expanded": base[0, :1].expand(3, 5)}
    torch.save(tensors, tmp_path / "model.pt")
    with mega_open(tmp_path / "model.pt") as opened:
        for name, tensor in tensors.items():
            torch.testing.assert_close(opened.get_slice(name)[...], tensor, rtol=0, atol=0)
            assert_slices_match(opened, name, 30)


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_quantised_tensors_are_bytes_as_in_gguf(quantised, framework):
    with mega_open(quantised, framework) as opened:
        for tensor in gguf.GGUFReader(quantised).tensors:
            np.testing.assert_array_equal(np.asarray(opened.get_tensor(tensor.name)), tensor.data, strict=True)
            assert opened.get_slice(tensor.name).get_dtype() == tensor.tensor_type.name
            assert opened.fb.get_shape(tensor.name) == tensor.shape.tolist()[::-1]
            assert_slices_match(opened, tensor.name, 40)


def test_quantised_tensors_are_never_cast(quantised):
    with pytest.raises(mega_loader.UnsupportedError, match="`Q4_0` is raw blocks"):
        load_state_dict(quantised, dtype=DType.F32)
    assert load_tensor(quantised, "plain", dtype=DType.F16).dtype == torch.float16
    with pytest.raises(mega_loader.UnsupportedError, match="raw blocks"):
        load_into(quantised, {"Q4_0": torch.zeros(2, 3, 384)}, strict=False)
    blocks = torch.zeros(2, 3, 12 * 18, dtype=torch.uint8)
    load_into(quantised, {"Q4_0": blocks}, strict=False)
    assert torch.equal(blocks, load_tensor(quantised, "Q4_0"))


def test_a_slice_fetches_only_the_blocks_that_it_touches(store):
    weights = np.random.default_rng(0).integers(0, 256, (4, 4 * BLOCK), np.uint8)
    safetensors.numpy.save_file({"w": weights}, store.root / "models/model.safetensors")
    with mega_open("s3://models/model.safetensors", "numpy") as opened:
        lazy = opened.get_slice("w")
        store.reset()
        assert lazy.get_shape() == list(weights.shape) and not store.log
        assert lazy[2:2].shape == (0, 4 * BLOCK) and not any(request.is_bulk for request in store.log)
        for index, blocks in [(np.s_[1, BLOCK : BLOCK + 9], 1), (np.s_[:, 2 * BLOCK + 5], 4)]:
            store.reset()
            np.testing.assert_array_equal(lazy[index], weights[index])
            assert store.moved < (blocks + 0.1) * BLOCK


def test_bad_indices_are_refused(tmp_path):
    safetensors.torch.save_file({"w": torch.zeros(2, 3), "scalar": torch.tensor(1)}, tmp_path / "model.safetensors")
    with mega_open(tmp_path) as opened:
        lazy = opened.get_slice("w")
        masks = [True, np.True_, torch.tensor(True), torch.tensor([1]), [0]]
        for index in [2, -3, (0, 3), (0, 0, 0), (..., ...), 1.0, "a", np.s_[::0], np.s_[0.5:], *masks]:
            with pytest.raises(IndexError, match="hint: "):
                lazy[index]
        with pytest.raises(IndexError):
            opened.get_slice("scalar")[:]
        with pytest.raises(mega_loader.NotFoundError):
            opened.get_slice("absent")
        assert len(list(lazy)) == 2
    with pytest.raises(mega_loader.InvalidArgumentError, match="closed"):
        lazy[0]
