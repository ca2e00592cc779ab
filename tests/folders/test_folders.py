"""Which files a folder hands over: all that the model may need, in whatever format, and the rest is named."""

import random
import shutil
from pathlib import Path

import mega_loader
import pytest
import torch
import torch.distributed.checkpoint
from servers.stores import published
from support.command import fails, listed, load, mega, prefetch, run, warnings
from support.folders import FOLDERS, QUANTS, SHARDS, everything, index, is_named, write_files, write_folder
from support.models import LFS_POINTER, flip_byte
from support.writers import write_pipeline

URL = "s3://models/m"
WHOLE = ["extra-head", "speaker", "two-heads", "second-tokenizer", "ranks", "other-runtime", "onnx-only"]
WHOLE += ["absent-tensor"]
MODEL = {"config.json": "{}", "model.safetensors": ["a"]}


def handed(source, *arguments, **env):
    """The files of a prefetched folder, and what it is said to lack."""
    model = mega("prefetch", source, *arguments, **env)["models"][0]
    return everything(Path(model["path"])), model["left_out"]


def without(files, left_out):
    return {name: data for name, data in files.items() if not is_named(name, left_out)}


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["s3", "hub", "disk"])
@pytest.mark.parametrize("layout", WHOLE)
def test_a_folder_is_handed_over_whole_cold_warm_and_offline(store, folder, layout, place):
    expected = everything(write_folder(folder, layout))
    with published(place, store, folder) as source:
        assert handed(source) == (expected, [])
        store.reset()
        assert handed(source) == handed(source, MEGA_OFFLINE=1) == (expected, [])
        assert handed(source, "--to", "copy") == (expected, [])
        assert not store.asked_for


@pytest.mark.sampled
@pytest.mark.parametrize("layout", WHOLE)
def test_such_a_folder_is_pushed_checked_and_served_over_plain_http(site, store, folder, layout, tmp_path):
    local = write_folder(tmp_path / "local", layout)
    write_files(local, {"README.md": "<h1>A model</h1>"})
    expected = everything(local)
    mega("push", local, site.source, **site.env)
    assert handed(site.source, **site.env) == (expected, [])
    assert set(mega("verify", site.source, **site.env)["files"]) == expected.keys()

    shutil.copytree(local, folder)
    assert set(mega("manifest", folder)["files"]) == expected.keys()
    assert handed(f"{store.url}/models/m/") == (expected, [])
    largest = max(expected, key=lambda name: len(expected[name]))
    flip_byte(folder / largest, len(expected[largest]) - 3)
    assert largest in fails("corrupt", "verify", folder)


def test_a_converted_folder_keeps_its_config_over_plain_http(store, folder, tmp_path):
    """Its manifest lists only the weights."""
    write_files(tmp_path / "local", MODEL)
    mega("convert", tmp_path / "local", folder, "--format", "safetensors")
    files, left_out = handed(f"{store.url}/models/m/")
    assert (sorted(files), left_out) == (sorted(MODEL), [])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("layout", "kind", "words"),
    [
        ("ranks", "invalid_format", "is in both"),
        ("other-runtime", "invalid_format", "is not a safetensors, MEGA, GGUF or PyTorch file"),
        ("onnx-only", "unsupported", "ONNX"),
        ("absent-tensor", "invalid_format", "`mtp.fc`"),
    ],
)
def test_a_load_says_what_it_cannot_read_and_leaves_the_folder_cached(store, folder, layout, kind, words):
    expected = everything(write_folder(folder, layout))
    prefetch(URL)
    assert words in fails(kind, "load", URL) and words in fails(kind, "load", folder)
    assert handed(URL, MEGA_OFFLINE=1) == (expected, [])
    store.set(down=True)
    fallen_back = mega("prefetch", URL)["models"][0]
    assert fallen_back["stale"] and everything(Path(fallen_back["path"])) == expected


def test_a_foreign_file_can_be_named(folder):
    expected = everything(write_folder(folder, "onnx-only"))
    assert handed(f"{URL}/model.onnx") == ({"model.onnx": expected["model.onnx"]}, [])
    assert "ONNX" in fails("unsupported", "load", f"{URL}/model.onnx")
    assert run("run", URL, "--", "echo", "{file}").stdout.endswith("/model.onnx\n")


