"""GGUF files that the gguf library wrote."""

import random
import struct

import gguf
import pytest
from gguf import GGMLQuantizationType as Kind
from servers.stores import published
from support.command import fails, load, mega, prefetch
from support.models import flip_byte, tree
from support.writers import blocks, digests, gguf_digests, layers, save, write_gguf

# The library gives a Q8_1 block 40 bytes and ggml gives it 36. It exists only during arithmetic, never in a model.
KINDS = [kind for kind in Kind if kind != Kind.Q8_1]


@pytest.mark.parametrize(("seed", "alignment", "version"), [(0, None, 3), (1, 8, 3), (2, 4096, 3), (3, None, 2)])
def test_every_type_reads_as_in_the_library(machine, store, seed, alignment, version):
    rng, path = random.Random(seed), store.root / "models/model.gguf"
    tensors = {
        f"blk.{kind.name}.é": blocks(kind, *(rng.randint(1, 7) for _ in range(rng.randint(1, 4))), seed=rng.random())
        for kind in rng.sample(KINDS, len(KINDS))
    }
    write_gguf(path, tensors, lambda writer: alignment and writer.add_custom_alignment(alignment))
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    expected = gguf_digests(path)
    assert len(expected) == len(KINDS)
    for source in (path, "s3://models/"):
        for route in ([], ["--backend", "mmap"], ["--device", "cuda:0", "--backend", "gds"]):
            assert load(source, *route, **machine.env())["tensors"] == expected


def test_metadata_of_every_type_is_shown(tmp_path):
    values = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -3, "uint32": 2**32 - 1, "int32": -5}
    values |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.25, "float64": 1e-300, "bool": True, "string": "é"}
    arrays = {"words": ["a", "", "Ġb"], "numbers": [1, -2], "nested": [[1, 2], [3]]}

    def describe(writer):
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, value in arrays.items():
            writer.add_array(key, value)

    (path,) = write_gguf(tmp_path / "model.gguf", layers(), describe)
    assert mega("inspect", path)["metadata"] == {str(path): {"general.architecture": "llama"} | values | arrays}


def test_tokens_that_are_not_utf8_and_numbers_that_are_not_finite_do_not_stop_a_load(tmp_path):
    def describe(writer):
        writer.add_token_list([b"a", b"\xff\xfe", b"\xe2\x82"])
        writer.add_token_scores([0.0, float("-inf"), float("nan")])

    (path,) = write_gguf(tmp_path / "model.gguf", layers(), describe)
    assert load(path)["tensors"] == digests(layers())
    assert len(mega("inspect", path)["metadata"][str(path)]["tokenizer.ggml.tokens"]) == 3


