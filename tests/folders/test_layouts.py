"""Which files of a folder make up the model: second copies, variants, pipelines and indexes."""

import json
import shutil

import pytest
from servers.stores import published
from support.command import fails, load, mega, prefetch, warnings
from support.models import contents, shard_name, tree, write_model
from support.writers import digests, layers, noise, save, save_sharded, write_as, write_pipeline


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


@pytest.mark.parametrize("place", ["http", "hub"])
def test_an_index_beats_a_consolidated_file(store, folder, place):
    expected = write_model(folder, size=1000)
    save(folder / "consolidated.safetensors", layers())
    with published(place, store, folder) as source:
        loaded = load(source)
        assert loaded["tensors"] == load(prefetch(source))["tensors"] == expected
    assert [route["file"].split("/")[-1] for route in loaded["routes"]] == [shard_name(n) for n in (1, 2, 3)]
    assert not any("consolidated" in path for path in store.asked_for)


# A single file, the shards of the same name, and their index.
TWINS = [
    ("model.safetensors", "model-{}.safetensors", "model.safetensors.index.json"),
    ("model.safetensors", "part{}.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-{}.bin", "pytorch_model.bin.index.json"),
    ("model.mega", "model-{}.mega", "model.mega.index.json"),
    ("model.fp16.safetensors", "model.fp16-{}.safetensors", "model.safetensors.index.fp16.json"),
]


@pytest.mark.parametrize("place", ["disk", "s3", "http"])
@pytest.mark.parametrize(("single", "shard", "index"), TWINS)
def test_a_single_file_beside_a_complete_set_of_its_name_needs_a_choice(store, folder, single, shard, index, place):
    sharded, alone = save_sharded(folder, layers(), shard, index), save(folder / single, layers(seed=1))
    variant = ["--variant", "fp16"] * ("fp16" in single)
    with published(place, store, folder) as source:
        message = fails("invalid_argument", "load", source, *variant)
        assert f"`{single}`" in message and f"`{index}`" in message and "name the file or the index" in message
        assert load(f"{source}/{single}")["tensors"] == alone
        assert load(f"{source}/{index}")["tensors"] == sharded
        for _ in range(2):
            next(folder.glob(shard.format("*-of-*"))).unlink()
            loaded = load(source, *variant)
            assert loaded["tensors"] == alone and index in warnings(loaded)[0]
        assert load(source, *variant)["stats"]["bytes_fetched"] == 0
        assert load(source, *variant, MEGA_OFFLINE=1)["tensors"] == alone


@pytest.mark.parametrize("suffix", ["safetensors", "bin", "mega", "gguf"])
def test_a_numbered_set_without_an_index_is_a_rival_only_when_complete(folder, suffix):
    save_sharded(folder, layers(), f"model-{{}}.{suffix}", "unused")
    alone = save(folder / f"model.{suffix}", layers(seed=1))
    for source in (folder, "s3://models/m"):
        message = fails("invalid_argument", "load", source)
        assert f"`model.{suffix}`" in message and f"`model-00001-of-00002.{suffix}`" in message
    (folder / f"model-00001-of-00002.{suffix}").unlink()
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == alone