def test_one_quantisation_comes_with_its_projector(folder):
    files = everything(write_folder(folder, "projector"))
    assert handed(URL, "--variant", "Q8_0") == (without(files, ["m-Q4_K_M.gguf"]), ["m-Q4_K_M.gguf"])
    message = fails("invalid_argument", "prefetch", URL)
    assert all(name in message for name in QUANTS) and "mmproj" not in message
    assert handed(URL, "--all") == (files, [])


def test_a_draft_head_is_never_taken_for_the_model(folder):
    files = everything(write_folder(folder, "draft-head"))
    for command in ("load", "prefetch"):
        message = fails("not_found", command, URL, "--variant", "Q4_0")
        assert all(f"`{name}`" in message for name in QUANTS)
    assert load(URL, "--variant", "Q8_0")["tensors"] == load(folder / "m-Q8_0.gguf")["tensors"]
    assert handed(URL, "--variant", "Q8_0") == (without(files, ["m-Q4_K_M.gguf"]), ["m-Q4_K_M.gguf"])


def test_a_stale_index_is_named_with_the_set_that_is_there(folder):
    write_folder(folder, "stale-index")
    for command in ("load", "prefetch"):
        message = fails("not_found", command, URL)
        assert "`model.safetensors.index.json`" in message and "stale" in message and min(SHARDS) in message


def test_a_file_that_was_saved_over_a_set_comes_without_the_old_index(folder):
    files = everything(write_folder(folder, "saved-over"))
    assert load(URL)["tensors"].keys() == {"a", "b"}
    assert handed(URL) == (without(files, index(SHARDS)), list(index(SHARDS)))


def test_a_distributed_checkpoint_is_a_folder_and_no_model(site, tmp_path):
    state = {"w": torch.arange(12.0), "b": torch.ones(3)}
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path / "saved")
    mega("push", tmp_path / "saved", site.source)
    restored = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.load(restored, checkpoint_id=prefetch(site.source))
    torch.testing.assert_close(restored, state)
    for source in (site.source, tmp_path / "saved/__0_0.distcp"):
        with pytest.raises(mega_loader.UnsupportedError, match=r"torch\.distributed\.checkpoint"):
            mega_loader.load_state_dict(source)


TAKEN = [
    "LICENSE",
    "README.md",
    "adapter_model.safetensors",
    "campplus.onnx",
    "empty",
    "lora/adapter_model.bin",
    "mmproj-F16.gguf",
    "model.mtp.safetensors",
    "optimizer.py",
    "a b/é/ü #?%.npy",
    "scheduler/scheduler_config.json",
    "tokenizer.pkl",
]
LEFT_OUT = [
    ".git/",
    ".gitattributes",
    "Llama-Q4_K_M.gguf",
    "Q8_0/",
    "checkpoint-500/",
    "consolidated.00.pth",
    "events.out.tfevents.1.host",
    "flax_model.msgpack",
    "lora/optimizer.pt",
    "model.fp16.safetensors",
    "model.onnx",
    "model.onnx_data",
    "model_quantized.onnx",
    "onnx/",
    "optimizer.pt",
    "original/",
    "pytorch_model-00001-of-00001.bin",
    "pytorch_model.bin.index.json",
    "rng_state_0.pth",
    "runs/",
    "tf_model.h5",
    "train.log",
    "trainer_state.json",
    "training_args.bin",
]


@pytest.fixture
def crowded(folder):
    others = {name + "model.bin" * name.endswith("/"): name for name in TAKEN + LEFT_OUT}
    weights = {name: ["x"] for name in others if name.endswith((".safetensors", ".gguf"))}
    return everything(write_files(folder, others | weights | MODEL | {"empty": ""}))


@pytest.mark.parametrize("place", ["s3", "hub"])
def test_copies_leftovers_and_hidden_files_are_named_and_never_asked_for(store, folder, crowded, place):
    with published(place, store, folder) as source:
        done = mega("prefetch", source)
        assert done["models"][0]["left_out"] == LEFT_OUT
        assert everything(Path(done["models"][0]["path"])) == without(crowded, LEFT_OUT)
        assert not any(is_named(path.removeprefix("/models/m/"), LEFT_OUT) for path in store.asked_for)
        [line] = [line for line in done["stderr"].splitlines() if "left out" in line]
        assert "`.git/`" in line and f"{len(LEFT_OUT) - 8} more" in line and not warnings(done)
        assert handed(source, MEGA_OFFLINE=1)[1] == LEFT_OUT
        assert handed(source, "--all") == (crowded, [])


