"""Published models give the same output from a mirror in MinIO as from the hub. `scripts/test-published` runs this."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from huggingface_hub import list_repo_files, snapshot_download
from mega_loader import from_pretrained
from sentence_transformers import SentenceTransformer
from servers.stores import published
from support.command import mega, prefetch
from support.models import tree

SENTENCES = ["The capital of France is Paris.", "Weights come from a bucket."]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a mirror of the usual PyTorch weights has no need of.
EXPORTS = ["onnx/*", "openvino/*", "*.bin", "*.h5", "*.msgpack", "*.ot", "runs/*"]

onnxruntime.disable_telemetry_events()


def mirror(minio, name, **patterns):
    """The hub's own copy of the model `name`, and the URL of that in MinIO."""
    original = Path(snapshot_download(name, **patterns))
    minio.upload(original, name)
    return original, f"s3://models/{name}/"


def test_sentence_transformers(minio):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    original, url = mirror(minio, name, ignore_patterns=EXPORTS)
    ours, theirs = (SentenceTransformer(str(path), device="cpu") for path in (prefetch(url), original))
    assert [type(module) for module in ours] == [type(module) for module in theirs] and len(ours) == 3
    np.testing.assert_array_equal(ours.encode(SENTENCES), theirs.encode(SENTENCES))


@pytest.mark.parametrize("flags", [[], ["--to", "copy"]], ids=str)
def test_onnxruntime(minio, flags):
    original, url = mirror(minio, "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])

    def embed(folder):
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="np")
        session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])
        return session.run(None, {one.name: tokens[one.name] for one in session.get_inputs()})[0]

    np.testing.assert_array_equal(embed(prefetch(url, *flags)), embed(original))


def test_whisper(minio):
    original, url = mirror(minio, "openai/whisper-tiny", ignore_patterns=EXPORTS)
    sound = np.sin(np.arange(32_000, dtype=np.float32) ** 1.1 / 20)

    def transcribe(folder):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", max_new_tokens=6)
        with torch.inference_mode():
            logits = model(features, decoder_input_ids=tokens).logits
        return processor.batch_decode(tokens), processor.tokenizer.normalize("The colour"), logits.tolist()

    assert transcribe(prefetch(url)) == transcribe(original)


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_a_lora_adapter_on_a_base_in_the_bucket(minio, tmp_path):
    original, url = mirror(minio, SMOL, ignore_patterns=EXPORTS)
    tokens = transformers.AutoTokenizer.from_pretrained(original)(SENTENCES[0], return_tensors="pt").input_ids

    def logits(model):
        with torch.inference_mode():
            return model(tokens).logits

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    made = peft.get_peft_model(from_pretrained(transformers.AutoModelForCausalLM, url, dtype="float32"), config)
    made.save_pretrained("lora")
    mega("push", "lora", adapter := "s3://models/lora/")

    def on_base(base, lora):
        return peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), lora
        )

    theirs = on_base(original, "lora")
    expected = logits(theirs)
    with theirs.disable_adapter():
        assert not torch.allclose(logits(theirs), expected)
    assert torch.equal(logits(on_base(prefetch(url), prefetch(adapter))), expected)
    for cls in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert torch.equal(
            logits(from_pretrained(cls, adapter, dtype="float32", cache_dir=tmp_path / "node")), expected
        )


def assert_onnx_is_left_out(source):
    (model,) = mega("prefetch", source)["models"]
    names = tree(model["path"]).keys()
    assert "onnx/" in model["left_out"] and not any(name.startswith("onnx/") for name in names)
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= names


def test_a_prefetch_from_the_hub_leaves_the_onnx_export():
    if not any(name.startswith("onnx/") for name in list_repo_files(SMOL)):
        pytest.skip("this copy of the hub has no onnx/ folder for SmolLM2")
    assert_onnx_is_left_out(f"hf://{SMOL}")


def test_a_prefetch_from_a_stand_in_for_the_hub_leaves_the_onnx_export(store, folder):
    shutil.copytree(snapshot_download(SMOL, ignore_patterns=EXPORTS), folder)
    (folder / "onnx").mkdir()
    for name in ("model.onnx", "model_fp16.onnx", "model_q4.onnx"):
        (folder / "onnx" / name).write_bytes(bytes(1000))
    with published("hub", store, folder) as source:
        assert_onnx_is_left_out(source)
    assert not any("onnx" in path for path in store.asked_for)
