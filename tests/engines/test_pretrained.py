"""`from_pretrained`, and the example that uses it."""

import gc
import json
import os
import runpy
import shutil
import sys

import mega_loader
import pytest
import safetensors.torch
import torch
import transformers
from mega_loader import convert_model, from_pretrained, load_tokenizer
from mega_loader._engines import pretrained
from servers.stores import published
from support.command import ROOT, wait_for_seals
from support.llamas import write_gguf_llama, write_llama
from support.models import cached_files, flip_inside
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

URL, SMOL = "s3://models/llama/", "s3://models/smol/"
TOKENS = torch.tensor([[1, 5, 9, 33]])
pytestmark = pytest.mark.usefixtures("no_hub_client")
both_formats = pytest.mark.parametrize("llama", ["safetensors", "mega"], indirect=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model in memory, and a folder that has it in each format."""
    folder = tmp_path_factory.mktemp("llama")
    model = write_llama(folder / "safetensors")
    convert_model(folder / "safetensors", folder / "mega", max_shard_size="100KB")
    return model, folder


@pytest.fixture
def llama(request, store, original):
    """Its folder at `URL`."""
    return shutil.copytree(original[1] / getattr(request, "param", "safetensors"), store.root / "models/llama")


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_published_model_gives_the_logits_and_chat_tokens_of_a_local_folder(minio, smol):
    chat = [{"role": "user", "content": "Hello"}]
    tokenizers = load_tokenizer(SMOL), from_pretrained(AutoTokenizer, SMOL), AutoTokenizer.from_pretrained(smol)
    tokens = [one.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for one in tokenizers]
    assert tokens[0] == tokens[1] == tokens[2] and len(tokens[0]) > 20
    ours, theirs = from_pretrained(AutoModelForCausalLM, SMOL), AutoModelForCausalLM.from_pretrained(smol)
    with torch.inference_mode():
        assert torch.equal(*(model(torch.tensor([tokens[0]])).logits for model in (ours, theirs)))


@pytest.mark.sampled
@pytest.mark.parametrize("format", ["safetensors", "mega"])
def test_the_example_generates_text(minio, smol, tmp_path, monkeypatch, capsys, format):
    source = SMOL
    if format == "mega":
        convert_model(smol, tmp_path / "out")
        minio.upload(tmp_path / "out", "smol-mega")
        source = "s3://models/smol-mega/"
    monkeypatch.setattr(sys, "argv", ["example", source, "--device", "cpu", "--nogds", "--max-new-tokens", "6"])
    runpy.run_path(ROOT / "examples/causal_lm_generate.py", run_name="__main__")
    assert capsys.readouterr().out == "The capital of France is Paris\n"


@both_formats
@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM])
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device_map": "cpu"}], ids=str)
def test_a_model_has_its_weights_ties_and_generation_config(llama, original, cache, cls, options):
    model = from_pretrained(cls, URL, **options)
    wait_for_seals(cache)
    shutil.rmtree(cache)
    assert_same(model, original[0])
    assert torch.equal(model(TOKENS).logits, original[0](TOKENS).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert model.generation_config.repetition_penalty == 1.25
    assert model.name_or_path == URL and model.config.name_or_path.startswith(str(cache))


@both_formats
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_other_keywords_reach_transformers(llama, original, device):
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model, report = from_pretrained(AutoModel, URL, device=device, output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert not report["missing_keys"]
    assert_same(model, AutoModel.from_pretrained(original[1] / "safetensors", **options))


@both_formats
def test_a_config_can_be_given_and_an_old_one_holds_the_generation_config(llama):
    (llama / "generation_config.json").unlink()
    edit(llama / "config.json", no_repeat_ngram_size=3)
    assert from_pretrained(AutoModelForCausalLM, URL).generation_config.no_repeat_ngram_size == 3
    config = from_pretrained(AutoConfig, URL, num_hidden_layers=1)
    assert len(from_pretrained(AutoModel, URL, config=config).layers) == 1


@both_formats
def test_with_a_device_no_parameter_is_a_mapping_of_the_cache(llama, monkeypatch):
    placed, load_into = {}, pretrained.load_into

    def watch(path, tensors, **options):
        placed.update(tensors)
        return load_into(path, tensors, **options)

    monkeypatch.setattr(pretrained, "load_into", watch)
    model = from_pretrained(AutoModelForCausalLM, URL, device="cpu")
    assert {one.data_ptr() for one in placed.values()} == {one.data_ptr() for one in model.parameters()}


@both_formats
def test_configs_and_tokenizers_fetch_no_weights(llama, store):
    assert from_pretrained(AutoConfig, URL).hidden_size == 64
    assert from_pretrained(AutoTokenizer, URL)("w0 w2").input_ids == [3, 5]
    generation = from_pretrained(transformers.GenerationConfig, URL)
    assert generation == transformers.GenerationConfig.from_pretrained(llama)
    assert not [path for path in store.asked_for if path.endswith((".safetensors", ".mega"))]


def test_a_processor_fetches_no_weights(llama, store):
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(llama)
    assert from_pretrained(transformers.AutoFeatureExtractor, URL).sampling_rate == 8000
    assert not [path for path in store.asked_for if path.endswith(".safetensors")]


def test_a_tokenizer_needs_no_weights_beside_it(llama):
    for path in llama.glob("model*"):
        path.unlink()
    assert from_pretrained(AutoTokenizer, URL)("w0 w2").input_ids == [3, 5]


@both_formats
def test_a_warm_start_moves_nothing_but_what_is_damaged(llama, original, store, cache):
    from_pretrained(AutoModelForCausalLM, URL)
    from_pretrained(AutoModelForCausalLM, URL, stats=(stats := {}))
    assert stats["bytes_fetched"] == 0 and stats["requests"] > 0
    weights = original[0].model.embed_tokens.weight.detach().numpy().tobytes()
    wait_for_seals(cache)
    for data in (weights, b'"repetition_penalty": 1.25'):
        flip_inside(next(path for path in cached_files(cache) if data in path.read_bytes()), data)
    with pytest.warns(mega_loader.MegaWarning):
        model = from_pretrained(AutoModelForCausalLM, URL)
    assert_same(model, original[0])
    assert model.generation_config.repetition_penalty == 1.25


@both_formats
def test_the_model_is_held_while_it_loads_and_no_longer(llama):
    class Watching(LlamaForCausalLM):
        def post_init(self):
            assert not mega_loader.cache.prune(to=0)["removed"]
            if self.config.rms_norm_eps == 0.5:
                raise KeyError("the class has failed")
            super().post_init()

    model = from_pretrained(Watching, URL)
    assert not mega_loader.cache.ls()["models"][0]["in_use"]
    del model
    gc.collect()
    with pytest.raises(KeyError) as failure:
        from_pretrained(Watching, URL, rms_norm_eps=0.5)
    assert failure.traceback and mega_loader.cache.prune(to=0)["removed"]


def test_a_model_that_is_offloaded_to_disk_stays_held(llama, original, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers"] = "disk"
    model = from_pretrained(AutoModelForCausalLM, URL, device_map=places, offload_folder=tmp_path / "offload")
    assert not mega_loader.cache.prune(to=0)["removed"]
    assert torch.equal(model(TOKENS).logits, original[0](TOKENS).logits)
    del model
    gc.collect()
    assert mega_loader.cache.prune(to=0)["removed"]


@pytest.mark.parametrize("place", ["disk", "s3", "http"])
def test_the_weights_that_the_source_names_are_the_ones_loaded(llama, original, store, place):
    other = {name: tensor + 1 for name, tensor in original[0].model.state_dict().items()}
    safetensors.torch.save_file(other, llama / "other one.safetensors")
    with published(place, store, llama / "other one.safetensors") as source:
        torch.testing.assert_close(dict(from_pretrained(AutoModel, source).state_dict()), other)


def test_of_two_sets_of_weights_the_one_that_mega_checked_is_loaded(original, tmp_path):
    # With its ledger, the folder would be refused: that shows the conversion to be the older set.
    folder = shutil.copytree(original[1] / "mega", tmp_path / "both", ignore=shutil.ignore_patterns(".mega-files.json"))
    write_llama(folder, seed=1)
    assert_same(from_pretrained(AutoModelForCausalLM, folder), original[0])


def test_the_names_that_both_libraries_use_narrow_the_source(llama, original, store, tmp_path):
    half = write_llama(llama / "inner", seed=1).half()
    half.save_pretrained(llama / "inner", variant="fp16")
    options = {"subfolder": "inner", "variant": "fp16", "cache_dir": tmp_path / "other"}
    with published("hub", store, llama) as source:
        assert_same(from_pretrained(AutoModelForCausalLM, source, revision="main", **options), half)
        assert from_pretrained(AutoConfig, source, **options).dtype == torch.float16
        assert all("fp16" in path for path in store.asked_for if path.endswith(".safetensors"))
        with pytest.raises(mega_loader.NotFoundError):
            from_pretrained(AutoModel, source, revision="no/such")
        store.reset()
        assert_same(
            from_pretrained(AutoModelForCausalLM, source, revision="main", local_files_only=True, **options), half
        )
    assert not store.log and cached_files(tmp_path / "other") and not cached_files(tmp_path / "cache")


def test_a_gguf_file_is_given_to_transformers(store):
    tensors = write_gguf_llama(store.root / "models/gguf/tiny.gguf")
    for options in ({}, {"gguf_file": "tiny.gguf"}):
        model = from_pretrained(AutoModelForCausalLM, "s3://models/gguf/", **options)
        assert torch.equal(model.lm_head.weight, torch.from_numpy(tensors["output"]))
    assert from_pretrained(AutoConfig, "s3://models/gguf/", gguf_file="tiny.gguf").hidden_size == 32


@both_formats
def test_code_that_comes_with_a_model_runs_only_if_it_is_trusted(llama, original, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda question: "yes")
    (llama / "own.py").write_text(
        "import transformers\n"
        "open('ran', 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit(llama / "config.json", model_type="own", auto_map=classes)
    for cls in (AutoConfig, AutoModelForCausalLM):
        with pytest.raises(ValueError, match="trust_remote_code"):
            from_pretrained(cls, URL)
    assert not os.path.exists("ran")
    model = from_pretrained(AutoModelForCausalLM, URL, trust_remote_code=True)
    assert type(model).__name__ == "Own" and os.path.exists("ran")
    assert_same(model, original[0])


@both_formats
def test_another_library_is_given_a_folder_of_safetensors(llama, original):
    class Pipeline:
        @classmethod
        def from_pretrained(cls, folder, **options):
            assert options == {"local_files_only": True, "dtype": "float32"}
            return AutoModelForCausalLM.from_pretrained(folder, **options)

    assert_same(from_pretrained(Pipeline, URL, dtype="float32", anonymous=True), original[0])


@pytest.mark.parametrize("llama", ["mega"], indirect=True)
def test_a_wrong_call_is_refused_before_anything_is_fetched(llama, store):
    for cls, options, words in [
        (URL, {}, "first argument"),
        (AutoModel, {"revision": "main"}, "hf://"),
        (AutoModel, {"token": "hf_madeup"}, "HF_TOKEN"),
        (AutoModel, {"device": "cpu", "device_map": "auto"}, "device_map"),
        (AutoConfig, {"device": "cpu"}, "device"),
    ]:
        with pytest.raises(mega_loader.InvalidArgumentError, match=words):
            from_pretrained(cls, URL, **options)
    assert not store.log
    (llama / "config.json").unlink()
    with pytest.raises(mega_loader.NotFoundError, match=r"config\.json"):
        from_pretrained(AutoModel, URL)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_index_that_names_a_tensor_too_many_loads_as_in_transformers(llama, original, device):
    index = llama / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    edit(index, weight_map=weight_map | {"mtp.fc": max(weight_map.values())})
    with pytest.warns(mega_loader.MegaWarning, match=r"mtp\.fc"):
        assert_same(from_pretrained(AutoModelForCausalLM, URL, device=device), original[0])
    with pytest.raises(mega_loader.InvalidFormatError, match=r"mtp\.fc"):
        mega_loader.load_state_dict(URL)


def test_what_is_left_out_is_in_the_statistics(llama):
    (llama / "optimizer.pt").write_text("state")
    from_pretrained(AutoModel, URL, stats=(stats := {}))
    assert stats["left_out"] == ["optimizer.pt"]


@both_formats
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_class_that_reads_more_of_its_folder_gets_all_of_it(llama, original, device):
    class Speaking(LlamaForCausalLM):
        """Loads as Qwen2.5-Omni does."""

        @classmethod
        def from_pretrained(cls, folder, **options):
            model = super().from_pretrained(folder, **options)
            model.speakers = torch.load(transformers.utils.cached_file(folder, "spk_dict.pt"))
            return model

    torch.save({"voice": torch.ones(3)}, llama / "spk_dict.pt")
    model = from_pretrained(Speaking, URL, device=device)
    assert model.speakers["voice"].tolist() == [1, 1, 1]
    assert_same(model, original[0])


def test_a_second_tokenizer_is_the_one_in_its_subfolder(llama, store):
    (llama / "qformer_tokenizer").mkdir()
    (llama / "qformer_tokenizer/vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\nw2\nw0\n")
    (llama / "qformer_tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    for folder in (mega_loader.prefetch(URL, cache_dir="whole"), llama):
        assert AutoTokenizer.from_pretrained(folder, subfolder="qformer_tokenizer")("w0 w2").input_ids == [1, 6, 5, 2]

    class TwoTokenizers(transformers.ProcessorMixin):
        """Loads as InstructBLIP's processor does, which needs an image library."""

        def __init__(self, tokenizer, qformer_tokenizer):
            super().__init__(tokenizer, qformer_tokenizer)

    (llama / "processor_config.json").write_text("{}")
    store.reset()
    processor = from_pretrained(TwoTokenizers, URL)
    assert processor.tokenizer("w0 w2").input_ids == [3, 5]
    assert processor.qformer_tokenizer("w0 w2").input_ids == [1, 6, 5, 2]
    assert not [path for path in store.asked_for if path.endswith(".safetensors")]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_small_heads_beside_a_pytorch_file_are_handed_over_and_not_loaded(llama, original, device):
    for path in llama.glob("model*"):
        path.unlink()
    torch.save(original[0].state_dict(), llama / "pytorch_model.bin")
    torch.save({"weight": torch.ones(3)}, llama / "sparse_linear.pt")
    model = from_pretrained(AutoModelForCausalLM, URL, device=device)
    assert_same(model, original[0])
    assert "sparse_linear.pt" in os.listdir(model.config.name_or_path)