def test_patterns_override_the_rule(folder, crowded):
    def only(*names):
        return {name: crowded[name] for name in names}

    files, left_out = handed(URL, "--files", "onnx/*", "--files", "config.json")
    assert files == only("onnx/model.bin", "config.json") and set(left_out) == crowded.keys() - files.keys()
    files, left_out = handed(URL, "--exclude-files", "*.md", "--exclude-files", "lora/*")
    assert files == without(crowded, [*LEFT_OUT, "README.md", "lora/"]) == without(crowded, left_out)
    assert handed(URL, "--all", "--exclude-files", ".*")[0] == without(crowded, [".git/", ".gitattributes"])
    assert "lora/adapter_model.bin" not in handed(URL, "--exclude-files", "lora")[0]
    assert "whole path" in fails("not_found", "prefetch", URL, "--files", "nothing*")
    assert run("run", URL, "--files", "LICENSE", "--", "ls", "{}").stdout == "LICENSE\n"


def test_offline_a_choice_is_served_only_by_one_that_has_its_files(folder, crowded):
    narrow = handed(URL, "--exclude-files", "tokenizer*")
    fails("not_found", "prefetch", URL, "--files", "nothing*")
    assert handed(URL, "--exclude-files", "tokenizer*", MEGA_OFFLINE=1) == narrow
    assert load(URL, MEGA_OFFLINE=1)["tensors"].keys() == {"a"}
    assert "--exclude-files" in fails("offline", "prefetch", URL, MEGA_OFFLINE=1)
    prefetch(URL, "--all")
    assert handed(URL, MEGA_OFFLINE=1) == (crowded, [])


def test_loads_and_config_calls_fetch_only_what_they_read(store, folder):
    write_files(folder, FOLDERS["extra-head"] | FOLDERS["speaker"] | {"config.json": "{}", "second/vocab.txt": "a"})

    class Config:
        @classmethod
        def from_pretrained(cls, path, **_):
            return set(everything(Path(path)))

    scheduler = type("SchedulerMixin", (Config,), {})
    assert mega_loader.from_pretrained(scheduler, URL) == {"config.json", "second/vocab.txt"}
    assert not any(path.endswith((".safetensors", ".pt")) for path in store.asked_for)
    store.reset()
    load(URL)
    assert {Path(path).name for path in store.asked_for} == SHARDS.keys()
    prefetch(URL)
    load(URL)
    assert len(listed()) == 1


def test_a_companion_may_have_any_size(folder):
    write_files(folder, MODEL | {"table.json": bytes(65 << 20)})
    assert (prefetch(URL) / "table.json").stat().st_size == 65 << 20


def test_a_pipeline_comes_with_add_ons_and_without_its_all_in_one_file(folder):
    write_pipeline(folder)
    shutil.copy(folder / "vae/diffusion_pytorch_model.safetensors", folder / "flux1-dev.safetensors")
    write_files(folder, {"style-lora.safetensors": ["a"], "vae/model.onnx": "x", "prompts/a.txt": "a"})
    files, left_out = handed(URL)
    assert {name for name in left_out if "fp16" not in name} == {"flux1-dev.safetensors", "vae/model.onnx"}
    assert files == without(everything(folder), left_out)


def test_sets_that_are_parts_of_one_model_all_come(folder):
    expected = everything(write_files(folder, {"encoder.pt": ["a"], "decoder.pt": ["a"], "config.yaml": "a: 1"}))
    assert handed(URL) == (expected, [])
    fails("invalid_argument", "load", URL)


def test_a_prefix_of_other_models_is_an_error_that_lists_them(store, folder):
    for name in ("llama", "org/mistral"):
        write_files(folder / name, MODEL)
    write_files(folder, {"README.md": "our models", "notes.txt": "a"})
    for source in (URL, folder):
        for command in ("prefetch", "manifest"):
            message = fails("not_found", command, source)
            assert "`llama/`" in message and "`org/`" in message
    assert "`m/`" in fails("not_found", "prefetch", "s3://models")
    assert all(Path(path).name.startswith("mega.") for path in store.asked_for)
    assert handed(URL, "--all") == (everything(folder), [])
    assert "there is nothing at" in fails("not_found", "prefetch", "s3://models/typo")


