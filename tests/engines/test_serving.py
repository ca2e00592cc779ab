"""What the plug-ins for vLLM and SGLang do without an engine. scripts/test-vllm and scripts/test-sglang do the rest."""

import json
import os
import shutil
import struct
import types
from pathlib import Path

import mega_loader
import pytest
import safetensors.torch
import torch
from mega_loader._engines import serving
from mega_loader._engines.lora import Adapters
from mega_loader._engines.outline import Origin, Outline
from mega_loader._engines.reload import check_can_replace
from mega_loader._engines.serving import Options, other_stages_layers
from mega_loader._engines.vllm_arguments import OUR_KEYS, rewrite_arguments
from support.command import listed, wait_until
from support.llamas import write_lora

URL = "s3://models/m/"
CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "rope_theta": 500.0}


@pytest.fixture
def options(tmp_path):
    yield lambda **extra: Options(extra, OUR_KEYS, str(tmp_path / "engine"), None)
    serving.open_outlines.clear()


def write(folder, seed=0, config=CONFIG, file="model.safetensors", **shapes):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    tensors = {name: torch.randn(shape) for name, shape in ({"a": [2, 3], "b": [4]} | shapes).items() if shape}
    (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def assert_streams(outline, expected, pattern="*.safetensors"):
    files = map(str, Path(outline.path).glob(pattern))
    torch.testing.assert_close(dict(outline.tensors(files, lambda name: True)), expected, rtol=0, atol=0)


def header_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])


def arguments(model, **given):
    """The fields of vLLM's `EngineArgs` that are read."""
    unset = "hf_token revision tokenizer tokenizer_revision hf_config_path served_model_name speculative_config"
    unset += " ignore_patterns distributed_executor_backend data_parallel_backend data_parallel_size_local"
    unset += " enable_ep_weight_filter mm_encoder_only"
    fields = dict.fromkeys(unset.split()) | dict.fromkeys(["nnodes", "pipeline_parallel_size", "data_parallel_size"], 1)
    return types.SimpleNamespace(**(fields | {"model": model, "config_format": "auto"} | given))


def test_an_outline_has_the_headers_and_all_other_files_but_no_weights(store, model, options):
    (model.folder / "2_Dense").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(2)}, model.folder / "2_Dense/model.safetensors")
    outline = options().pin(Origin(model.url))
    folder = Path(outline.path)
    assert store.moved < model.size / 10
    assert folder.name == "llama" and listed()[0]["in_use"]
    assert sorted(os.listdir(folder)) == sorted(os.listdir(model.folder))
    for name in ("config.json", "2_Dense/model.safetensors"):
        assert (folder / name).read_bytes() == (model.folder / name).read_bytes()
    real = header_of(model.shard(2))
    del real["__metadata__"]
    assert header_of(folder / model.shard(2).name) == real
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(folder / model.shard(2).name)

    assert_streams(outline, safetensors.torch.load_file(model.shard(2)), model.shard(2).name)
    assert store.moved < model.size / 2
    assert_streams(outline, {"weight": torch.ones(2)}, "2_Dense/*")


@pytest.mark.parametrize("format", ["mega", "bin"])
def test_other_formats_are_shown_as_safetensors(folder, tmp_path, options, format):
    if format == "bin":
        tensors = write(folder, file="pytorch_model.bin")
    else:
        tensors = write(tmp_path / "plain")
        mega_loader.convert_model(tmp_path / "plain", folder, format="mega")
        assert_streams(options().pin(Origin(str(folder))), tensors)
    outline = options().pin(Origin(URL))
    [stub] = Path(outline.path).glob("*.safetensors")
    assert header_of(stub)["a"]["shape"] == [2, 3]
    assert_streams(outline, tensors)


def test_a_pipelines_components_keep_their_folders(folder, options):
    tensors = write(folder, file="transformer/diffusion_pytorch_model.safetensors")
    write(folder, 1, file="vae/diffusion_pytorch_model.safetensors")
    for name in ("model_index.json", "transformer/config.json"):
        (folder / name).write_text("{}")
    outline = options().pin(Origin(URL))
    assert Path(outline.path, "transformer/config.json").read_text() == "{}"
    assert_streams(outline, tensors, "transformer/*.safetensors")


