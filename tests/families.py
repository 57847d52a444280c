"""A tiny checkpoint of every family, with the fields and tensor names that its publisher uses.

Sizes are awkward, and windows are shorter than the tests' prompts. `write_family` needs no torch,
and names tensors as our layers do; `write_published` has transformers save them.

A router that nearly ties can choose otherwise on 16-bit KV, and then no two engines agree. None of
these does on the tests' prompts.
"""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import END_OF_TURN, VOCAB_SIZE, write_json, write_tokenizer

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 256, "eos_token_id": END_OF_TURN}
BASE = TOKENS | {
    "pad_token_id": 257,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4200,
}
WINDOW = {"sliding_window": 41}
YARN = {"factor": 8.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
GEMMA = BASE | WINDOW | {"head_dim": 24, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 20, "sliding_window_pattern": 2}
GEMMA4 = GEMMA | {
    "global_head_dim": 40,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
GRANITE = BASE | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.5, "tie_word_embeddings": True}
MAMBA = GRANITE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 52}
MAMBA |= {
    "mamba_expand": 4,
    "mamba_n_heads": 9,
    "mamba_d_head": 32,
    "mamba_d_state": 20,
    "mamba_chunk_size": 64,
}
DELTA = BASE | {"head_dim": 32, "linear_key_head_dim": 20, "linear_value_head_dim": 64}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
MROPE |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
QWEN3_5 = DELTA | {"layer_types": [LINEAR, FULL], "rope_parameters": MROPE}
QWEN3_5 |= {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
LFM2 = BASE | {"norm_eps": 1e-4, "conv_L_cache": 3, "rope_theta": 1e6}
LATENT = BASE | {"num_key_value_heads": 6, "kv_lora_rank": 44, "v_head_dim": 20}
LATENT |= {"qk_nope_head_dim": 18, "qk_rope_head_dim": 10, "moe_intermediate_size": 36}
LATENT |= {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "n_shared_experts": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 16}


def wrapped(model_type, text_type, text, vision, **more):
    text = text | {"model_type": text_type}
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **more}


FAMILIES = {
    "llama": BASE,
    "qwen2": BASE,
    "qwen3": BASE | {"head_dim": 24},
    "qwen3_moe": BASE | MOE | {"head_dim": 24, "norm_topk_prob": True, "num_experts": 7},
    "gemma2": GEMMA
    | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
    | {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"},
    "gemma3_text": GEMMA3
    | {"rope_local_base_freq": 500, "rope_theta": 1e6, "rope_scaling": None}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3": wrapped(
        "gemma3",
        "gemma3_text",
        GEMMA3 | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
    "gemma4": wrapped(  # as E2B
        "gemma4",
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB_SIZE}
        | {"use_double_wide_mlp": True, "num_global_key_value_heads": None, "num_experts": None},
        VISION | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16},
    ),
    "gemma4_text": GEMMA4  # as 26B-A4B
    | {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
    | {"num_key_value_heads": 6, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 44}
    | {"use_bidirectional_attention": "vision"},
    "gpt_oss": BASE
    | WINDOW
    | {"head_dim": 24, "layer_types": [SLIDING, FULL], "swiglu_limit": 7.0, "rope_theta": 150000}
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "experts_per_token": 2}
    | {"rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}},
    "mistral": BASE | WINDOW,
    "ministral3": BASE
    | {"head_dim": 24, "sliding_window": None}
    | {
        "rope_parameters": YARN
        | {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mistral3": wrapped(
        "mistral3",
        "mistral",
        BASE | {"head_dim": 24, "sliding_window": None, "rope_theta": 1e9},
        VISION | {"model_type": "pixtral", "head_dim": 8},
        tie_word_embeddings=False,
    ),
    "mixtral": BASE | {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": None},
    "phi3": BASE
    | {"hidden_size": 96, "partial_rotary_factor": 0.75, "sliding_window": 262144}
    | {"max_position_embeddings": 8192, "original_max_position_embeddings": 1024}
    | {
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1, 1, 1.2, 1.5, 2, 3],
            "long_factor": [1, 2, 4, 6, 8, 8],
        }
    },
    "granite": GRANITE,
    "smollm3": BASE
    | {"no_rope_layers": [1, 0], "layer_types": [FULL] * 2, "use_sliding_window": False}
    | {"sliding_window": None, "rope_theta": 5e6},
    "gpt2": TOKENS
    | {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 4200}
    | {"scale_attn_by_inverse_layer_idx": True},
    "idefics3": wrapped(
        "idefics3",
        "llama",
        BASE | {"architectures": ["VLlama3ForCausalLM"]},
        VISION,
        pad_token_id=257,
    ),
    "smolvlm": wrapped("smolvlm", "llama", BASE, VISION, pad_token_id=257),
    "qwen3_vl": wrapped(
        "qwen3_vl",
        "qwen3_vl_text",
        BASE
        | {"head_dim": 24, "rope_theta": 5e6}
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 3, 3]}},
        QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": wrapped(
        "qwen3_5",
        "qwen3_5_text",
        QWEN3_5 | {"tie_word_embeddings": True},
        QWEN_VISION,
        tie_word_embeddings=True,
    ),
    "qwen3_5_moe": wrapped(
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        QWEN3_5 | MOE | {"shared_expert_intermediate_size": 52},
        QWEN_VISION,
    ),
    "qwen3_next": DELTA
    | MOE
    | {"shared_expert_intermediate_size": 52, "mlp_only_layers": [1], "norm_topk_prob": False}
    | {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "use_sliding_window": False},
    "lfm2": LFM2
    | {"full_attn_idxs": [1], "block_ff_dim": 160, "block_multiple_of": 20, "conv_bias": True},
    "lfm2_moe": LFM2 | MOE | {"layer_types": ["conv", FULL], "num_dense_layers": 1},
    "granitemoehybrid": MAMBA
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "mamba_n_groups": 3}
    | {"position_embedding_type": "nope"},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 28, "n_routed_experts": 12, "num_experts_per_tok": 3}
    | {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "moe_layer_freq": 1}
    | {"rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": LATENT
    | {"q_lora_rank": None, "n_routed_experts": 6, "num_experts_per_tok": 2}
    | {"partial_rotary_factor": 1.0, "rope_theta": 1e6},
}