@pytest.mark.parametrize("files", [{"config.json": "{}", "tokenizer.json": "{}"}, {"checkpoint-5/model.bin": "a"}])
def test_a_folder_whose_weights_have_not_come_is_not_handed_over(folder, files):
    write_files(folder, files)
    assert "holds no weights" in fails("not_found", "prefetch", URL)
    assert handed(URL, "--all") == (everything(folder), [])


@pytest.mark.parametrize(
    ("files", "name", "kind"),
    [
        (FOLDERS["ranks"], "model-rank-1-part-0.safetensors", "corrupt"),
        (FOLDERS["extra-head"], "mtp.safetensors", "corrupt"),
        ({"encoder.pt": ["a"], "decoder.pt": ["a"]}, "decoder.pt", "corrupt"),
        (FOLDERS["onnx-only"], "model.onnx_data", "invalid_format"),
        (FOLDERS["other-runtime"], "model.bin", "invalid_format"),
        (FOLDERS["speaker"], "spk_dict.pt", "invalid_format"),
        ({f"x-0000{n}-of-00002.onnx": "x" for n in (1, 2)}, "x-00002-of-00002.onnx", "not_found"),
    ],
)
def test_weights_that_are_provably_not_there_are_an_error(folder, files, name, kind, tmp_path):
    whole, path = everything(write_files(folder, files)), folder / name
    if kind == "not_found":
        path.unlink()
    else:
        path.write_bytes(whole[name][:-40] if kind == "corrupt" else LFS_POINTER)
    assert name in fails(kind, "prefetch", URL) and name in fails(kind, "push", folder, tmp_path / "pushed")
    path.write_bytes(whole[name])
    assert handed(URL, MEGA_SETTLE_TIME=0) == (whole, [])


def test_a_plain_folder_that_is_half_replaced_is_not_taken_for_a_version(folder):
    old = everything(write_folder(folder, "onnx-only"))
    prefetch(URL)
    (folder / "model.onnx").write_text("another graph")
    model = mega("prefetch", URL)["models"][0]
    assert model["stale"] and everything(Path(model["path"])) == old
    (folder / "model.onnx_data").write_text("other numbers")
    assert handed(URL) == (everything(folder), [])


def test_a_folder_gains_the_files_that_it_lacked_without_fetching_its_weights_again(store, folder):
    write_files(folder, {"config.json": "{}", **SHARDS, **index(SHARDS)})
    lacking = everything(prefetch(URL))
    write_files(folder, {"spk_dict.pt": ["voice"], "second/vocab.txt": "a"})
    assert handed(URL, MEGA_OFFLINE=1) == (lacking, [])
    store.reset()
    assert handed(URL) == (everything(folder), [])
    assert store.asked_for == {"/models/m/spk_dict.pt", "/models/m/second/vocab.txt"}


def test_what_no_folder_can_hold_is_named(site, tmp_path):
    site.upload(write_files(tmp_path / "local", MODEL))
    site.put("back\\slash", b"a")
    assert handed(site.source) == (everything(tmp_path / "local"), ["back\\slash"])


def test_links_that_lead_nowhere_or_in_a_circle_are_left_out_of_a_copy(tmp_path):
    local = write_files(tmp_path / "local", MODEL | {"tokenizer/vocab.txt": "a"})
    expected = everything(local) | {"tokenizer_2/vocab.txt": b"a"}
    (local / "tokenizer_2").symlink_to("tokenizer")
    (local / "tokenizer/up").symlink_to("..")
    (local / "dangling").symlink_to("nowhere")
    assert handed(local, "--to", "copy") == (expected, ["dangling", "tokenizer/up/", "tokenizer_2/up/"])


def test_a_named_file_among_strangers_brings_none_of_them(folder, tmp_path):
    write_files(folder, {"mine.safetensors": ["a"], "notes.json": "{}", "holiday.mp4": "x", "taxes/a.json": "{}"})
    mega("convert", f"{URL}/mine.safetensors", tmp_path / "out")
    assert {name for name in everything(tmp_path / "out") if ".mega" not in name} == {"notes.json"}