def test_a_local_folder_is_its_own_outline(tmp_path, options):
    tensors = write(tmp_path / "m")
    outline = options().pin(Origin(str(tmp_path / "m")))
    assert outline.path == str(tmp_path / "m") and outline.origin.version is None
    assert_streams(outline, tensors)


def test_another_process_gets_the_pinned_version_under_the_same_path(folder, options):
    first = write(folder)
    frontend = options()
    path = frontend.pin(Origin(URL)).path
    assert options().pin(Origin(URL)).path == path
    mega_loader.prefetch(URL)
    second = write(folder, seed=1)
    shutil.rmtree(path)
    worker = options(**json.loads(json.dumps(frontend.extra)))
    assert worker.outline(path).path == worker.pin(Origin(URL)).path == path
    assert_streams(worker.outline(path), first)
    latest = options().pin(Origin(URL))
    assert latest.path != path
    assert_streams(latest, second)


def test_a_version_that_is_gone_is_an_error_rather_than_a_mix(store, model, publish, options):
    frontend = options()
    path = frontend.pin(Origin(model.url)).path
    publish("llama", shards=3)
    with pytest.raises(mega_loader.NotFoundError, match=frontend.pins[path].version):
        options(**frontend.extra).outline(path)


@pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")
@pytest.mark.parametrize("limit", [0, "5MB"])
def test_a_model_that_the_cache_has_no_room_for_is_streamed(model, options, limit):
    outline = options(cache_limit=limit).pin(Origin(model.url))
    assert_streams(outline, dict(mega_loader.load_state_dict(model.folder)))


@pytest.mark.parametrize("has_manifest", [False, True])
def test_mistrals_layout_is_taken_only_with_its_config(folder, options, has_manifest):
    theirs, mistrals = write(folder), write(folder, 1, file="consolidated.safetensors")
    origin = Origin(URL, prefers_consolidated=True)
    assert_streams(options().pin(origin), theirs)
    (folder / "params.json").write_text("{}")
    if has_manifest:
        mega_loader.push(shutil.move(folder, "upload"), folder)
    frontend = options()
    outline = frontend.pin(origin)
    assert sorted(os.listdir(outline.path)) == ["config.json", "consolidated.safetensors", "params.json"]
    assert_streams(options(**frontend.extra).outline(outline.path), mistrals)
    assert_streams(options().pin(Origin(URL)), theirs)


def test_outlines_that_nobody_uses_are_removed_after_a_day(store, options):
    outlines = {}
    for name in ("used", "recent", "old"):
        write(store.root / "models" / name)
        outlines[name] = options().pin(Origin(f"s3://models/{name}/"))
    paths = {name: Path(outline.path) for name, outline in outlines.items()}
    del outlines["recent"], outlines["old"]
    for name in ("used", "old"):
        os.utime(paths[name].parent / "lock", (0, 0))
    options().pin(Origin("s3://models/recent/"))
    assert {name for name, path in paths.items() if path.parent.exists()} == {"used", "recent"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": None}, "it lacks `b`"),
        ({"c": [1]}, "it adds `c`"),
        ({"a": [3, 2]}, r"`a` is F32 \[3, 2\], not F32 \[2, 3\]"),
        ({"config": CONFIG | {"rope_theta": 7.0}}, "rope_theta` 7.0, not 500.0"),
        ({"config": CONFIG | {"sliding_window": 8}}, "`sliding_window` 8, not None"),
    ],
)
def test_a_reload_must_fit(tmp_path, options, changes, message):
    write(tmp_path / "served")
    write(tmp_path / "new", **changes)
    served, new = (options().pin(Origin(str(tmp_path / name))) for name in ("served", "new"))
    with pytest.raises(mega_loader.InvalidArgumentError, match=message):
        check_can_replace(served, new)


def test_a_config_that_another_release_has_saved_fits(tmp_path, options):
    write(tmp_path / "served")
    config = {name: value for name, value in CONFIG.items() if name != "rope_theta"}
    config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "use_cache": False, "mlp_bias": False}
    write(tmp_path / "new", 1, config)
    served, new = (options().pin(Origin(str(tmp_path / name))) for name in ("served", "new"))
    assert served.config != new.config
    check_can_replace(served, new)


