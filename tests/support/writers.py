"""Checkpoints written and read by the formats' own libraries, and their digests."""

import hashlib
import json
import random
import zipfile

import gguf
import megatensors
import numpy as np
import safetensors.torch
import torch

from support import crafted

# fmt: off
DTYPES = {getattr(torch, name): spelling for name, spelling in {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32", "int32": "I32",
    "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4",
}.items()}
# fmt: on


def noise(*shape, dtype=torch.float32, seed=0, levels=256):
    """Random bits. With fewer `levels` in a byte, they compress."""
    size = torch.Size(shape).numel() * dtype.itemsize
    data = np.random.default_rng(seed).integers(2 if dtype == torch.bool else levels, size=size, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype).reshape(shape).clone() if size else torch.empty(shape, dtype=dtype)


def layers(count=4, rows=8, seed=0, levels=256):
    """Tensors of 1 KiB a row."""
    return {f"layers.{n}.w": noise(rows, 256, seed=[seed, n], levels=levels) for n in range(count)}


def every_dtype(without=()):
    """Each dtype as a matrix, empty and as a scalar. Packed FP4 has no scalar."""
    shapes = [(3, 5), (0,), (2, 0), (1,), ()]
    return {
        f"{name} é {shape}": noise(*shape, dtype=dtype, seed=seed)
        for seed, (dtype, name) in enumerate(DTYPES.items())
        for shape in shapes[: 4 if name == "F4" else 5]
        if name not in without
    }


