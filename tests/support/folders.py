"""Tiny model folders, laid out as in public bug reports of people who serve such models."""

import json

from support.writers import noise, save

SHARDS = {"model-00001-of-00002.safetensors": ["a"], "model-00002-of-00002.safetensors": ["b"]}
QUANTS = {"m-Q4_K_M.gguf": ["a"], "m-Q8_0.gguf": ["a"]}


def index(shards):
    weight_map = {name: file for file, names in shards.items() for name in names}
    return {"model.safetensors.index.json": json.dumps({"metadata": {}, "weight_map": weight_map})}


# A list is the names of a weight file's tensors; text is the file itself.
FOLDERS = {
    "extra-head": {**SHARDS, **index(SHARDS), "mtp.safetensors": ["mtp.fc"]},
    "speaker": {**SHARDS, **index(SHARDS), "spk_dict.pt": ["voice"]},
    "two-heads": {"pytorch_model.bin": ["a"], "sparse_linear.pt": ["weight"], "colbert_linear.pt": ["weight"]},
    "second-tokenizer": {
        "model.safetensors": ["a"],
        "vocab.txt": "[UNK]\na\n",
        "qformer_tokenizer/vocab.txt": "[UNK]\nb\n",
    },
    "projector": {**QUANTS, "mmproj-F16.gguf": ["v.patch"]},
    "draft-head": {**QUANTS, "mtp-m-Q4_0.gguf": ["draft"], "mtp-m-Q8_0.gguf": ["draft"]},
    "ranks": {f"model-rank-{rank}-part-0.safetensors": ["a", "b"] for rank in (0, 1)},
    "other-runtime": {"model.bin": "\x06\0\0\0" + "\1" * 200, "vocabulary.txt": "a\n"},
    "onnx-only": {"model.onnx": "\x08\x07" + "\1" * 200, "model.onnx_data": "\2" * 200},
    "absent-tensor": {**SHARDS, **index({**SHARDS, "model-00002-of-00002.safetensors": ["b", "mtp.fc"]})},
    "stale-index": {
        **SHARDS,
        **index({f"model-0000{n}-of-00003.safetensors": [name] for n, name in enumerate("abc", 1)}),
    },
    "saved-over": {"model.safetensors": ["a", "b"], **index(SHARDS)},
}


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            save(path, {tensor: noise(32, seed=list((name + tensor).encode())) for tensor in content})
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_folder(folder, layout):
    return write_files(folder, {"config.json": "{}", **FOLDERS[layout]})


def everything(folder):
    """The bytes of each file below `folder`, hidden ones too, apart from mega's own records."""
    files = (path for path in folder.rglob("*") if path.is_file())
    ours = ("mega.manifest.json", ".mega-files.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files if path.name not in ours}


def is_named(name, left_out):
    return any(name == entry or (entry.endswith("/") and name.startswith(entry)) for entry in left_out)
