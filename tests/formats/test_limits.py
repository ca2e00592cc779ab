"""Files that claim more than any model needs are refused at once."""

import json
import os
import resource
import struct
import zipfile

import pytest
import torch
import zstandard
from support.command import fails, load, mega
from support.crafted import Stored, entry, text, write_mega, zip64_end
from support.writers import digests, layers, noise, rezip, save, write_gguf

SIZE, TOO_LONG = 300_000_000, 150_000_000
LEGACY = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.\x80\x02}X\x0d\0\0\0little_endian\x88s."


MOST_TENSORS, MOST_SHARDS, MOST_VALUES = 500_000, 20_000, 2_000_000
INDEX = "model.safetensors.index.json"


def within(size):
    """Keywords for a command that can allocate only `size` bytes.

    Address space is not what is limited, since each of a large machine's threads reserves much that it never uses.
    """
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (size, size))}


def refused(kind, *arguments):
    """As `fails`, in a process that cannot allocate what the file claims."""
    return fails(kind, *arguments, **within(1 << 30))


def head(magic, tensors=0, entries=0):
    return magic + struct.pack("<IQQ", 1 if magic == b"MEGA" else 3, tensors, entries)


def array(magic, element, count):
    return head(magic, entries=1) + text("key") + struct.pack("<IIQ", 12 if magic == b"MEGA" else 9, element, count)


MEGA = head(b"MEGA", entries=1) + entry("mega.tensor_info.format", "self_describing")
# The name, start and end of a file of SIZE bytes.
CLAIMS = {
    "safetensors header": ("model.safetensors", struct.pack("<Q", TOO_LONG) + b"{", b""),
    "index": ("model.safetensors.index.json", b"{", b""),
    "pipeline index": ("model_index.json", b"{", b""),
    "mega footer": ("model.mega", MEGA, b"MGTF" + struct.pack("<QQQQ32x", 1, 4096, TOO_LONG, 4096)),
    "zip directory": ("model.pt", b"PK\3\4", zip64_end(3, SIZE - 98 - TOO_LONG, TOO_LONG)),
    "legacy string": ("model.pt", LEGACY + b"\x80\x02X" + struct.pack("<I", TOO_LONG), b""),
    "legacy bytes": ("model.pt", LEGACY + b"\x80\x04\x8e" + struct.pack("<Q", 2**64 - 1), b""),
}
for magic in (b"MEGA", b"GGUF"):
    for claim, start in {
        "tensors": head(magic, tensors=MOST_TENSORS + 1),
        "entries": head(magic, entries=2**63),
        "key": head(magic, entries=1) + struct.pack("<Q", TOO_LONG),
        "array": array(magic, 0, MOST_VALUES),
        "overflowing array": array(magic, 4, 2**62),
    }.items():
        CLAIMS[f"{magic.decode().lower()} {claim}"] = (f"model.{magic.decode().lower()}", start, b"")


@pytest.mark.sampled
@pytest.mark.parametrize("claim", CLAIMS)
def test_a_claim_beyond_a_limit_is_refused_without_reading_it(store, claim):
    name, start, end = CLAIMS[claim]
    with open(store.root / "models" / name, "wb") as file:
        file.write(start)
        file.truncate(SIZE)
        os.pwrite(file.fileno(), end, SIZE - len(end))
    for source in (store.root / "models", "s3://models/"):
        assert name in refused("invalid_format", "load", source)
    assert store.moved < 1 << 20


def write_safetensors(path, *entries):
    """A file of empty tensors, whose header has the JSON `entries`."""
    header = ("{" + ",".join(entries) + "}").encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)


def empty(count=1, shape="0"):
    return ",".join(f'"{n:x}":{{"dtype":"U8","shape":[{shape}],"data_offsets":[0,0]}}' for n in range(count))


def repeated(item, count):
    return "[" + ",".join([item] * count) + "]"


def keyed(value, count):
    """An object of `count` entries. Its number takes the place of `#` in each `value`."""
    return "{" + ",".join(f'"{n:x}":{value.replace("#", str(n))}' for n in range(count)) + "}"


