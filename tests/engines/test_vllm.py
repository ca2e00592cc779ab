"""The plug-in, in the real vLLM. Run by scripts/test-vllm.

vLLM's wheel has kernels only for GPUs. So its command line is parsed, and its model is built and loaded on the CPU, but
the engine is not started.
"""

import json
import os
import shutil

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import mega_loader
import pytest
import safetensors.torch
import torch
from servers.stores import published
from support.command import run
from support.llamas import write_llama
from support.models import cached_files, flip_inside
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import model_loader
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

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


@pytest.fixture
def llama(store):
    write_llama(store.root / "models/llama")
    return store.root / "models/llama"


@pytest.fixture
def bare(llama, tmp_path):
    """Its config and tokenizer."""
    return shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("model*"))


def configure(model, load_format="mega", **extra):
    flags = ["--model", model, "--load-format", load_format, "--dtype", "float32", "--enforce-eager"]
    flags += ["--model-loader-extra-config", json.dumps(extra)] if extra else []
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(map(str, flags)))
    return EngineArgs.from_cli_args(arguments).create_engine_config()


def load(config):
    with set_current_vllm_config(config):
        return model_loader.get_model(vllm_config=config)


def assert_same(model, folder):
    """As vLLM's own loader fills it."""
    torch.testing.assert_close(model.state_dict(), load(configure(folder, "auto")).state_dict(), rtol=0, atol=0)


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


def test_a_name_on_the_hub_is_fetched_by_mega(llama, store, tmp_path):
    config = configure(llama, cache_dir=str(tmp_path / "other"))
    config.model_config.model, config.model_config.revision = "org/name", "main"
    with published("hub", store, llama):
        model_loader.get_model_loader(config.load_config).download_model(config.model_config)
        store.reset()
        model = load(config)
    assert not store.log and cached_files(tmp_path / "other")
    assert_same(model, llama)


def test_vllm_still_notices_a_missing_weight(llama, bare, tmp_path):
    tensors = mega_loader.load_state_dict(llama, tensor_filter=lambda name: name != "model.norm.weight")
    safetensors.torch.save_file(tensors, tmp_path / "part.safetensors")
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        load(configure(bare, source=str(tmp_path / "part.safetensors")))


def test_an_unknown_key_is_named(llama):
    with pytest.raises(mega_loader.InvalidArgumentError, match="sauce"):
        load(configure(llama, sauce=URL))


def test_vllm_refuses_a_bucket_as_the_model(llama):
    """Which is why there is `source`. vLLM notes the URL in `model_weights`, once Run:ai has fetched the config."""
    with pytest.raises(ValueError, match="runai_streamer"):
        EngineArgs(model=str(llama), model_weights=URL, load_format="mega").create_engine_config()