def test_a_large_vocabulary_costs_a_few_requests_once(store):
    tokens = [f"token number {n}" for n in range(150_000)]
    write_gguf(store.root / "models/model.gguf", layers(2, rows=8000), lambda writer: writer.add_token_list(tokens))
    (metadata,) = mega("inspect", "s3://models/")["metadata"].values()
    assert metadata["tokenizer.ggml.tokens"] == tokens
    assert len(store.log) <= 10 and store.moved < 12 << 20
    assert mega("inspect", "s3://models/")["stats"]["requests"] == 1


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_any_part_finds_the_others_and_a_missing_one_is_named(store, place):
    folder, tensors = store.root / "models/m", layers()
    parts = write_gguf(folder / "m-Q8_0.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    write_gguf(folder / "m-Q4_0.gguf", layers(seed=1), split_max_tensors=2, small_first_shard=True)
    assert len(parts) == 3 and not gguf_digests(parts[0]) and gguf_digests(*parts) == digests(tensors)
    with published(place, store, folder) as source:
        for part in parts:
            assert load(f"{source}/{part.name}")["tensors"] == digests(tensors)
        assert load(f"{source}/{parts[1].name}", MEGA_OFFLINE=1)["tensors"] == digests(tensors)
        assert {part.name for part in parts} <= tree(prefetch(f"{source}/{parts[1].name}")).keys()
    assert not any("Q4_0" in path for path in store.asked_for)
    parts[2].unlink()
    with published(place, store, folder) as source:
        for part in parts[:2]:
            assert parts[2].name in fails("not_found", "load", f"{source}/{part.name}", MEGA_SETTLE_TIME=0)
        if place != "http":
            assert parts[2].name in fails("not_found", "load", source, "--variant", "Q8_0")


def test_a_part_that_was_renamed_is_not_taken_for_the_model(tmp_path):
    first, _ = write_gguf(tmp_path / "m.gguf", layers(), split_max_tensors=2)
    fails("not_found", "load", first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("place", "pattern"),
    [
        ("s3", "Llama-3.2-1B-{}.gguf"),
        ("disk", "llama-2-7b.{}.gguf"),
        *((place, "{0}/Llama-{0}.gguf") for place in ("disk", "s3", "hub")),
    ],
)
def test_a_quantisation_is_chosen_by_name(store, place, pattern):
    folder, expected = store.root / "models/m", {}
    for seed, name in enumerate(["Q4_K", "Q4_K_M", "IQ4_XS", "F16", "BF16"]):
        write_gguf(folder / pattern.format(name), layers(seed=seed), split_max_tensors=2 * (name == "Q4_K_M"))
        expected[name] = digests(layers(seed=seed))
    save(folder / "mmproj-F16.gguf", layers(seed=9))
    with published(place, store, folder) as source:
        for kind, arguments in [("invalid_argument", []), ("not_found", ["--variant", "Q4"])]:
            message = fails(kind, "load", source, *arguments)
            assert all(name in message for name in expected) and "mmproj" not in message and "--variant" in message
        assert load(source, "--variant", "q4_k_m")["tensors"] == expected["Q4_K_M"]
        assert all("Q4_K_M" in path for path in store.asked_for)
        assert {name: load(source, "--variant", name)["tensors"] for name in expected} == expected
        assert {
            name: load(source, "--variant", name.lower(), MEGA_OFFLINE=1)["tensors"] for name in expected
        } == expected
        assert load(prefetch(source, "--variant", "Q4_K_M"), "--variant", "Q4_K_M")["tensors"] == expected["Q4_K_M"]


def test_a_projector_is_read_only_by_name(tmp_path):
    model = save(tmp_path / "m/llava-Q8_0.gguf", layers())
    projector = save(tmp_path / "m/mmproj-model-f16.gguf", layers(seed=1))
    assert load("m")["tensors"] == model and load("m/mmproj-model-f16.gguf")["tensors"] == projector


def test_two_models_with_one_quantisation_are_not_merged(tmp_path):
    save(tmp_path / "m/small-Q8_0.gguf", {"a": layers()["layers.0.w"]})
    save(tmp_path / "m/large-Q8_0.gguf", {"b": layers()["layers.0.w"]})
    for arguments in ([], ["--variant", "Q8_0"]):
        message = fails("invalid_argument", "load", "m", *arguments)
        assert "small" in message and "large" in message


def test_what_cannot_be_read_is_named(tmp_path):
    (path,) = write_gguf(tmp_path / "big.gguf", layers(), endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in fails("unsupported", "load", path)
    (path,) = write_gguf(tmp_path / "m.gguf", {"odd.weight": blocks(Kind.Q4_0, 1)})
    whole = path.read_bytes()
    for version in (1, 4):
        path.write_bytes(b"GGUF" + struct.pack("<I", version) + whole[8:])
        assert f"version {version}" in fails("unsupported", "load", path)
    columns = whole.index(b"odd.weight") + len("odd.weight") + 4
    path.write_bytes(whole[: columns + 8] + struct.pack("<I", 999) + whole[columns + 12 :])
    message = fails("unsupported", "load", path)
    assert "odd.weight" in message and "999" in message
    path.write_bytes(whole)
    flip_byte(path, columns)
    assert "odd.weight" in fails("invalid_format", "load", path)
