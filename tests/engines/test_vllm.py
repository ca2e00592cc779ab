"""The plug-in, in the real vLLM. Run by scripts/test-vllm.

vLLM's own wheel has kernels only for GPUs. So its command line is parsed, and its model is built and loaded on the CPU,
but the engine is not started. test_vllm_engine.py does that, with an older build.
"""

import gc
import json
import os
import shutil
import types

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import huggingface_hub
import mega_loader
import pytest
import safetensors.torch
import torch
from mega_loader._engines import serving, vllm_hooks
from servers.stores import published
from support.command import listed, run, wait_for_seals, wait_until
from support.llamas import edit_config, write_llama
from support.models import cached_files, flip_inside
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore

URL = "s3://models/llama/"


@pytest.fixture(scope="module", autouse=True)
def _one_rank_without_kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(folder))
        # The first demands the CPU's kernels, and the second repacks the weights for them.
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        patch.setattr(model_loader.base_loader, "process_weights_after_loading", lambda *_: None)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
            distributed.initialize_model_parallel()
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def _a_new_process():
    yield
    serving.open_outlines.clear()


@pytest.fixture
def llama(store):
    write_llama(store.root / "models/llama")
    return store.root / "models/llama"


@pytest.fixture
def bare(llama, tmp_path):
    """Its config and tokenizer."""
    return shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("model*"))


def configure(model, *more, load_format="mega", **extra):
    flags = ["--model", model, "--load-format", load_format, "--dtype", "float32", "--enforce-eager", *more]
    flags += ["--model-loader-extra-config", json.dumps(extra)] if extra else []
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(map(str, flags)))
    return EngineArgs.from_cli_args(arguments).create_engine_config()


def load(config):
    with set_current_vllm_config(config):
        return model_loader.get_model(vllm_config=config)


def assert_same(model, folder):
    """As vLLM's own loader fills it."""
    torch.testing.assert_close(
        model.state_dict(), load(configure(folder, load_format="auto")).state_dict(), rtol=0, atol=0
    )


def test_vllm_finds_the_plug_in_by_its_entry_point(llama):
    loader = model_loader.get_model_loader(configure(llama).load_config)
    assert type(loader).__module__ == "mega_loader.vllm"


@pytest.mark.parametrize("format", ["safetensors", "mega"])
def test_the_folder_from_mega_run_is_loaded(llama, store, format):
    mega_loader.convert_model(llama, store.root / "models/converted", format=format)
    folder = run("run", "s3://models/converted/", "--", "echo", "{}").stdout.strip()
    assert_same(load(configure(folder)), llama)


def test_a_source_is_streamed_through_the_checked_cache(llama, bare, store, cache):
    model = load(configure(bare, source=URL))
    assert_same(model, llama)
    store.reset()
    assert_same(load(configure(bare, source=URL)), llama)
    assert not store.asked_for
    data = model.model.embed_tokens.weight.detach().numpy().tobytes()
    wait_for_seals(cache)
    flip_inside(next(path for path in cached_files(cache) if data in path.read_bytes()), data)
    with pytest.warns(mega_loader.MegaWarning):
        assert_same(load(configure(bare, source=URL)), llama)


def test_a_source_is_not_for_a_second_model(llama, bare, tmp_path):
    write_llama(tmp_path / "other", seed=1)
    config = configure(bare, source=URL)
    model = load(config)
    assert_same(model, llama)
    config.model_config.model = str(tmp_path / "other")
    with set_current_vllm_config(config):
        model_loader.get_model_loader(config.load_config).load_weights(model, config.model_config)
    assert_same(model, tmp_path / "other")


