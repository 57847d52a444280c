"""Tiny random GGUF files, each beside the checkpoint that has the same values."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import CHAT_TEMPLATE, END_OF_TURN, VOCAB_SIZE, write_checkpoint
from tests.quantized import random_rows

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "torch_dtype": "float32"}
# By the end of a tensor's name. As in real files, q, k and v do not always agree.
MIXED = {"0.attn_v.weight": "Q6_K", "ffn_down.weight": "Q5_K", "embd.weight": "Q8_0"}
MIXED |= {"down_exps.weight": "MXFP4", "attn_output.weight": "IQ4_XS", "gate_inp.weight": None}


def write_pair(folder, family, types=MIXED, usual="Q4_K", keys={}, parts=0, **config):  # noqa: B006
    """Returns the GGUF file, with these `keys` changed or removed, and the checkpoint's folder."""
    experts = {"moe_intermediate_size": 256, "num_experts": 4} if "moe" in family else {}
    source = write_checkpoint(folder / "checkpoint", family, **SIZES | experts | config)
    config = json.loads((source / "config.json").read_text())
    name, random = family.replace("_", ""), np.random.default_rng(0)
    (arch,) = (arch for arch, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(folder / "model.gguf", name, split_max_tensors=parts)
    weights, stacks = load_file(source / "model.safetensors"), {}
    for key in sorted(weights):
        stack = ".".join(key.split(".")[:5] + key.split(".")[6:]) if ".experts." in key else key
        stacks.setdefault(names.get_name(stack, (".weight", ".bias")), []).append(key)
    for stored, members in stacks.items():
        kind = next((kind for end, kind in types.items() if stored.endswith(end)), usual)
        kind = gguf.GGMLQuantizationType[kind] if kind and weights[members[0]].ndim > 1 else None
        data = [weights[key] for key in members]
        if kind is not None:
            data = [random_rows(kind.name, each.shape, random, 0.25) for each in data]
            weights |= {k: gguf.dequantize(d, kind) for k, d in zip(members, data, strict=True)}
        data = np.stack(data) if "_exps" in stored else data[0]
        if family == "llama" and ("attn_q." in stored or "attn_k." in stored):
            halves = np.arange(len(data)).reshape(-1, 2, 32)
            data = data[halves.swapaxes(1, 2).ravel()]
        writer.add_tensor(stored, data, raw_dtype=kind)
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    finish(writer, metadata(name, config, source) | keys)
    return min(folder.glob("*.gguf")), source


def finish(writer, keys):
    for key, value in keys.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def metadata(name, config, source):
    """`source` is a folder with the tokenizer."""
    fields = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "rope.freq_base": "rope_theta",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    saved = json.loads((source / "tokenizer.json").read_text())
    vocab, added = saved["model"]["vocab"], saved["added_tokens"]
    tokens = [*sorted(vocab, key=vocab.get), *(token["content"] for token in added), "th"]
    types = [1] * len(vocab) + [3 if token["special"] else 4 for token in added] + [1]
    padding = range(len(tokens), VOCAB_SIZE)
    return {f"{name}.{key}": config.get(field) for key, field in fields.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
        "tokenizer.chat_template": CHAT_TEMPLATE,
        "general.sampling.temp": 0.6,
    }