@pytest.mark.parametrize("patterns", [["--exclude-files", "*.md"], ["--files", "*.safetensors", "--files", "*.json"]])
def test_a_pattern_excuses_only_the_files_that_it_leaves_out(folder, patterns, tmp_path):
    write_files(folder, {"config.json": "{}", "README.md": "a", **SHARDS, **index(SHARDS)})
    fails("not_found", "prefetch", URL, "--variant", "fp16", *patterns)
    (folder / max(SHARDS)).unlink()
    for command in (["prefetch", URL], ["push", folder, tmp_path / "pushed"]):
        assert max(SHARDS) in fails("not_found", *command, *patterns)
        mega(*command, *patterns, "--exclude-files", max(SHARDS))
    fails("offline", "load", URL, MEGA_OFFLINE=1)


def test_excluding_one_format_takes_the_next_and_changes_no_load(folder):
    files = everything(write_files(folder, MODEL | {"pytorch_model.bin": ["b"], "tf_model.h5": "x"}))
    assert handed(URL, "--exclude-files", "*.bin")[0].keys() == MODEL.keys()
    assert handed(URL, "--exclude-files", "*.safetensors")[0] == without(files, ["model.safetensors", "tf_model.h5"])
    assert load(URL, MEGA_OFFLINE=1)["tensors"].keys() == {"a"}


def test_one_choice_of_files_does_not_make_another_old(folder, crowded):
    for arguments in (["--all"], [], ["--files", "config.json"]):
        prefetch(URL, *arguments)
    load(URL)
    assert mega("cache", "prune")["removed"] == []
    assert handed(URL, "--all", MEGA_OFFLINE=1) == (crowded, [])


EXPERTS = {f"{expert}/{name}": it for expert in ("high", "low") for name, it in (SHARDS | index(SHARDS)).items()}


def test_shards_in_subfolders_are_not_mixed_or_incomplete(folder, tmp_path):
    old = everything(write_files(folder, {"config.json": "{}", "vae.pth": ["v"], **EXPERTS}))
    prefetch(URL)
    write_files(folder, {f"high/{min(SHARDS)}": ["a", "newer"]})
    model = mega("prefetch", URL)["models"][0]
    assert model["stale"] and everything(Path(model["path"])) == old
    (folder / "low" / max(SHARDS)).unlink()
    assert max(SHARDS) in fails("not_found", "prefetch", URL, MEGA_SETTLE_TIME=0)
    assert max(SHARDS) in fails("not_found", "push", folder, tmp_path / "pushed")


def test_an_upload_that_brings_its_index_first_leaves_a_warm_node_its_version(folder):
    write_files(folder, SHARDS | index(SHARDS))
    expected = load(URL)["tensors"]
    write_folder(folder, "stale-index")
    loaded = load(URL)
    assert loaded["stale"] and loaded["tensors"] == expected and "under way" in warnings(loaded)[0]
    fails("not_found", "load", URL, MEGA_SETTLE_TIME=0)
    assert load(URL, MEGA_OFFLINE=1)["tensors"] == expected


def test_a_readme_may_change_under_a_manifest_and_a_config_may_not_go(site, tmp_path):
    mega("push", write_files(tmp_path / "local", MODEL | {"README.md": "old", "NOTICE": "a"}), site.source)
    load(site.source)
    site.put("README.md", b"new")
    site.delete("NOTICE")
    files, left_out = handed(site.source)
    assert (files["README.md"], left_out) == (b"new", ["NOTICE"])
    site.delete("config.json")
    assert "the manifest lists it" in fails("not_found", "prefetch", site.source)
    assert load(site.source, MEGA_OFFLINE=1)["tensors"].keys() == {"a"}


