"""The plug-in, in the real SGLang. Run by scripts/test-sglang.

One test starts whole servers on the CPU. The others resolve SGLang's arguments, and have its loader read the tensors.
"""

import os

import mega_loader
import pytest
import torch
from mega_loader._engines import serving
from servers.stores import published
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from support.command import listed, wait_until
from support.engines import Refused, sglang_serving
from support.llamas import write_llama

URL = "s3://models/llama/"


@pytest.fixture(autouse=True)
def _a_new_process():
    load_plugins()
    environment = dict(os.environ)
    yield
    serving.open_outlines.clear()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def llama(store):
    write_llama(store.root / "models/llama")
    return store.root / "models/llama"


def resolve(model, *flags, load_format="mega"):
    flags = ["--model-path", str(model), "--load-format", load_format, "--device", "cpu", *flags]
    server_args = prepare_server_args(flags)
    server_args.resolve_once()
    runtime_context.publish(server_args, role="test")
    return resolving_view(server_args)


def read(args, path=None):
    """The tensors that a scheduler's model is given."""
    model_config = ModelConfig(args.model_path)
    model_config.model_path = path or args.model_path
    loader = get_model_loader(LoadConfig(args.load_format, model_loader_extra_config={}), model_config)
    return dict(loader._get_all_weights(model_config, torch.nn.Module()))


def assert_same(tensors, folder):
    torch.testing.assert_close(tensors, dict(mega_loader.load_state_dict(folder)), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["safetensors", "mega"])
@pytest.mark.parametrize("place", ["s3", "http", "disk"])
def test_a_model_is_read_from_any_source(llama, store, place, format):
    mega_loader.convert_model(llama, store.root / "models/converted", format=format)
    with published(place, store, store.root / "models/converted") as source:
        args = resolve(source)
        assert_same(read(args), llama)
    assert args.served_model_name == (source if place != "http" else source[7:].replace(":", "_"))
    assert os.path.isfile(os.path.join(args.tokenizer_path, "tokenizer.json"))


def test_a_scheduler_reads_the_version_that_the_arguments_found(llama, tmp_path):
    write_llama(tmp_path / "first")
    args = resolve(URL)
    wait_until(lambda: listed()[0]["cached"] == listed()[0]["size"])
    assert listed()[0]["in_use"]
    write_llama(llama, seed=1)
    assert_same(read(args), tmp_path / "first")


def test_a_draft_is_read_from_its_own_url(llama, store):
    write_llama(store.root / "models/draft", seed=1)
    args = resolve(URL, "--speculative-draft-model-path", "s3://models/draft/")
    assert_same(read(args, args.speculative_draft_model_path), store.root / "models/draft")


@pytest.mark.parametrize("format", ["safetensors", "mega"])
def test_an_update_takes_a_folder_and_refuses_a_url(llama, store, tmp_path, format):
    args = resolve(URL)
    write_llama(tmp_path / "next", seed=1)
    mega_loader.convert_model(tmp_path / "next", store.root / "models/next", format=format)
    assert_same(read(args, str(mega_loader.prefetch("s3://models/next/"))), tmp_path / "next")
    with pytest.raises(mega_loader.InvalidArgumentError, match="mega prefetch"):
        read(args, "s3://models/next/")


def test_another_format_is_left_alone(llama):
    args = resolve(llama, load_format="safetensors")
    assert (args.model_path, args.load_format) == (str(llama), "safetensors")
    assert_same(read(args), llama)
    assert not serving.open_outlines


def test_a_loader_that_does_not_fit_is_named(llama, monkeypatch):
    monkeypatch.delattr(DefaultModelLoader, "_get_weights_iterator")
    with pytest.raises(mega_loader.UnsupportedError, match="does not fit"):
        resolve(URL)


def test_a_server_answers_as_with_the_default_loader(store, tmp_path):
    for seed, name in enumerate(["first", "second"]):
        write_llama(tmp_path / name, seed)
        mega_loader.convert_model(tmp_path / name, store.root / "models" / name, format="mega")
    with sglang_serving(tmp_path / "first", log=tmp_path / "default.log") as server:
        first = server.answer()
        server.reload(tmp_path / "second")
        second = server.answer()
    assert first != second
    with sglang_serving("s3://models/first/", "--load-format", "mega", log=tmp_path / "mega.log") as server:
        assert server.names() == ["s3://models/first/"]
        assert server.answer() == first
        with pytest.raises(Refused, match="mega prefetch"):
            server.reload("s3://models/second/")
        assert server.answer() == first
        server.reload(mega_loader.prefetch("s3://models/second/"))
        assert server.answer() == second
