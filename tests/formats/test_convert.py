"""`mega convert`, judged by megatensors and safetensors."""

import json
import os
import random
import shutil

import megatensors
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from servers.stores import published
from support.command import fails, finish, load, mega, prefetch, start, warnings
from support.crafted import write_mega
from support.models import FIXTURES, MEGA_FIXTURES, contents, flip_inside, read_digests, tree
from support.writers import (
    EXTRAS,
    FORMATS,
    blocks,
    digests,
    every_dtype,
    layers,
    mega_digests,
    mega_header,
    noise,
    raw,
    save,
    save_sharded,
    stored,
    write_as,
    write_gguf,
    write_pipeline,
)

TARGETS = {"mega": [], "compressed": ["--compress"], "safetensors": ["--format", "safetensors"]}
each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new/out"


def read_back(folder):
    """What the format's own library finds in a folder that has one model."""
    indexes = list(folder.glob("*.mega.index.json"))
    assert not (indexes and list(folder.glob("*.safetensors"))) and len(indexes) < 2
    return mega_digests(indexes[0]) if indexes else read_digests(folder)


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_converts_from_every_place(store, folder, tmp_path, form):
    tensors = layers(6, rows=30, levels=16)
    name = write_as(form, folder, tensors)
    places = ["disk", "s3", "http", "hub"]
    for number, place in enumerate(places, FORMATS.index(form)):
        out, target = tmp_path / place, list(TARGETS)[number % 3]
        with published(place, store, folder) as source:
            mega("convert", source + f"/{name}" * (place == "http"), out, "--shard-size", "70kB", *TARGETS[target])
        assert read_back(out) == load(out)["tensors"] == digests(tensors), (place, target)
        assert place == "http" or (out / "config.json").read_bytes() == (folder / "config.json").read_bytes()


@pytest.mark.parametrize("artifact", MEGA_FIXTURES)
def test_a_fixture_converts_with_equal_values(tmp_path, artifact):
    for target in ("compressed", "safetensors"):
        mega("convert", FIXTURES / "mega" / artifact, tmp_path / target, *TARGETS[target])
        assert read_back(tmp_path / target) == MEGA_FIXTURES[artifact]


def test_a_mega_models_metadata_is_kept_but_not_what_described_its_bytes(tmp_path):
    mega("convert", FIXTURES / "mega/linear", "linear")
    assert megatensors.load_model(str(tmp_path / "linear/model.mega.index.json"), nogds=True).weight.shape == (3, 4)
    for name in ("sharded", "embedded-metadata"):
        mega("convert", FIXTURES / "mega" / name, name)
        tokenizer = megatensors.load_tokenizer(str(tmp_path / name / "model.mega.index.json"))
        assert tokenizer.encode("hello world") == [32, 25, 44, 39]
    mega("convert", FIXTURES / "mega/signed", "signed", "--compress")
    keys = [key for metadata in mega("inspect", "signed")["metadata"].values() for key in metadata]
    assert load("signed")["verified"] and not any(key.startswith("mega.trust.") for key in keys)


@each_target
def test_every_dtype_and_edge_shape_converts(folder, out, target):
    lacking = [] if target == "safetensors" else ["C64", "F8_E4M3FNUZ", "F8_E5M2FNUZ"]
    tensors = every_dtype(without=lacking)
    del tensors["F4 é (2, 0)"]  # megatensors flattens it.
    expected = save(folder / "model.pt", tensors)
    mega("convert", folder, out, *TARGETS[target])
    assert read_back(out) == load(out)["tensors"] == expected


def test_a_dtype_that_the_target_lacks_is_named(folder, out):
    save(folder / "model.safetensors", {"waves": noise(3, dtype=torch.complex64)})
    assert "waves" in fails("unsupported", "convert", folder, out)
    write_gguf(folder / "m.gguf", layers() | {"packed": blocks(Kind.Q4_K, 2, 1)})
    for arguments in TARGETS.values():
        message = fails("unsupported", "convert", folder / "m.gguf", out, *arguments)
        assert "packed" in message and "Q4_K" in message
    assert not list(out.glob("*"))