@pytest.mark.parametrize("name", ["org/name", "hf://org/name"])
def test_a_model_on_the_hub_is_fetched_by_mega(llama, store, tmp_path, name, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", name.startswith("hf://"))
    with published("hub", store, llama):
        config = configure(name, "--revision", "main", cache_dir=str(tmp_path / "other"))
        model_loader.get_model_loader(config.load_config).download_model(config.model_config)
        store.reset()
        model = load(config)
    assert not store.log and cached_files(tmp_path / "other")
    assert config.model_config.served_model_name == name
    assert_same(model, llama)


def test_vllm_still_notices_a_missing_weight(llama, bare, tmp_path):
    tensors = mega_loader.load_state_dict(llama, tensor_filter=lambda name: name != "model.norm.weight")
    safetensors.torch.save_file(tensors, tmp_path / "part.safetensors")
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        load(configure(bare, source=str(tmp_path / "part.safetensors")))


def test_an_unknown_key_is_named(llama):
    with pytest.raises(mega_loader.InvalidArgumentError, match="sauce"):
        load(configure(llama, sauce=URL))


@pytest.mark.parametrize("format", ["safetensors", "mega"])
@pytest.mark.parametrize("place", ["s3", "http", "disk", "source"])
def test_a_head_is_kept_although_the_config_says_tied(store, tmp_path, bare, format, place):
    write_llama(tmp_path / "headed", has_own_head=True)
    mega_loader.convert_model(tmp_path / "headed", store.root / "models/headed", format=format)
    with published("s3" if place == "source" else place, store, store.root / "models/headed") as source:
        model = load(configure(bare, source=source) if place == "source" else configure(source))
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert_same(model, tmp_path / "headed")


def test_the_weights_arrive_before_the_loader_asks_and_are_held_with_the_config(llama):
    config = configure(URL)
    assert config.model_config.served_model_name == URL
    wait_until(lambda: listed()[0]["cached"] == listed()[0]["size"])
    assert listed()[0]["in_use"]
    del config
    wait_until(lambda: gc.collect() >= 0 and not listed()[0]["in_use"])


def test_a_worker_loads_the_version_that_the_arguments_found(llama, tmp_path):
    first = shutil.copytree(llama, tmp_path / "first")
    config = configure(URL)
    mega_loader.prefetch(URL)
    write_llama(llama, seed=1)
    # As on another node.
    shutil.rmtree(config.model_config.model)
    assert_same(load(config), first)
    assert_same(load(configure(URL)), llama)


def test_mistrals_own_layout_is_taken_where_vllm_would_take_it(llama):
    """The two layouts have different values here, to tell which one is loaded."""
    names = {"model.": "", "embed_tokens": "tok_embeddings", "self_attn": "attention", "mlp": "feed_forward"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "gate_proj": "w1"}
    names |= {"down_proj": "w2", "up_proj": "w3", **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"}}
    tensors = {}
    for name, tensor in mega_loader.load_state_dict(llama).items():
        for theirs, mistrals in names.items():
            name = name.replace(theirs, mistrals)
        tensors[name] = tensor + 1
    safetensors.torch.save_file(tensors, llama / "consolidated.safetensors")
    params = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 96, "n_heads": 2, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-6, "vocab_size": 64, "max_position_embeddings": 256, "tied_embeddings": True}
    (llama / "params.json").write_text(json.dumps(params))

    for source in (URL, llama):
        model = load(configure(source))
        assert torch.equal(model.model.norm.weight, tensors["norm.weight"])
        assert_same(model, llama)
        model = load(configure(source, "--config-format", "hf"))
        assert torch.equal(model.model.norm.weight + 1, tensors["norm.weight"])


def test_a_class_chooses_its_own_files(llama):
    (llama / "extra").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(3)}, llama / "extra/head.safetensors")
    config = configure(URL)
    loader = model_loader.get_model_loader(config.load_config)
    model = torch.nn.Module()
    model.allow_patterns_overrides = ["model-00001-*.safetensors"]
    model.secondary_weights = [loader.Source(config.model_config.model, None, subfolder="extra", prefix="head.")]
    expected = safetensors.torch.load_file(next(llama.glob("model-00001-*"))) | {"head.weight": torch.ones(3)}
    torch.testing.assert_close(dict(loader.get_all_weights(config.model_config, model)), expected, rtol=0, atol=0)


def test_a_draft_is_loaded_from_its_own_url(llama, store):
    write_llama(store.root / "models/draft", seed=1)
    speculation = {"method": "draft_model", "model": "s3://models/draft/", "num_speculative_tokens": 2}
    config = configure(URL, "--speculative-config", json.dumps(speculation))
    with set_current_vllm_config(config):
        draft = model_loader.get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    assert_same(draft, store.root / "models/draft")


def test_a_reload_is_checked_before_the_model_is_touched(llama, store):
    """vLLM's own reload, under a core that stands in for the engine's."""
    config = configure(URL)
    model = load(config)
    worker, resets = types.SimpleNamespace(vllm_config=config, local_rank=0), []

    def call_workers(method, timeout, args, kwargs):
        with set_current_vllm_config(config):
            if method == "reload_weights":
                return [reload_weights(config, model, None, kwargs["weights_path"], True)]
            return [method(worker, *args)]

    core = types.SimpleNamespace(vllm_config=config, model_executor=types.SimpleNamespace(collective_rpc=call_workers))
    core.reset_prefix_cache = core.reset_encoder_cache = lambda **_: resets.append(1)
    write_llama(store.root / "models/next", seed=1)
    edit_config(store.root / "models/next", rms_norm_eps=0.5)
    with pytest.raises(mega_loader.InvalidArgumentError, match="rms_norm_eps"):
        EngineCore.collective_rpc(core, "reload_weights", kwargs={"weights_path": "s3://models/next/"})
    assert_same(model, llama)
    assert not resets

    write_llama(llama, seed=2)
    EngineCore.collective_rpc(core, "reload_weights")
    assert_same(model, llama)
    assert resets


def test_a_vllm_that_does_not_fit_is_named_only_to_those_who_use_the_format(llama, monkeypatch):
    assert not vllm_hooks._misfits
    monkeypatch.setattr(vllm_hooks, "_misfits", [])
    monkeypatch.setattr(EngineCore, "collective_rpc", lambda self, call: None)
    vllm_hooks.install()
    configure(llama, load_format="auto")
    with pytest.raises(mega_loader.UnsupportedError, match=r"does not fit vLLM .*EngineCore\.collective_rpc"):
        configure(URL)