@pytest.mark.parametrize(
    ("files", "variant", "left_out"),
    [
        ({"enc.onnx": "a", "enc.int8.onnx": "b", "dec.onnx": "c"}, "int8", ["enc.onnx"]),
        (
            {f"{part}-{q}.gguf": ["a"] for part in ("flux", "t5") for q in ("Q4_0", "Q8_0")},
            "Q4_0",
            ["flux-Q8_0.gguf", "t5-Q8_0.gguf"],
        ),
        (MODEL | {"scaler.pkl": "a", "WavTokenizer-F16.gguf": ["v"], "global_step5/a.pt": "a"}, "", ["global_step5/"]),
        ({"diffusion_pytorch_model.safetensors": ["a"], "pytorch_model.bin": ["b"]}, "", []),
        ({"latest": "global_step5", "global_step5/mp_rank_00_model_states.pt": ["a"]}, "", []),
        ({"context/model.yaml": "a", "weights/__0_0.distcp": "a"}, "", []),
    ],
)
def test_the_parts_of_a_model_come_and_their_other_variants_do_not(folder, files, variant, left_out):
    expected = everything(write_files(folder, files))
    assert handed(URL, "--variant", variant) == (without(expected, left_out), left_out)


def test_an_adapter_does_not_take_the_place_of_its_base(folder):
    write_files(folder, {"pytorch_model.bin": ["a"], "adapter_model.safetensors": ["lora"]})
    assert load(URL)["tensors"].keys() == {"a"} and handed(URL) == (everything(folder), [])


def test_a_manifest_covers_variants_among_which_nothing_chooses(folder):
    assert set(mega("manifest", write_folder(folder, "projector"))["files"]) == everything(folder).keys()


def test_a_copy_follows_no_link_to_what_may_be_private(tmp_path):
    write_files(tmp_path, {"private/id_rsa": "made up", "base/vocab.txt": "a"})
    local = write_files(tmp_path / "local", MODEL)
    for name, target in {"key.txt": "private/id_rsa", "home": "private", "vocab.txt": "base/vocab.txt"}.items():
        (local / name).symlink_to(tmp_path / target)
    files, left_out = handed(local, "--to", "copy")
    assert (files.keys(), left_out) == ({*MODEL, "vocab.txt"}, ["home/", "key.txt"])
    assert {"home/", "key.txt"} <= set(mega("convert", local, "converted")["left_out"])


def test_a_push_excludes_a_folder_and_refuses_to_be_left_without_weights(tmp_path):
    local = write_files(tmp_path / "local", MODEL | {"private/data.csv": "a", "checkpoint-5/model.safetensors": ["a"]})
    for spelling in ("private", "private/", "private/*"):
        mega("push", local, "pushed", "--exclude-files", spelling)
        assert everything(tmp_path / "pushed").keys() == MODEL.keys()
    (local / "model.safetensors").unlink()
    shutil.rmtree(local / "private")
    assert "checkpoint-5/" in fails("not_found", "push", local, "other")


def test_a_component_is_pushed_through_its_pipeline(site, tmp_path):
    write_pipeline(tmp_path / "local")
    mega("push", tmp_path / "local", site.source)
    assert "--files 'vae/*'" in fails("conflict", "push", tmp_path / "local/vae", f"{site.source}vae/", "--force")


STEMS = ["model", "pytorch_model", "head", "voice", "optimizer", "tokenizer", "é ü", "a#b?c%d", ".hidden", "X"]
ENDINGS = ["", ".json", ".txt", ".pt", ".bin", ".onnx", ".safetensors", ".fp16.safetensors", ".npy", ".log", ".md"]
PLACES = ["", "", "", "sub/", "sub/deep/", "onnx/", "original/", "checkpoint-7/", "runs/x/", ".cache/", "1_Pooling/"]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_pushed_comes_back_or_is_named(site, tmp_path, seed):
    chance = random.Random(seed)
    names = {chance.choice(PLACES) + chance.choice(STEMS) + chance.choice(ENDINGS) for _ in range(chance.randrange(30))}
    files = {name: chance.randbytes(chance.choice([0, 1, 150, 5000])) for name in sorted(names)}
    files |= {name: [name] for name in files if name.endswith((".safetensors", ".pt", ".bin"))}
    files |= chance.choice([MODEL, FOLDERS["onnx-only"], FOLDERS["extra-head"], {"weights.xyz": "w"}])
    if "model.safetensors.index.json" in files:
        files.pop("model.safetensors", None)
    expected = everything(write_files(tmp_path / "local", files))

    pushed = mega("push", tmp_path / "local", site.source)
    assert handed(site.source, "--all") == (without(expected, pushed["left_out"]), [])
    mega("push", tmp_path / "local", site.source, "--all")
    assert handed(site.source, "--all") == (expected, [])
    taken, left_out = handed(site.source)
    assert taken == without(expected, left_out)