def test_an_index_that_lists_the_single_file_is_no_rival(folder):
    expected = save(folder / "model.safetensors", layers()) | save(folder / "head.safetensors", {"head": noise(3)})
    weight_map = dict.fromkeys(layers(), "model.safetensors") | {"head": "head.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected


def test_rivals_in_another_format_or_variant_do_not_matter(folder):
    expected = save_sharded(folder, layers(), *TWINS[0][1:])
    for single, shard, index in (TWINS[2], TWINS[4]):
        save_sharded(folder, layers(seed=1), shard, index)
        save(folder / single, layers(seed=2))
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_a_component_with_two_sets_is_named(store, folder, place):
    expected = write_pipeline(folder)
    save(folder / "transformer/diffusion_pytorch_model.safetensors", layers(seed=50))
    with published(place, store, folder) as source:
        assert "transformer" in fails("invalid_argument", "load", source)
        assert load(source, "--variant", "fp16")["tensors"] == expected["fp16"]


def test_no_command_hands_over_one_of_two_sets(folder, tmp_path):
    single, shard, index = TWINS[0]
    save_sharded(folder, layers(), shard, index)
    load("s3://models/m")
    save(tmp_path / "mine" / single, layers(seed=2))
    assert single in fails("conflict", "prefetch", "s3://models/m", "--to", "mine")
    save(folder / single, layers(seed=1))
    for source in (folder, "s3://models/m"):
        for command, *rest in (["load"], ["inspect"], ["prefetch"], ["prefetch", "--to", "out"], ["convert", "out"]):
            assert "two sets" in fails("invalid_argument", command, source, *rest)
    assert not (tmp_path / "out").exists()
    mega("push", folder, "pushed")
    assert "two sets" in fails("invalid_argument", "load", "pushed")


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
    assert "in both" in fails("invalid_format", "load", model.url, MEGA_SETTLE_TIME=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor_works(model, encoding):
    path = model.folder / "model.safetensors.index.json"
    (model.folder / "sub dir").mkdir()
    model.shard(1).rename(model.folder / "sub dir/é 1.safetensors")
    text = json.dumps(json.loads(path.read_text()), indent=2).replace(shard_name(1), "./sub dir/é 1.safetensors")
    path.write_text(text, encoding, newline="\r\n")
    for source in (model.folder, model.url, prefetch(model.url)):
        assert load(source)["tensors"] == model.digests


def test_formats_are_chosen_in_order_and_the_choice_is_reported(store, folder):
    forms = ["mega", "safetensors", "gguf", "pytorch sharded", "pytorch"]
    names = [write_as(form, folder, layers(seed=seed)) for seed, form in enumerate(forms)]
    # Under the name of the shards, it would be their rival.
    names[-1] = (folder / names[-1]).rename(folder / "weights.bin").name
    for seed, pattern in enumerate(["*.mega*", "*.safetensors", "*.gguf", "pytorch_model[-.]*[0-9x].*", "*.bin"]):
        files = {path.name for path in folder.glob(pattern)}
        assert names[seed] in files
        store.reset()
        loaded = load("s3://models/m")
        assert loaded["tensors"] == load(folder)["tensors"] == digests(layers(seed=seed))
        assert {path.split("/")[-1] for path in store.asked_for} - {"config.json"} == files
        assert {route["file"].split("/")[-1] for route in loaded["routes"]} == {f for f in files if "index" not in f}
        for name in files:
            (folder / name).unlink()


@pytest.mark.parametrize("place", ["disk", "s3", "hub"])
def test_copies_under_original_are_read_only_by_name(store, folder, place):
    expected = save_sharded(folder, layers(), "pytorch_model-{}.bin", "pytorch_model.bin.index.json")
    original = save(folder / "original/consolidated.00.pth", layers(seed=1))
    (folder / "original/params.json").write_text("{}")
    with published(place, store, folder) as source:
        assert load(source)["tensors"] == load(prefetch(source))["tensors"] == expected
        assert not any("original" in request.path for request in store.log)
        assert load(f"{source}/original")["tensors"] == original
    for path in folder.glob("pytorch*"):
        path.unlink()
    with published(place, store, folder) as source:
        fails("not_found", "load", source)


def test_a_folder_of_models_is_no_model(store, folder):
    for name in ("llama", "mistral"):
        write_as("safetensors", folder / name, layers())
    for source in (folder, "s3://models/m", "s3://models"):
        fails("not_found", "load", source)
    assert not store.asked_for


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt", "consolidated.00.pth", "adapter_model.bin"])
def test_a_trainers_other_files_are_not_weights(store, folder, name):
    for other in ("training_args.bin", "optimizer.pt", "optimizer.bin", "scheduler.pt", "rng_state_0.pth", "scaler.pt"):
        save(folder / other, {other: layers()["layers.0.w"]})
    fails("not_found", "load", "s3://models/m")
    expected = save(folder / name, layers())
    assert load("s3://models/m")["tensors"] == load(folder)["tensors"] == expected
    assert contents(prefetch("s3://models/m")).keys() == {name}


@pytest.mark.parametrize("place", ["s3", "http"])
@pytest.mark.parametrize(
    "names",
    [
        ["model.fp16.safetensors"],
        ["pytorch_model.fp16.bin"],
        ["model.fp16-{}.safetensors", "model.safetensors.index.fp16.json"],
        ["pytorch_model.fp16-{}.bin", "pytorch_model.bin.index.fp16.json"],
        ["diffusion_pytorch_model-{}.fp16.safetensors", "diffusion_pytorch_model.safetensors.index.fp16.json"],
        ["diffusion_pytorch_model.fp16-{}.safetensors", "diffusion_pytorch_model.safetensors.fp16.index.json"],
    ],
    ids=lambda names: names[-1],
)
def test_a_variant_is_found_under_each_of_its_names(store, folder, names, place):
    def write(names, tensors):
        return save_sharded(folder, tensors, *names) if names[1:] else save(folder / names[0], tensors)

    half, plain = write(names, layers()), write([name.replace(".fp16", "") for name in names], layers(seed=1))
    with published(place, store, folder) as source:
        if place == "http" and names[-1].endswith("fp16.index.json"):  # Only today's spelling is guessed.
            assert load(f"{source}/{names[-1]}")["tensors"] == half
            return
        assert load(source)["tensors"] == plain and not any("fp16" in path for path in store.asked_for)
        assert load(source, "--variant", "fp16")["tensors"] == half
        assert load(source, MEGA_OFFLINE=1)["tensors"] == plain
        assert load(source, "--variant", "FP16", MEGA_OFFLINE=1)["tensors"] == half
        assert "fp16" in fails("not_found", "inspect", source, "--variant", "bf16") or place == "http"
        assert load(prefetch(source, "--variant", "fp16"), "--variant", "fp16")["tensors"] == half


def test_variants_without_plain_weights_need_a_choice_unless_there_is_one(folder):
    half = save(folder / "model.fp16.safetensors", layers())
    assert load("s3://models/m")["tensors"] == half
    save(folder / "model.bf16.safetensors", layers(seed=1))
    message = fails("invalid_argument", "load", "s3://models/m")
    assert "fp16" in message and "bf16" in message and "--variant" in message


def test_a_variant_is_found_in_a_later_format(folder):
    save(folder / "model.safetensors", layers(seed=1))
    half = save(folder / "pytorch_model.fp16.bin", layers())
    assert load(folder, "--variant", "fp16")["tensors"] == half


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_a_pipeline_gives_one_variant_of_each_component(store, folder, place):
    expected = write_pipeline(folder)
    plain = {name: data for name, data in tree(folder).items() if "fp16" not in name}
    with published(place, store, folder) as source:
        assert load(source)["tensors"] == expected[""] and not any("fp16" in path for path in store.asked_for)
        assert load(source, "--variant", "fp16")["tensors"] == expected["fp16"]
        assert load(source)["stats"]["bytes_fetched"] == 0
        assert load(source, MEGA_OFFLINE=1)["tensors"] == expected[""]
        assert load(source, "--variant", "fp16", MEGA_OFFLINE=1)["tensors"] == expected["fp16"]
        assert load(source, "--include", "vae/*")["tensors"].keys() == {f"vae/{name}" for name in layers()}
        assert load(f"{source}/vae")["tensors"] == digests(layers(seed=2))
        assert "fp16" in fails("not_found", "load", source, "--variant", "int8") or place == "http"
        if place != "disk":
            assert tree(prefetch(source)) == tree(prefetch(source, "--to", "copy")) == plain
            half = prefetch(source, "--variant", "fp16")
            assert load(half, "--variant", "fp16")["tensors"] == load(half)["tensors"] == expected["fp16"]
            assert "vae/diffusion_pytorch_model.safetensors" not in tree(half)


def test_a_pipeline_ignores_its_all_in_one_file_and_folders_that_it_does_not_name(store, folder):
    expected = write_pipeline(folder)
    for name in ("flux1-dev.safetensors", "vae_1_0/diffusion_pytorch_model.safetensors", "original/model.safetensors"):
        save(folder / name, layers(seed=99))
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected[""]


def test_a_pipeline_is_known_by_its_folders_too(folder):
    expected = write_pipeline(folder)
    (folder / "model_index.json").unlink()
    assert load(folder)["tensors"] == load("s3://models/m")["tensors"] == expected[""]
    (folder / "vae/diffusion_pytorch_model.safetensors").rename(folder / "vae/diffusion_pytorch_model.bf16.safetensors")
    message = fails("invalid_argument", "load", "s3://models/m")
    assert "fp16" in message and "bf16" in message


def test_a_changed_component_is_noticed_and_alone_is_fetched(store, folder):
    expected = write_pipeline(folder)[""]
    load("s3://models/m")
    changed = save(folder / "text_encoder/model.safetensors", layers(seed=50))
    store.reset()
    assert load("s3://models/m", MEGA_SETTLE_TIME=0)["tensors"] == expected | {
        f"text_encoder/{k}": v for k, v in changed.items()
    }
    assert store.asked_for == {"/models/m/text_encoder/model.safetensors"}


def test_a_component_that_lacks_a_shard_is_named(folder):
    write_pipeline(folder)
    (folder / "transformer/diffusion_pytorch_model-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002" in fails("not_found", "load", "s3://models/m")


def as_an_editor_saves(path, old="", new=""):
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2).replace(old, new), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("place", ["s3", "http", "hub"])
def test_a_pipeline_saved_by_an_editor_works(store, folder, place):
    expected = {name.replace("vae/", "vaé 2/"): digest for name, digest in write_pipeline(folder)[""].items()}
    (folder / "vae").rename(folder / "vaé 2")
    for path in folder.rglob("*.json"):
        as_an_editor_saves(path, '"vae"', '"vaé 2"')
    with published(place, store, folder) as source:
        assert load(source)["tensors"] == load(prefetch(source))["tensors"] == expected


@pytest.mark.parametrize("form", ["mega", "pytorch sharded"])
def test_other_indexes_saved_by_an_editor_work(folder, form):
    index = folder / write_as(form, folder, layers())
    (shard,) = folder.glob("*-00001-*")
    shard.rename(folder / f"modèle 日本{shard.suffix}")
    as_an_editor_saves(index, shard.name, f"modèle 日本{shard.suffix}")
    as_an_editor_saves(folder / "config.json", "llama", "lämä")
    mega("convert", "s3://models/m", "out")
    for source in (folder, "s3://models/m", prefetch("s3://models/m"), "out"):
        assert load(source)["tensors"] == digests(layers())


@pytest.mark.parametrize("index", ["model.safetensors", "pytorch_model.bin", "model.mega"])
def test_an_index_cannot_name_a_shard_outside_its_folder(store, folder, index):
    outside = folder.with_name(f"outside-{index}")
    save(outside, layers())
    (folder / "a").mkdir(parents=True)
    for way in ("../", "a/../../", f"{folder.parent}/", "..\\", "C:\\", f"{store.url}/models/"):
        name = way + outside.name
        shards = {"shards": {name: name}} if index == "model.mega" else {}
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(layers(), name), **shards}))
        for source in (folder, "s3://models/m"):
            assert f"{index}.index.json" in fails("invalid_format", "load", source)
    assert not any("outside" in path for path in store.asked_for)


