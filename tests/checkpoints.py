"""Tiny random checkpoints in Hugging Face's layout, made with no torch and no network."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}

# Ids 0 to 255 are bytes; these follow in order. The model's vocabulary is padded past them.
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TEXT, END_OF_TURN = 256, 258
VOCAB_SIZE = 272

CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder, family="qwen3", seed=0, **config_overrides) -> Path:
    """Writes a checkpoint whose weights are large enough that every op matters."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6,
        "rope_theta": 50_000.0,
        "tie_word_embeddings": family == "qwen3",
        "torch_dtype": "bfloat16",
        "eos_token_id": END_OF_TURN,
    }
    if family.startswith("qwen3"):
        config["head_dim"] = 32
    if family == "qwen3_moe":
        config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
        config["norm_topk_prob"] = True
    config |= config_overrides
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [END_OF_TURN, END_OF_TEXT]})
    save_file(_random_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def shard_weights(folder, count=3):
    """Splits a checkpoint's weights over several files, and returns their paths."""
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    paths = [folder / f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    weight_map = {name: paths[index % count].name for index, name in enumerate(weights)}
    for path in paths:
        part = {name: weights[name] for name in weights if weight_map[name] == path.name}
        save_file(part, path, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return paths


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2))


def write_tokenizer(folder):
    """A token a byte, so that a text's length in tokens is its length in UTF-8."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    shifted = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(shifted): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens(PLAIN_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def _random_weights(config, seed):
    random = np.random.default_rng(seed)
    family, hidden = config["model_type"], config["hidden_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    width, kv_width = (
        config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value")
    )
    attention_bias = config.get("attention_bias", False)
    num_experts = config.get("num_local_experts") or config.get("num_experts")
    weights = {}

    def linear(name, inputs, outputs, has_bias=False, gain=1.0):
        weights[f"{name}.weight"] = random.normal(0, gain * inputs**-0.5, (outputs, inputs))
        if has_bias:
            weights[f"{name}.bias"] = random.normal(0, 0.5, outputs)

    def norm(name, size):
        weights[f"{name}.weight"] = random.uniform(0.5, 2.0, size)

    def mlp(name, inner, has_bias=False):
        linear(f"{name}.gate_proj", hidden, inner, has_bias)
        linear(f"{name}.up_proj", hidden, inner, has_bias)
        linear(f"{name}.down_proj", inner, hidden, has_bias)

    linear("model.embed_tokens", hidden, config["vocab_size"], gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, size in (("q", width), ("k", kv_width), ("v", kv_width)):
            linear(
                f"{layer}.self_attn.{name}_proj", hidden, size, attention_bias or family == "qwen2"
            )
        linear(f"{layer}.self_attn.o_proj", width, hidden, attention_bias)
        if family.startswith("qwen3"):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        is_dense = index in config.get("mlp_only_layers", ())
        if not num_experts or is_dense or (index + 1) % config.get("decoder_sparse_step", 1):
            mlp(f"{layer}.mlp", config["intermediate_size"], config.get("mlp_bias", False))
            continue
        linear(f"{layer}.mlp.gate", hidden, num_experts)
        for expert in range(num_experts):
            mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", hidden, config["vocab_size"], gain=2.0)
    dtype = DTYPES[config.get("dtype") or config["torch_dtype"]]
    return {name: weight.astype(dtype) for name, weight in weights.items()}