def test_the_arguments_get_local_paths_and_the_download_starts(store, model, folder, options):
    draft = write(folder)
    args = arguments(model.url, tokenizer=URL, speculative_config={"model": URL, "num_speculative_tokens": 2})
    frontend = options()
    outlines = rewrite_arguments(args, frontend)
    assert args.served_model_name == model.url
    assert [args.model, args.speculative_config["model"]] == list(frontend.pins) == [each.path for each in outlines]
    assert json.loads(Path(args.tokenizer, "config.json").read_text()) == CONFIG
    wait_until(lambda: store.moved >= model.size and all(row["cached"] == row["size"] for row in listed()))
    store.reset()
    assert_streams(frontend.outline(args.speculative_config["model"]), draft)
    assert_streams(frontend.outline(args.model), dict(mega_loader.load_state_dict(model.folder)))
    assert not store.moved


@pytest.mark.parametrize(("nnodes", "downloads"), [(1, 1), (2, 0)])
def test_a_pipeline_over_several_nodes_fetches_nothing_ahead(folder, options, monkeypatch, nnodes, downloads):
    write(folder)
    started = []
    monkeypatch.setattr(Outline, "start_download", lambda outline: started.append(outline))
    rewrite_arguments(arguments(URL, pipeline_parallel_size=2, nnodes=nnodes), options())
    assert len(started) == downloads


def test_a_config_folder_gets_the_headers_of_its_source(folder, tmp_path, options):
    tensors = write(folder)
    write(tmp_path / "mine", 1, {"mine": True}, "model-old.safetensors", stray=[1])
    args = arguments(str(tmp_path / "mine"))
    [outline] = rewrite_arguments(args, options(source=URL))
    assert args.served_model_name == str(tmp_path / "mine") and outline.config == {"mine": True}
    assert_streams(outline, tensors)


def test_a_urls_secret_is_not_in_the_models_name_or_its_outline(store, folder, options):
    write(folder)
    args = arguments(f"{store.url}/models/m/?token=hunter2")
    rewrite_arguments(args, options())
    assert args.served_model_name == f"{store.url}/models/m/" and "hunter2" not in args.model
    assert all(b"hunter2" not in path.read_bytes() for path in Path(args.model).iterdir())


def test_what_cannot_be_honoured_is_refused(folder, options):
    write(folder)
    with pytest.raises(mega_loader.InvalidArgumentError, match=r"rules out `model\.safetensors`"):
        rewrite_arguments(arguments(URL, ignore_patterns=["*.safetensors"]), options())
    with pytest.raises(mega_loader.InvalidArgumentError, match="sauce"):
        options(sauce=URL)


def test_the_download_folder_is_the_cache_unless_mega_has_its_own(tmp_path, monkeypatch):
    assert "cache_dir" not in Options({}, (), "engine", "/downloads").reading.settings
    monkeypatch.delenv("MEGA_CACHE_DIR")
    assert Options({}, (), "engine", "/downloads").reading.settings == {"cache_dir": "/downloads/mega"}
    assert Options({"cache_dir": "/mine"}, (), "engine", "/downloads").reading.settings == {"cache_dir": "/mine"}


def test_only_numbered_layers_are_left_to_other_stages():
    model = torch.nn.Module()
    model.embed_tokens = torch.nn.Identity()
    model.layers = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Identity()])
    assert other_stages_layers(model, torch.nn.Identity) == ("layers.1.",)


def test_an_adapter_is_found_only_in_its_folder(store, options):
    for name in ("adapters/team/sql", "private"):
        write_lora(store.root / "models" / name, 4)
    adapters = Adapters(options().reading, "s3://models/adapters/")
    first = adapters.find("team/sql")
    assert sorted(os.listdir(first)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert listed()[0]["in_use"] and adapters.find("other") is None
    write_lora(store.root / "models/adapters/team/sql", 4, seed=1)
    assert adapters.find("team/sql") != first
    store.reset()
    assert [adapters.find(name) for name in ("../private", "/private", "s3://models/private/", "")] == [None] * 4
    assert not store.log