@each_target
def test_shards_keep_to_their_size_and_the_report_describes_them(folder, out, target):
    rng = random.Random(0)
    tensors = {f"t{n}": noise(rng.randrange(40_000), dtype=torch.uint8, seed=n, levels=4) for n in range(20)}
    tensors |= {"large": noise(100_000, levels=4), "incompressible": noise(3000)}
    save(folder / "model.safetensors", tensors)
    report = mega("convert", "s3://models/m", out, "--shard-size", "100kB", *TARGETS[target])
    suffix = "safetensors" if target == "safetensors" else "mega"
    shards, index = sorted(out.glob(f"*.{suffix}")), json.loads((out / f"model.{suffix}.index.json").read_text())
    assert [path.name for path in shards] == [
        f"model-{n + 1:05}-of-{len(shards):05}.{suffix}" for n in range(len(shards))
    ]
    for shard in shards:
        names = load(shard)["tensors"].keys()
        assert names == {name for name, file in index["weight_map"].items() if file == shard.name}
        assert len(names) == 1 or sum(tensors[name].nbytes for name in names) <= 100_000
    assert suffix == "safetensors" or index["shards"] == {path.name: path.name for path in shards}
    assert not any(bytes(folder.parent.parent.parent) in data for data in contents(out).values())
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert report.keys() == {
        "path",
        "indexes",
        "shards",
        "tensors",
        "bytes",
        "stored_bytes",
        "left_out",
        "stats",
        "stderr",
    }
    assert (report["path"], report["tensors"], report["bytes"]) == (str(out), 22, size)
    assert (
        index["metadata"]["total_size"] == size and len(report["shards"]) == len(shards) and len(report["indexes"]) == 1
    )
    assert (report["stored_bytes"] < size / 2) == (target == "compressed") and read_back(out) == digests(tensors)


def test_mega_tensors_lie_on_4_kib_bounds_with_checksums(folder, out):
    tensors = {f"t{n}": noise(size, dtype=torch.uint8, seed=n) for n, size in enumerate([99, 4097, 8192, 33, 5000])}
    save(folder / "model.safetensors", tensors)
    mega("convert", folder, out)
    (shard,) = out.glob("*.mega")
    assert [shard.read_bytes().index(raw(tensor)) % 4096 for tensor in tensors.values()] == [0] * 5
    assert load(out)["verified"] and load(out, "--include", "t1")["verified"]
    flip_inside(shard, raw(tensors["t1"]))
    assert "`t1`" in fails("corrupt", "load", out, "--include", "t1")


@each_target
def test_values_that_look_like_a_footer_are_read_back(folder, out, target):
    tensor = noise(8192, dtype=torch.uint8)
    tensor[-68:-64] = torch.tensor(list(b"MGTF"))
    expected = save(folder / "model.safetensors", {"w": tensor})
    mega("convert", folder, out, *TARGETS[target])
    assert read_back(out) == load(out)["tensors"] == expected


@pytest.mark.parametrize(
    ("form", "target"),
    [
        *(("safetensors", target) for target in TARGETS),
        ("mega chunks", "compressed"),
        ("mega zstd", "safetensors"),
        ("pytorch views", "compressed"),
        ("pytorch deflated", "mega"),
    ],
)
def test_large_tensors_are_converted_in_pieces(store, folder, out, form, target):
    tensors = {"a": noise(1201, 1501, levels=16), "b": noise(3, 3), "wide": noise(1, 800_001, levels=16)}
    write_as(form, folder, tensors)
    mega("convert", "s3://models/m", out, *TARGETS[target], MEGA_MEMORY_BUDGET="8MiB")
    assert store.moved < sum(map(len, contents(folder).values())) + (1 << 20)
    loaded = load(out)
    assert read_back(out) == loaded["tensors"] == digests(tensors) and (loaded["verified"] or target == "safetensors")
    # One zstd frame, a deflated entry and a transposed view can only be decoded whole.
    if target == "compressed" and form in ("safetensors", "mega chunks"):
        assert mega_header(next(out.glob("*.mega"))).metadata["mega.chunk_directory.count"] > 2


@each_target
def test_tied_weights_become_copies(folder, out, target):
    base = noise(30, 40)
    expected = save(folder / "model.pt", {"embed": base, "head": base, "part": base[3:9].T, "n": {"step": base[0, 0]}})
    mega("convert", folder, out, *TARGETS[target])
    assert read_back(out) == expected


def test_safetensors_output_has_the_companions_and_names_that_transformers_needs(folder, out):
    save(folder / "pytorch_model.bin", layers())
    for name in ("config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja", "training_args.bin"):
        (folder / name).write_text(name)
    mega("convert", "s3://models/m", out, "--format", "safetensors")
    companions = {name: data for name, data in contents(folder).items() if not name.endswith(".bin")}
    written = contents(out)
    assert companions.items() < written.items() and "training_args.bin" not in written
    assert {"model.safetensors", "model.safetensors.index.json"} & written.keys()
    assert [entries["format"] for entries in mega("inspect", next(out.glob("*.safetensors")))["metadata"].values()] == [
        "pt"
    ]