METADATA = {
    "objects": lambda: '{"k":' + repeated('{"":0}', 12_000_000) + "}",
    "arrays": lambda: '{"k":' + repeated("[[[[0]]]]", 8_000_000) + "}",
    "numbers": lambda: '{"k":' + repeated("0", MOST_VALUES) + "}",
    "keys": lambda: keyed('""', MOST_VALUES // 2 + 1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "model_index.json"])
@pytest.mark.parametrize("kind", METADATA)
def test_json_metadata_is_counted_as_it_is_read(tmp_path, kind, name):
    metadata = METADATA[kind]()
    if name == "model.safetensors":
        write_safetensors(tmp_path / name, empty(), f'"__metadata__":{metadata}')
    else:
        write_safetensors(tmp_path / "a.safetensors", empty())
        index = f'{{"weight_map":{{"0":"a.safetensors"}},"metadata":{metadata}}}'
        (tmp_path / name).write_text(index if name == INDEX else metadata)
    message = refused("invalid_format", "load", tmp_path)
    assert name in message and f"metadata values past the limit of {MOST_VALUES}" in message


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("count", "shape", "words"),
    [
        (MOST_TENSORS + 1, lambda: "0", f"tensors past the limit of {MOST_TENSORS}"),
        (70_000, lambda: "0" + ",1" * 31, "dimensions past the limit"),
        (1, lambda: "0" + ",1" * 45_000_000, "rank past the limit"),
    ],
    ids=["tensors", "dimensions", "rank"],
)
def test_the_tensors_of_a_safetensors_file_are_counted(tmp_path, count, shape, words):
    write_safetensors(tmp_path / "model.safetensors", empty(count, shape()))
    assert words in fails("invalid_format", "load", tmp_path, **within(600 << 20))


@pytest.mark.parametrize(
    ("key", "shard", "count", "words"),
    [
        ("weight_map", '"s#.safetensors"', 1_000_000, "tensors"),
        ("weight_map", '"s.safetensors"', MOST_TENSORS + 1, "tensors"),
        ("weight_map", '"s#.safetensors"', MOST_SHARDS + 1, "shards"),
        ("shards", "0", MOST_SHARDS + 1, "shards"),
    ],
)
def test_the_tensors_and_shards_of_an_index_are_counted(store, key, shard, count, words):
    (store.root / "models" / INDEX).write_text(f'{{"{key}":{keyed(shard, count)}}}')
    for source in (store.root / "models", "s3://models/"):
        message = refused("invalid_format", "load", source)
        assert INDEX in message and f"{words} past the limit" in message


def test_absent_shards_are_not_all_asked_for(store):
    weight_map = keyed('"s#.safetensors"', MOST_SHARDS)
    (store.root / "models" / INDEX).write_text(f'{{"weight_map":{weight_map}}}')
    assert "`s0.safetensors`" in refused("not_found", "load", f"{store.url}/models/{INDEX}")
    assert len(store.log) < 1100


def test_a_conversion_writes_no_index_that_could_not_be_read(tmp_path):
    names = [f"t{n}" for n in range(MOST_SHARDS + 1)]
    save(tmp_path / "m.safetensors", {name: torch.zeros(1) for name in names})
    assert "shards past the limit" in fails("invalid_argument", "convert", "m.safetensors", "out", "--shard-size", "1")
    assert not list((tmp_path / "out").glob("model*"))


def write_pickle(path, pickle):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("model/data.pkl", pickle)
    return path


PICKLES = {
    "too long": lambda: b"\x80\x02" + b"N0" * 51_000_000 + b"}.",
    "too many objects": lambda: b"\x80\x02](" + b"]" * 8_100_000 + b"e.",
    "too many marks": lambda: b"\x80\x02" + b"(" * 60_000_000 + b"}.",
    "too many references": lambda: b"\x80\x02](]" + b"2" * 60_000_000 + b"e.",
    "too deep": lambda: b"\x80\x02" + b"]" * 500_000 + b"a" * 499_999 + b".",
}


@pytest.mark.parametrize("claim", PICKLES)
def test_a_pickle_beyond_a_limit_is_refused(tmp_path, claim):
    assert "model.pt" in refused("invalid_format", "inspect", write_pickle(tmp_path / "model.pt", PICKLES[claim]()))


def nested(value, depth, width=1):
    for _ in range(depth):
        value = [value] * width
    return value


def test_pickled_containers_nest_64_deep(tmp_path):
    expected = save(tmp_path / "model.pt", nested(noise(2), 63))
    assert load("model.pt")["tensors"] == expected
    torch.save(nested(noise(2), 66), "model.pt")
    refused("invalid_format", "inspect", "model.pt")


@pytest.mark.parametrize(
    "value",
    [
        nested(torch.ones(0), 40, width=2),
        {"k" * 1_000_000: [torch.ones(0)] * 100_000},
        {"w": torch.ones(1).expand(1 << 20, 1 << 20)},
        [torch.ones(1).expand(1 << 28)] * 3,
        [torch.ones(0)] * (MOST_TENSORS + 1),
    ],
    ids=["references", "names", "one expanded tensor", "several", "tensors"],
)
def test_a_small_checkpoint_cannot_unfold_without_bound(tmp_path, value):
    torch.save(value, tmp_path / "model.pt")
    refused("invalid_format", "load", "model.pt")


def test_a_view_cannot_reach_past_its_storage(tmp_path):
    def move_the_view(entries):
        assert entries["model/data.pkl"].count(b"K\x4d") == 1
        return entries | {"model/data.pkl": entries["model/data.pkl"].replace(b"K\x4d", b"K\x4e")}

    save(tmp_path / "model.pt", {"view": noise(100)[77:], "next": noise(100, seed=1)})
    rezip(tmp_path / "model.pt", change=move_the_view)
    assert "`view`" in refused("invalid_format", "inspect", "model.pt")


@pytest.mark.parametrize("suffix", ["safetensors", "mega", "gguf", "pt"])
def test_rank_32_is_the_most(tmp_path, suffix):
    expected = save(tmp_path / f"m.{suffix}", {"deep": torch.ones([1] * 31 + [2])})
    assert load(f"m.{suffix}")["tensors"] == expected
    save(tmp_path / f"m.{suffix}", {"deep": torch.ones([1] * 33)})
    assert "`deep`" in refused("invalid_format", "inspect", f"m.{suffix}")


@pytest.mark.parametrize("magic", [b"MEGA", b"GGUF"])
def test_metadata_arrays_nest_16_deep(tmp_path, magic):
    def write(depth):
        kind, required = (12, [MEGA[24:]]) if magic == b"MEGA" else (9, [])
        value = struct.pack("<I", kind) + struct.pack("<IQ", kind, 1) * (depth - 1) + struct.pack("<IQB", 0, 1, 7)
        data = head(magic, entries=1 + len(required)) + b"".join(required) + entry("deep", value)
        path.write_bytes(data + bytes(-len(data) % 32))

    path = tmp_path / f"model.{magic.decode().lower()}"
    write(16)
    assert mega("inspect", path)["metadata"][str(path)]["deep"] == nested(7, 16)
    for depth in (18, 100_000):
        write(depth)
        refused("invalid_format", "inspect", path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "model_index.json"])
def test_deeply_nested_json_is_refused(tmp_path, name):
    data = b'{"a": ' + b"[" * 1_000_000
    (tmp_path / name).write_bytes(data if name.endswith("json") else struct.pack("<Q", len(data)) + data)
    assert name in refused("invalid_format", "inspect", tmp_path)


@pytest.mark.parametrize("shape", [[1 << 40], [1 << 32, 1 << 32], [3 << 30]], ids=str)
def test_a_small_mega_file_cannot_claim_a_huge_tensor(tmp_path, shape):
    refused("invalid_format", "load", write_mega(tmp_path / "model.mega", [Stored("w", b"0", shape=shape, zstd=True)]))


def test_a_tensor_of_zeros_may_be_far_larger_than_its_file(tmp_path):
    path = write_mega(tmp_path / "model.mega", [Stored("w", bytes(50_000_000), zstd=True)])
    assert path.stat().st_size < 10_000 and mega("load", path)["tensors"]["w"]["shape"] == [50_000_000]


@pytest.mark.parametrize("chunk", [0, 1000])
@pytest.mark.parametrize("size", [999, 1001, 5_000_000])
@pytest.mark.parametrize("declared", [True, False])
def test_zstd_must_yield_exactly_the_tensors_size(tmp_path, chunk, size, declared):
    frame = zstandard.ZstdCompressor(write_content_size=declared).compress(bytes(size))
    path = write_mega(tmp_path / "model.mega", [Stored("odd", bytes(1000), zstd=True, chunk=chunk, frame=frame)])
    assert "`odd`" in refused("corrupt", "load", path)