def config_of(family, **changes):
    return json.loads(json.dumps({"model_type": family} | FAMILIES[family] | changes))


def random_weight(random, name, shape, norm_offset):
    """Large enough that every op matters."""
    if "A_log" in name:
        return random.uniform(-4, 0.5, shape)
    if name.endswith(("put_min", "put_max")):
        return random.uniform(1, 3, shape) * (1 if name.endswith("max") else -1)
    if re.search(r"patch_embed(ding|.proj).weight", name):
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
    if re.search(r"(norm|ln_|ln\d|_ln).*weight|norm$|scale$|scalar$", name):
        return random.uniform(0.5, 1.5, shape) - norm_offset
    if len(shape) == 1 or "bias" in name or "conv1d" in name or "conv.weight" in name:
        return random.normal(0, 0.5, shape)
    return random.normal(0, 1.5 * shape[-1] ** -0.5, shape)


def write_family(folder, family, seed=0, **changes) -> Path:
    """Returns a bundle."""
    from hloserve.models.architectures import build_model, read_config
    from hloserve.models.exporting.checkpoint_export import convert, read_checkpoint
    from hloserve.models.exporting.weight_tree import WeightTree

    folder, random = _start(Path(folder) / "checkpoint"), np.random.default_rng(seed)
    write_json(folder / "config.json", config_of(family, **changes))
    config = read_config(folder / "config.json")
    weights = {
        name: random_weight(random, name, leaf.shape, config.norm_offset).astype(ml_dtypes.bfloat16)
        for name, leaf in WeightTree(build_model(config)).leaves.items()
    }
    save_file(weights, folder / "model.safetensors")
    (bundle := folder.with_name("bundle")).mkdir()
    convert(read_checkpoint(folder, rules={}), bundle, 32)
    return bundle


def write_published(folder, family, **changes) -> Path:
    """Returns a checkpoint. Its config.json is as written here, not as transformers would save."""
    import torch
    import transformers

    fields, random = config_of(family, **changes), np.random.default_rng(0)
    write_json(_start(folder) / "config.json", fields)
    model = reference_class(fields).from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        offset = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
        offset &= not re.search("vision_tower|visual", name)
        values = random_weight(random, name, tensor.shape, offset and "attn.norm" not in name)
        is_clamped = family == "gpt_oss" and name.endswith("gate_up_proj")
        tensor.copy_(torch.tensor(values * (4 if is_clamped else 1)))
    model.to(torch.bfloat16).save_pretrained(folder)
    write_json(folder / "config.json", fields | {"architectures": [type(model).__name__]})
    return folder


def reference_class(fields):
    import transformers

    is_wrapped = "text_config" in fields
    return (
        transformers.AutoModelForImageTextToText
        if is_wrapped
        else transformers.AutoModelForCausalLM
    )


def _start(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    return folder
