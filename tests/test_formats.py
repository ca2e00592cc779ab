"""Files that the real libraries wrote, in the layouts that people have."""

import hashlib
import json
import random
import resource
import shutil
import struct

import pytest
import safetensors.torch
import torch
from mega_loader import load_state_dict, mega_open
from support.command import fails, load, mega, prefetch
from support.models import BLOCK, FIXTURES, contents, flip_byte, read_digests, shard_name, write_model

MEGA = json.loads((FIXTURES / "mega/expected.json").read_text())
ENCODED = {"zstd": "zstd", "checksums": "shuffle|zstd", "tables": "chunked_raw_dense"}
ROUTES = [["--direct-io", "off"], ["--direct-io", "on"], ["--backend", "mmap"]]


@pytest.mark.parametrize("artifact", MEGA)
def test_mega_artifacts_load_or_name_their_encoding(store, artifact):
    shutil.copytree(FIXTURES / "mega", store.root / "models/mega")
    folder = artifact.split("/")[0]
    for source in (FIXTURES / "mega" / artifact, f"s3://models/mega/{folder}", f"{store.url}/models/mega/{artifact}"):
        assert mega("inspect", source)["tensors"].keys() == MEGA[artifact].keys()
        if folder in ENCODED:
            message = fails("unsupported", "load", source)
            assert any(name in message for name in ENCODED[folder].split("|"))
        else:
            assert [load(source, *route)["tensors"] for route in ROUTES] == [MEGA[artifact]] * 3


def test_the_last_footer_of_a_mega_file_counts():
    with mega_open(FIXTURES / "mega/overlay") as model:
        (metadata,) = model.metadata().values()
    assert metadata["general.name"] == "second" and "acme.dropped" not in metadata


def test_a_plain_mega_tensor_is_checked_against_its_checksum(tmp_path):
    def text(size, value):
        return struct.pack(size, len(value)) + value

    data, path = b"12345678", tmp_path / "model.mega"
    header = b"MEGA" + struct.pack("<IQQ", 1, 1, 1) + text("<Q", b"mega.tensor_info.format") + struct.pack("<I", 11)
    header += text("<Q", b"self_describing") + text("<I", b"w") + struct.pack("<IIQ", 0x20, 1, 8) + text("<I", b"U8")
    header += struct.pack("<QI", 0, 2) + hashlib.sha256(data).digest()
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    assert load(path)["verified"]
    flip_byte(path, path.stat().st_size - 1)
    assert "tensor `w` fails its checksum" in fails("corrupt", "load", path)


DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"""


@pytest.mark.parametrize("borrow", [False, True])
def test_every_dtype_and_edge_shape_matches_safetensors(store, borrow):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for dtype in (getattr(torch, name) for name in DTYPES.split()):
        for shape in [(3, 5), (0,), (2, 0), (1,), ()][: 4 if dtype == torch.float4_e2m1fn_x2 else 5]:
            count = torch.Size(shape).numel() * dtype.itemsize
            raw = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
            tensors[f"{dtype} é {shape}"] = raw.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)
    safetensors.torch.save_file(tensors, store.root / "models/model.safetensors")
    assert load("s3://models")["tensors"] == read_digests(store.root / "models")
    for name, tensor in load_state_dict("s3://models", borrow=borrow).items():
        expected = tensors.pop(name)
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert not tensor.numel() or tensor.flatten().view(torch.uint8).equal(expected.flatten().view(torch.uint8))
    assert not tensors


@pytest.mark.parametrize("seed", range(8))
def test_any_alignment_and_selection_reads_the_same_on_every_route(store, seed):
    rng, header, data = random.Random(seed), {}, b""
    for number in range(12):
        size = 4 * rng.choice([0, 1, rng.randrange(10_000), BLOCK // 4, rng.randrange(BLOCK // 3)])
        header[f"t{number}"] = {"dtype": "F32", "shape": [size // 4], "data_offsets": [len(data), len(data) + size]}
        data += rng.randbytes(size)
    text = json.dumps(header).encode().ljust(rng.choice([1024, 4080, 70_000]) + seed * 3)
    path = store.root / "models/model.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    digests = read_digests(path)
    for route in ROUTES:
        names = rng.sample(sorted(digests), rng.randint(1, 6))
        for source in (path, "s3://models/"):
            loaded = load(source, *route, *(f"--include={name}" for name in names))
            assert loaded["tensors"] == {name: digests[name] for name in names}
    assert all(tensor.data_ptr() % 4 == 0 for tensor in load_state_dict(path, borrow=True).values())


def test_other_sets_and_neighbouring_folders_are_never_fetched(store, model):
    expected = contents(model.folder)
    for stranger in ("llama-v2", "llama/original"):
        write_model(store.root / "models" / stranger, size=1000, seed=1)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "m.gguf"):
        (model.folder / name).write_bytes(b"never read")
    store.set(page_size=2)
    for source in (model.url, model.url.rstrip("/"), model.folder, model.folder.as_uri()):
        assert load(source)["tensors"] == model.digests
    assert contents(prefetch(model.url)) == expected
    assert {request.path.split("/")[-1] for request in store.log if not request.is_listing} == expected.keys()


def test_shards_without_an_index_must_be_complete(model):
    (model.folder / "model.safetensors.index.json").unlink()
    assert load(model.url)["tensors"] == model.digests
    model.shard(3).unlink()
    assert shard_name(3) in fails("not_found", "load", model.url)


def test_two_models_in_one_folder_are_not_merged(model):
    (model.folder / "model.safetensors.index.json").unlink()
    model.shard(1).rename(model.folder / "a.safetensors")
    model.shard(2).unlink()
    model.shard(3).unlink()
    shutil.copy(model.folder / "a.safetensors", model.folder / "b.safetensors")
    assert "in both" in fails("invalid_format", "load", model.url)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor_works(model, encoding):
    path = model.folder / "model.safetensors.index.json"
    (model.folder / "sub dir").mkdir()
    model.shard(1).rename(model.folder / "sub dir/é 1.safetensors")
    text = json.dumps(json.loads(path.read_text()), indent=2).replace(shard_name(1), "./sub dir/é 1.safetensors")
    path.write_text(text, encoding, newline="\r\n")
    for source in (model.folder, model.url, prefetch(model.url)):
        assert load(source)["tensors"] == model.digests


def test_a_thousand_shards_fit_a_low_limit_on_open_files(store):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    digests = write_model(store.root / "models/many", shards=1000, tensors=1, size=100)
    for source in ("s3://models/many", "s3://models/many", store.root / "models/many"):
        loaded = load(source, preexec_fn=limit)
        assert loaded["tensors"] == digests and "warning" not in loaded["stderr"]