def raw(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return torch.empty(len(dense), dtype=dense.dtype).copy_(dense).view(torch.uint8).numpy().tobytes()


def digests(value, key=None):
    """What `mega load --digest` should give for a tensor, or for nested dictionaries and lists with tensors."""
    if isinstance(value, torch.Tensor):
        shape, dtype = list(value.shape), DTYPES[value.dtype]
        if dtype == "F4":
            shape[-1] *= 2
        return {key or "tensor": {"dtype": dtype, "shape": shape, "sha256": hashlib.sha256(raw(value)).hexdigest()}}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    parts = (digests(item, str(name) if key is None else f"{key}.{name}") for name, item in items)
    return {name: digest for part in parts for name, digest in part.items()}


def torch_digests(path):
    return digests(torch.load(path, weights_only=False))


def mega_digests(path):
    return digests(megatensors.load_state_dict(str(path), nogds=True))


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def mega_header(shard):
    return megatensors.MegaTensorsMetadata.from_file(str(shard), megatensors.frameworks.get_framework_op("pt"))


def gguf_digests(*paths):
    return {
        tensor.name: {
            "dtype": tensor.tensor_type.name,
            "shape": tensor.shape.tolist()[::-1],
            "sha256": hashlib.sha256(tensor.data.tobytes()).hexdigest(),
        }
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }


def blocks(kind, *shape, seed=0):
    """A tensor for `write_gguf`, whose last dimension counts blocks."""
    shape = (*shape[:-1], shape[-1] * gguf.GGML_QUANT_SIZES[kind][1])
    return np.frombuffer(random.Random(seed).randbytes(np.prod(shape).item()), np.uint8).reshape(shape), kind


def write_gguf(path, tensors, describe=lambda writer: None, **settings):
    """Returns the paths of the parts. A tensor is PyTorch's, or comes from `blocks`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **settings)
    describe(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        else:
            bits = np.frombuffer(raw(tensor), f"i{tensor.itemsize}").reshape(tensor.shape)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType[DTYPES[tensor.dtype]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def rezip(path, method=zipfile.ZIP_STORED, change=lambda entries: entries):
    """Packs a checkpoint again, as an archiver would."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, data in change(entries).items():
            archive.writestr(name, data)


def save(path, tensors):
    """Writes one file in the format that its name asks for, and returns its digests."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    elif path.suffix == ".gguf":
        write_gguf(path, tensors)
    elif path.suffix == ".mega":
        crafted.write_mega(path, [stored(name, tensor) for name, tensor in tensors.items()])
    else:
        torch.save(tensors, path)
    return digests(tensors)


def stored(name, tensor, **encoding):
    return crafted.Stored(name, raw(tensor), DTYPES[tensor.dtype], digests(tensor)["tensor"]["shape"], **encoding)


def save_sharded(folder, tensors, shard, index):
    """Writes two shards, with their numbering in place of `{}` in `shard`, and an index."""
    names, weight_map = list(tensors), {}
    for number, part in enumerate([names[: len(names) // 2], names[len(names) // 2 :]], 1):
        file = shard.format(f"{number:05}-of-00002")
        save(folder / file, {name: tensors[name] for name in part})
        weight_map |= dict.fromkeys(part, file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return digests(tensors)


def convert_with_megatensors(folder, tensors, **settings):
    """Returns the index."""
    source = folder.with_name(f"{folder.name}.source")
    save(source / "model.safetensors", tensors)
    (source / "config.json").write_text('{"model_type": "llama"}')
    return folder / megatensors.convert_model(source, folder, **settings).index_path


FORMATS = ["safetensors", "mega", "mega zstd", "mega chunks", "gguf", "gguf split"]
FORMATS += ["pytorch", "pytorch sharded", "pytorch views", "pytorch deflated", "pytorch legacy"]


def in_order_of_address(tensors):
    """Copies that a legacy file has in the order given: PyTorch sorts its storages by their addresses, as text."""
    storages = sorted((torch.UntypedStorage() for _ in tensors), key=lambda storage: str(storage._cdata))
    return {
        name: tensor.new_empty(0).set_(storage.resize_(tensor.nbytes), 0, tensor.shape).copy_(tensor)
        for (name, tensor), storage in zip(tensors.items(), storages, strict=True)
    }


def write_as(form, folder, tensors):
    """Writes matrices as a model in one of `FORMATS`, and returns the name of the file that stands for it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    name = {"safetensors": "model.safetensors", "gguf": "model.gguf"}.get(form, "pytorch_model.bin")
    match form:
        case "mega" | "mega zstd":
            size = sum(tensor.nbytes for tensor in tensors.values()) // 2
            compression = "zstd" if form == "mega zstd" else "none"
            return convert_with_megatensors(folder, tensors, max_shard_size=size, compression=compression).name
        case "mega chunks":
            encoding = {"zstd": True, "shuffle": 4, "checksum": "crc32", "chunk": 700_000}
            crafted.write_mega(folder / "model.mega", [stored(*item, **encoding) for item in tensors.items()])
            return "model.mega"
        case "gguf split":
            return write_gguf(folder / "model.gguf", tensors, split_max_tensors=len(tensors) // 2)[0].name
        case "pytorch sharded":
            save_sharded(folder, tensors, "pytorch_model-{}.bin", f"{name}.index.json")
            return f"{name}.index.json"
        case "pytorch views":
            save(folder / name, {key: tensor.T.contiguous().T for key, tensor in tensors.items()})
        case "pytorch legacy":
            torch.save(in_order_of_address(tensors), folder / name, _use_new_zipfile_serialization=False)
        case _:
            save(folder / name, tensors)
    if form == "pytorch deflated":
        rezip(folder / name, zipfile.ZIP_DEFLATED)
    return name


COMPONENTS = {"transformer": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model", "text_encoder": "model"}
EXTRAS = ["scheduler/scheduler_config.json", "tokenizer/vocab.json", "tokenizer/merges.txt"]


def write_pipeline(folder):
    """Returns the digests by variant. Every component uses the same tensor names, and `safety_checker` has no fp16."""
    expected = {"": {}, "fp16": {}}
    for number, (component, stem) in enumerate([*COMPONENTS.items(), ("safety_checker", "pytorch_model")]):
        for variant, found in expected.items():
            tensors, dot = layers(seed=2 * number + bool(variant)), f".{variant}" * bool(variant)
            if component == "transformer":
                names = f"{stem}{dot}-{{}}.safetensors", f"{stem}.safetensors.index{dot}.json"
                saved = save_sharded(folder / component, tensors, *names)
            elif component in COMPONENTS:
                saved = save(folder / component / f"{stem}{dot}.safetensors", tensors)
            else:
                saved = save(folder / component / f"{stem}.bin", layers(seed=9))
            found |= {f"{component}/{name}": digest for name, digest in saved.items()}
        (folder / component / "config.json").write_text(json.dumps({"name": component}))
    for name in EXTRAS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    parts = {path.name: ["diffusers", "Class"] for path in folder.iterdir()}
    index = {"_class_name": "Pipeline", "image_encoder": [None, None], "force_zeros": True, **parts}
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return expected