@each_target
def test_a_pipeline_keeps_its_folders(folder, out, target):
    expected = write_pipeline(folder)["fp16"]
    mega("convert", "s3://models/m", out, "--variant", "fp16", *TARGETS[target])
    components = {name.split("/")[0] for name in expected}
    assert {
        f"{part}/{name}": digest for part in components for name, digest in read_back(out / part).items()
    } == expected
    assert load(out)["tensors"] == expected
    for name in ["model_index.json", "vae/config.json", *EXTRAS]:
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    if target == "safetensors":
        assert all(path.name.startswith("diffusion_pytorch_model") for path in out.glob("vae/*.safetensors"))


def test_converting_again_replaces_only_what_was_written(folder, out, tmp_path):
    write_as("safetensors", folder, layers())
    out.mkdir(parents=True)
    (out / "notes.txt").write_text("mine")
    for seed, arguments in enumerate([["--shard-size", "9kB"], ["--compress"], TARGETS["safetensors"], [], []]):
        expected = save(folder / "model.safetensors", layers(seed=seed))
        (folder / "config.json").write_text(json.dumps({"seed": seed}))
        for place in (out, tmp_path / str(seed)):
            mega("convert", folder, place, *arguments)
        assert tree(out) == tree(tmp_path / str(seed)) | {"notes.txt": b"mine"} and load(out)["tensors"] == expected


@pytest.mark.parametrize("name", ["config.json", "model.mega.index.json", "model-00001-of-00001.mega"])
def test_a_file_of_the_users_is_never_replaced(folder, out, name):
    write_as("safetensors", folder, layers())
    out.mkdir(parents=True)
    (out / name).write_text("mine")
    assert name in fails("conflict", "convert", folder, out)
    assert tree(out) == {name: b"mine"}


@pytest.mark.parametrize(("form", "target"), [("safetensors", "mega"), ("pytorch sharded", "safetensors")])
def test_a_model_converts_into_its_own_folder(folder, form, target):
    original = folder / write_as(form, folder, layers())
    before = contents(folder)
    for source, size in [(folder, "9kB"), (original, "20kB"), (original, "1GB")]:
        mega("convert", source, folder, "--format", target, "--shard-size", size)
        loaded = load(folder)
        assert loaded["tensors"] == digests(layers()) and before.items() < contents(folder).items()
        assert all(route["file"].endswith(target) for route in loaded["routes"])
        assert len(loaded["routes"]) == {"9kB": 4, "20kB": 2, "1GB": 1}[size]
    assert "both read and written" in fails("conflict", "convert", folder, folder, "--format", target)


SHARDED = ("model-{}.safetensors", "model.safetensors.index.json")