@pytest.mark.parametrize("name", ["..", "../other", "{absolute}"])
def test_a_pipeline_cannot_name_a_component_outside_its_folder(store, folder, name):
    for outside in (folder.parent, folder.with_name("other")):
        save(outside / "model.safetensors", layers())
    write_pipeline(folder)
    index = {"vae": ["diffusers", "Class"], name.format(absolute=outside): ["diffusers", "Class"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    for source in (folder, "s3://models/m", f"{store.url}/models/m/"):
        assert "model_index.json" in fails("invalid_format", "load", source)
    assert all(path.startswith("/models/m/") and ".." not in path for path in store.asked_for)


@pytest.mark.parametrize("form", ["mega", "gguf split", "pytorch sharded", "pipeline"])
def test_a_hub_cache_snapshot_of_links_works(tmp_path, form):
    snapshot, blobs = tmp_path / "snapshots/abc", tmp_path / "blobs"
    name = "" if form == "pipeline" else write_as(form, snapshot, layers())
    expected = digests(layers()) if name else write_pipeline(snapshot)[""]
    blobs.mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(blobs / f"{number:040x}"))
    if not name:
        (snapshot / "vae").symlink_to((snapshot / "vae").rename(tmp_path / "elsewhere"))
    (tmp_path / "latest").symlink_to(snapshot)
    for source in (snapshot, snapshot / name, tmp_path / "latest"):
        assert load(source)["tensors"] == expected


def test_a_pipeline_that_lacks_a_whole_model_is_refused(folder):
    write_pipeline(folder)
    shutil.rmtree(folder / "safety_checker")
    assert "safety_checker" in load(folder)["stderr"]
    shutil.rmtree(folder / "vae")
    assert "`vae/`" in fails("not_found", "load", "s3://models/m")


def test_the_modules_of_a_sentence_transformer_come_along_whole(folder):
    expected = save(folder / "model.safetensors", layers())
    for name in ("1_Pooling", "2_Dense"):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text("{}")
    save(folder / "2_Dense/model.safetensors", layers(seed=1))
    assert load("s3://models/m")["tensors"] == expected
    assert tree(prefetch("s3://models/m")) == tree(folder)
