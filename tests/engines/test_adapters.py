"""PEFT adapters through `from_pretrained`."""

import json
import shutil
from pathlib import Path

import mega_loader
import peft
import pytest
import torch
from mega_loader import convert_model, from_pretrained
from servers.stores import published
from support.llamas import write_llama
from transformers import AutoModelForCausalLM

BASE, ADAPTER = "s3://models/base/", "s3://models/adapter/"
TOKENS = torch.tensor([[1, 5, 9, 33]])
each_class = pytest.mark.parametrize("cls", [AutoModelForCausalLM, peft.AutoPeftModelForCausalLM])
# PEFT looks for the base's config when it saves, and cannot in a bucket.
pytestmark = [
    pytest.mark.filterwarnings("ignore:Could not find a config file"),
    pytest.mark.usefixtures("no_hub_client"),
]


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def logits(model):
    with torch.inference_mode():
        return model(TOKENS).logits


@pytest.fixture
def models(store):
    return store.root / "models"


@pytest.fixture
def expected(models):
    """The logits of the adapter at `ADAPTER`, which was made on the model at `BASE`."""
    plain = logits(write_llama(models / "base"))
    tuned = with_lora(from_pretrained(AutoModelForCausalLM, BASE))
    tuned.save_pretrained(models / "adapter")
    assert not torch.allclose(logits(tuned), plain)
    return logits(tuned)


def base_of(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]


def name_base(folder, name):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name}))


@each_class
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}], ids=str)
def test_an_adapter_records_its_bases_url_and_loads_on_another_node(models, store, expected, cls, options):
    assert base_of(models / "adapter") == BASE
    model = from_pretrained(cls, ADAPTER, cache_dir="another", **options)
    assert torch.equal(logits(model), expected)
    model.save_pretrained("again")
    assert base_of("again") == model.name_or_path == BASE
    store.reset()
    assert torch.equal(logits(from_pretrained(cls, ADAPTER, cache_dir="another", offline=True)), expected)
    assert not store.log and not any(row["in_use"] for row in mega_loader.cache.ls(cache_dir="another")["models"])


def test_the_recorded_url_has_no_secrets(models, store):
    write_llama(models / "base")
    source = store.url.replace("://", "://me:made-up@") + "/models/base/?signature=made-up"
    with_lora(from_pretrained(AutoModelForCausalLM, source)).save_pretrained("adapter")
    assert base_of("adapter") == f"{store.url}/models/base/"
    assert not any(b"made-up" in path.read_bytes() for path in Path("adapter").iterdir())


def test_an_adapter_loads_onto_a_given_model(models, expected):
    name_base(models / "adapter", "/nowhere")
    with pytest.raises(mega_loader.NotFoundError, match="base") as failure:
        from_pretrained(AutoModelForCausalLM, ADAPTER)
    assert "model=base" in failure.value.hint
    with pytest.raises(mega_loader.InvalidArgumentError, match="model"):
        from_pretrained(peft.PeftModel, ADAPTER)
    base = from_pretrained(AutoModelForCausalLM, BASE)
    model = from_pretrained(peft.PeftModel, ADAPTER, model=base, adapter_name="ours")
    assert torch.equal(logits(model), expected) and model.active_adapter == "ours"
    assert from_pretrained(peft.PeftConfig, ADAPTER).r == 2


@each_class
def test_a_base_may_be_a_hub_name(models, store, expected, cls):
    name_base(local := shutil.copytree(models / "adapter", Path("adapter")), "org/name")
    with published("hub", store, models / "base"):
        model = from_pretrained(cls, local)
        assert torch.equal(logits(model), expected) and model.name_or_path == "org/name"
        store.reset()
        assert torch.equal(logits(from_pretrained(cls, local, local_files_only=True)), expected) and not store.log


def test_the_base_and_the_adapter_may_be_in_mega(models, expected):
    for name in ("base", "adapter"):
        convert_model(shutil.move(models / name, name), models / name)
    assert torch.equal(logits(from_pretrained(AutoModelForCausalLM, ADAPTER)), expected)


@pytest.mark.parametrize("place", ["hub", "http"])
def test_a_strangers_adapter_cannot_name_this_machines_files_buckets_or_hosts(models, store, expected, place):
    for name in (BASE, str(models / "base"), store.url.replace("127.0.0.1", "localhost") + "/models/base/"):
        name_base(models / "adapter", name)
        store.reset()
        refusal = pytest.raises(mega_loader.InvalidArgumentError, match="does not follow")
        with published(place, store, models / "adapter") as source, refusal:
            from_pretrained(AutoModelForCausalLM, source, cache_dir=f"cache-{len(name)}")
        assert not any("base" in request.path for request in store.log)


def test_an_adapter_on_the_web_may_name_a_base_on_its_own_server(models, store, expected):
    name_base(models / "adapter", f"{store.url}/models/base/")
    assert torch.equal(logits(from_pretrained(AutoModelForCausalLM, f"{store.url}/models/adapter/")), expected)


def test_a_base_that_makes_no_sense_is_refused(models, store, expected):
    hdfs = store.url.replace("http", "webhdfs") + "/base"
    for name, words in [(ADAPTER, "an adapter too"), (None, "names no base"), (hdfs, "does not follow")]:
        name_base(models / "adapter", name)
        with pytest.raises(mega_loader.InvalidArgumentError, match=words):
            from_pretrained(AutoModelForCausalLM, ADAPTER)