def save_as(folder, form, tensors):
    """Saves as transformers does, which removes the earlier safetensors files, but not their index."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    return save_sharded(folder, tensors, *SHARDED) if form == "sharded" else save(folder / form, tensors)


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["disk", "s3", "http"])
@pytest.mark.parametrize(
    ("first", "second", "target"),
    [
        ("model.safetensors", "model.safetensors", "mega"),
        ("sharded", "sharded", "mega"),
        ("model.safetensors", "sharded", "mega"),
        ("sharded", "model.safetensors", "mega"),
        ("pytorch_model.bin", "model.safetensors", "mega"),
        ("pytorch_model.bin", "pytorch_model.bin", "mega"),
        ("pytorch_model.bin", "pytorch_model.bin", "safetensors"),
    ],
)
def test_a_conversion_in_place_does_not_hide_weights_that_are_saved_later(store, folder, first, second, target, place):
    old = save_as(folder, first, layers())
    result = "model.mega.index.json" if target == "mega" else "model.safetensors"
    mega("convert", folder, folder, "--format", target)
    with published(place, store, folder) as source:
        assert load(source)["tensors"] == old
        new = save_as(folder, second, layers(seed=1)) if target == "mega" else save(folder / second, layers(seed=1))
        newer = SHARDED[1] if second == "sharded" else second
        # Without a listing, a machine that has the model asks only for the first of the usual names.
        if place == "http" and second == "pytorch_model.bin":
            shutil.rmtree(os.environ["MEGA_CACHE_DIR"])
        message = fails("invalid_argument", "load", source)
        assert f"`{result}`" in message and "name the file or the index" in message
        assert f"`{newer}`" in message or "`model-00001-of-00002.safetensors`" in message
        assert load(f"{source}/{result}")["tensors"] == old and load(f"{source}/{newer}")["tensors"] == new
        mega("convert", folder / newer, folder, "--format", target)
        loaded = load(source)
        assert loaded["tensors"] == new and loaded["routes"][0]["file"].endswith(target)


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_a_change_of_one_byte_late_in_a_source_is_noticed(store, folder, place):
    tensors = layers(3, rows=3000)
    save(folder / "model.safetensors", tensors)
    mega("convert", folder, folder)
    flip_inside(folder / "model.safetensors", raw(tensors["layers.2.w"])[-64:])
    os.utime(folder / "model.safetensors")
    with published(place, store, folder) as source:
        assert "`model.safetensors`" in fails("invalid_argument", "load", source)


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_a_source_that_was_only_copied_is_read_at_most_once(store, folder, tmp_path, place):
    expected = save_as(tmp_path / "m", "sharded", layers())
    mega("convert", "m", "m")
    shutil.copytree(tmp_path / "m", folder, copy_function=shutil.copy)
    with published(place, store, folder) as source:
        assert load(source)["tensors"] == expected
        assert place != "hub" or not any(path.endswith(".safetensors") for path in store.asked_for)
        with_source = load(source)
        assert with_source["tensors"] == expected and not warnings(with_source)
        assert place == "disk" or all("safetensors" not in name for name in tree(prefetch(source)))
        for path in folder.glob("*.safetensors*"):
            path.unlink()
        load(source)
        without = load(source)
        assert without["tensors"] == expected
        assert with_source["stats"]["requests"] == without["stats"]["requests"]
        assert with_source["stats"]["disk_reads"]["bytes"] == without["stats"]["disk_reads"]["bytes"]


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [8, 2048, 5000])
@pytest.mark.parametrize("tool", ["boto3", "push"])
def test_an_uploaded_source_is_judged_without_being_fetched(minio, tmp_path, tool, rows):
    prefix, folder = f"in-place-{tool}-{rows}", tmp_path / "m"

    def upload():
        minio.upload(folder, prefix) if tool == "boto3" else mega("push", folder, f"s3://models/{prefix}")

    expected = save(folder / "model.safetensors", layers(rows=rows))
    size = mega("convert", folder, folder)["bytes"]
    upload()
    loaded = load(f"s3://models/{prefix}")
    assert loaded["tensors"] == expected and not warnings(loaded)
    assert loaded["stats"]["bytes_fetched"] < size + 200_000
    save(folder / "model.safetensors", layers(rows=rows, seed=1))
    upload()
    assert "two sets" in fails("invalid_argument", "load", f"s3://models/{prefix}")


def test_a_manifest_from_before_the_source_changed_does_not_vouch_for_it(minio, tmp_path):
    save(tmp_path / "m/model.safetensors", layers())
    mega("convert", "m", "m")
    mega("push", "m", "s3://models/in-place-overwritten")
    save(tmp_path / "new/model.safetensors", layers(seed=1))
    minio.upload(tmp_path / "new", "in-place-overwritten")
    assert "two sets" in fails("invalid_argument", "load", "s3://models/in-place-overwritten")


def test_other_weights_beside_a_conversion_keep_the_documented_order(folder):
    expected = save(folder / "model.safetensors", layers())
    save(folder / "pytorch_model.bin", layers(seed=1))
    mega("convert", folder, folder)
    for name in ("adapter_model.safetensors", "model.fp16.safetensors", "model.gguf"):
        save(folder / name, layers(seed=2))
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected
    for path in folder.glob("*.safetensors"):
        path.unlink()
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected


def test_a_component_that_is_saved_after_its_conversion_is_named(folder):
    expected = write_pipeline(folder)[""]
    mega("convert", folder, folder)
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected
    save(folder / "vae/diffusion_pytorch_model.safetensors", layers(seed=50))
    for source in (folder, "s3://models/m", folder / "vae"):
        assert "vae" in fails("invalid_argument", "load", source)


def test_a_conversion_without_a_record_is_judged_by_the_times(folder, tmp_path):
    expected = save(tmp_path / "first/model.safetensors", layers())
    mega("convert", "first", folder)
    assert "converted_from" not in (folder / "model.mega.index.json").read_text()
    shutil.copy2(tmp_path / "first/model.safetensors", folder)
    assert load(folder)["tensors"] == expected
    save(folder / "model.safetensors", layers(seed=1))
    for source in (folder, shutil.copytree(folder, tmp_path / "copy")):
        message = fails("invalid_argument", "load", source)
        assert "`model.mega.index.json`" in message and "`model.safetensors`" in message


def test_a_conversion_that_becomes_its_sources_rival_says_so(folder):
    expected = save(folder / "model.safetensors", layers())
    done = mega("convert", folder, folder, "--format", "safetensors", "--shard-size", "9kB")
    assert "refuses to choose" in done["stderr"] and "two sets" in fails("invalid_argument", "load", folder)
    (folder / "model.safetensors").unlink()
    assert load(folder)["tensors"] == expected


def test_a_conversion_that_its_own_source_hides_says_so(folder):
    write_as("mega", folder, layers())
    assert "still takes the source" in mega("convert", folder, folder, "--format", "safetensors")["stderr"]


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "model.mega.index.json"])
def test_a_converted_model_is_not_hidden_by_one_that_was_there(folder, out, index):
    save(folder / "model.pt", layers())
    save_sharded(out, layers(seed=1), "old-{}." + index.split(".")[1], index)
    before = tree(out)
    fails("conflict", "convert", folder, out, "--format", "safetensors")
    assert tree(out) == before


@pytest.mark.parametrize(
    ("damaged", "target"), [("tensor checksum", "compressed"), ("payload hash", "safetensors"), ("archive", "mega")]
)
def test_a_damaged_source_leaves_no_model_and_keeps_an_earlier_one(folder, out, tmp_path, damaged, target):
    tensors = layers(2) | {"last": noise(1_500_000, seed=9)}
    earlier = save(tmp_path / "earlier.safetensors", layers(seed=1))
    path = folder / ("model.pt" if damaged == "archive" else "model.mega")
    save(path, tensors)
    if damaged != "archive":
        checksum, payload = ("sha256", None) if damaged == "tensor checksum" else (None, "sha256")
        write_mega(path, [stored(*item, checksum=checksum) for item in tensors.items()], payload_hash=payload)
    flip_inside(path, raw(tensors["last"])[-64:])
    arguments = [out, "--shard-size", "9kB", *TARGETS[target]]
    fails("corrupt", "convert", folder, *arguments, MEGA_MEMORY_BUDGET="8MiB")
    assert not [path for path in out.rglob("*") if path.stat().st_size > 4096]
    fails("not_found", "load", out)
    mega("convert", tmp_path / "earlier.safetensors", *arguments)
    fails("corrupt", "convert", "s3://models/m", *arguments)
    assert load(out)["tensors"] == earlier


def test_a_killed_conversion_leaves_no_model_and_needs_no_clean_up(store, model, out, tmp_path):
    def kill(handler):
        if handler.asked.is_bulk and model.shard(3).name in handler.path:
            process.kill()

    store.script = kill
    store.set(latency_ms=5)
    process = start("convert", model.url, out, "--shard-size", "5MB", MEGA_MEMORY_BUDGET="8MiB")
    assert finish(process).returncode == -9
    store.script = None
    fails("not_found", "load", out)
    for place in (out, tmp_path / "clean"):
        mega("convert", model.url, place)
    assert load(out)["tensors"] == model.digests
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "clean"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["out", "--format", "gguf"],
        ["out", "--shard-size", "0"],
        ["out", "--shard-size", "large"],
        ["out", "--format", "safetensors", "--compress"],
        ["s3://models/out"],
    ],
    ids=" ".join,
)
def test_wrong_usage_writes_nothing(tmp_path, arguments):
    fails("invalid_argument", "convert", FIXTURES / "mega/single", *arguments)
    assert os.listdir(tmp_path) == ["home"]


def test_a_conversion_removes_nothing_that_it_does_not_replace(folder, out):
    write_as("safetensors", folder, layers())
    out.mkdir(parents=True)
    (out / "config.json").write_bytes((folder / "config.json").read_bytes())
    first = mega("convert", folder, out, "--format", "safetensors", "--shard-size", "1")["shards"][0]
    before = contents(out)
    mega("convert", first, out)
    assert contents(out).items() > before.items()
    (folder / "config.json").unlink()
    mega("convert", folder, out)
    assert (out / "config.json").exists()


def test_a_conversion_in_place_that_an_older_model_would_hide_is_refused(folder):
    save_sharded(folder, layers(), "old-{}.safetensors", "model.safetensors.index.json")
    save(folder / "new.pt", layers(seed=1))
    assert "other weights" in fails("conflict", "convert", folder / "new.pt", folder, "--format", "safetensors")