def test_zstd_may_come_in_several_frames_without_sizes(tmp_path):
    expected = save(tmp_path / "plain.mega", {"w": torch.tensor([1] * 500 + [2] * 500, dtype=torch.uint8)})
    compress = zstandard.ZstdCompressor(write_content_size=False).compress
    record = Stored("w", bytes(1000), zstd=True, frame=compress(b"\1" * 500) + compress(b"\2" * 500))
    assert load(write_mega(tmp_path / "model.mega", [record]))["tensors"] == expected


@pytest.mark.parametrize("size", [8191, 20_000_000])
def test_a_deflated_entry_must_yield_exactly_its_size(tmp_path, size):
    path = tmp_path / "model.pt"
    save(path, layers(1))
    rezip(path, zipfile.ZIP_DEFLATED, lambda entries: entries | {"model/data/0": bytes(size)})
    path.write_bytes(path.read_bytes().replace(struct.pack("<IH", size, 12), struct.pack("<IH", 8192, 12)))
    assert "data/0" in refused("corrupt", "load", path)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "model.mega.index.json", "model.gguf", "model.pt"])
def test_a_model_of_200_000_tensors_loads(tmp_path, name):
    names = [f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight" for n in range(200_000)]
    header = {name: {"dtype": "I8", "shape": [1, 1], "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    data, values = json.dumps(header).encode(), bytes(n % 100 for n in range(len(names)))
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(data)) + data + values)
    if name == INDEX:
        (tmp_path / name).write_text(json.dumps({"weight_map": dict.fromkeys(names, "model.safetensors")}, indent=2))
    elif name == "model.mega.index.json":
        mega("convert", "model.safetensors", ".")
    elif name == "model.gguf":
        records = (text(name) + struct.pack("<IQQIQ", 2, 1, 1, 24, 32 * n) for n, name in enumerate(names))
        start = head(b"GGUF", tensors=len(names)) + b"".join(records)
        padded = b"".join(struct.pack("b31x", value) for value in values)
        (tmp_path / name).write_bytes(start + bytes(-len(start) % 32) + padded)
    elif name == "model.pt":
        tensors = (torch.full((1, 1), value, dtype=torch.int8) for value in values)
        torch.save(dict(zip(names, tensors, strict=True)), tmp_path / name)
    loaded = load(name, **within(3 << 29))["tensors"]
    assert list(loaded) == names
    assert loaded[names[-1]] == digests(torch.full((1, 1), values[-1], dtype=torch.int8))["tensor"]


def test_a_large_vocabulary_loads_and_converts(tmp_path):
    tokens = [f"token{n}" for n in range(262_144)]

    def describe(writer):
        writer.add_token_list(tokens)
        writer.add_token_scores([0.5] * len(tokens))
        writer.add_token_types([1] * len(tokens))
        writer.add_token_merges([f"{token} a" for token in tokens] * 2)

    write_gguf(tmp_path / "model.gguf", layers(), describe)
    mega("convert", "model.gguf", "out")
    for source in ("model.gguf", "out"):
        assert load(source, **within(3 << 29))["tensors"] == digests(layers())
    assert mega("inspect", "model.gguf")["metadata"].popitem()[1]["tokenizer.ggml.tokens"] == tokens
