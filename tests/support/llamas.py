"""Llamas that are tiny and seeded, and yet whole enough for other people's programs to run."""

import json
from pathlib import Path

import numpy as np

WORDS = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(61))]


def write_llama(folder, seed=0, shard_size="100KB", has_own_head=False, **sizes):
    """For transformers and vLLM: shards with tied embeddings, a config, a generation config and a tokenizer.

    With `has_own_head`, the config still says that they are tied, but the weights have a different `lm_head`.
    """
    import tokenizers
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2} | sizes
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=256, tie_word_embeddings=not has_own_head, **sizes
    )
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(folder, max_shard_size=shard_size)
    if has_own_head:
        edit_config(folder, tie_word_embeddings=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return model


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_lora(folder, width, seed=0):
    """An adapter for the first layer of a Llama whose hidden size is `width`, as PEFT saves it."""
    import safetensors.torch
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{name}.lora_A.weight": torch.randn(8, width), f"{name}.lora_B.weight": torch.randn(width, 8)}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")


def write_gguf_llama(path):
    """For llama.cpp. It can spell any text in bytes, and generates only words such as ` w12`."""
    import gguf

    width, inner, rng = 32, 64, np.random.default_rng(0)
    tokens = [*WORDS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁{word}" for word in WORDS[3:])]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_rope_dimension_count(width // 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(tokens) - len(kinds)))
    shapes = {"token_embd": (len(tokens), width), "output": (len(tokens), width), "output_norm": (width,)}
    shapes |= {f"blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (inner, width), "blk.0.ffn_up": (inner, width), "blk.0.ffn_down": (width, inner)}
    shapes |= {"blk.0.attn_norm": (width,), "blk.0.ffn_norm": (width,)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors["output"][: len(kinds)] = 0
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors
