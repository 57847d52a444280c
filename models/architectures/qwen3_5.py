"""Qwen3.5 and Qwen3-Next: the gated delta rule in most layers, and gated attention."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from hloserve.models.layers.architecture import Architecture, Gguf, Rules, Wrapper, split_rows
from hloserve.models.layers.attention import GatedAttention
from hloserve.models.layers.convolution import taps_first
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, GatedOutputMLP, MixtureOfExperts
from hloserve.models.layers.fields import Count, Size
from hloserve.models.layers.gated_delta import GatedDelta, GatedDeltaConfig
from hloserve.models.layers.gguf_keys import STATE_NAMES, Metadata, less_one

_MOE = {"num_key_value_heads": 2, "intermediate_size": 5632, "num_experts": 256}
_DEFAULTS = {
    "qwen3_5_moe_text": _MOE,
    "qwen3_next": _MOE | {"num_experts": 512, "num_experts_per_tok": 10},
}


class Qwen35Config(GatedDeltaConfig):
    norm_offset = 1
    in_rope_section = ("mrope_section", "mrope_interleaved")

    mrope_section: tuple[Count, Count, Count] = (11, 11, 10)
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    full_attention_interval: Size = 4
    num_experts: Count = 0
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        defaults = _DEFAULTS.get(raw["model_type"], {})
        return {"partial_rotary_factor": 0.25, **defaults, **super().given_fields(raw)}

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    def check(self) -> None:
        super().check()
        self.check_layers("layer_types")
        if self.num_experts:
            self.check_at_most("num_experts_per_tok", "num_experts")


def layer(config: Qwen35Config, index: int, attends: bool) -> Layer:
    mixer = GatedAttention(config, config.attention_bias) if attends else GatedDelta(config)
    is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    if is_dense or not config.num_experts:
        return Layer(config, mixer, MLP(config))
    experts = Experts(config, config.num_experts, config.moe_intermediate_size)
    top_k, normalize = config.num_experts_per_tok, config.norm_topk_prob
    shared = GatedOutputMLP(config, config.shared_expert_intermediate_size)
    mixture = MixtureOfExperts(experts, top_k, normalize=normalize, shared=shared)
    return Layer(config, mixer, mixture)


def build(config: Qwen35Config) -> Decoder:
    layers = [layer(config, i, config.attends(i)) for i in range(config.num_hidden_layers)]
    return Decoder(config, layers, rope_sections=config.mrope_section)


def rules(config: Qwen35Config) -> Rules:
    """Qwen3-Next fuses the delta rule's projections, a key head at a time."""
    groups, key, size = config.linear_num_key_heads, config.linear_key_head_dim, config.head_dim
    heads = config.linear_num_value_heads // groups
    value = heads * config.linear_value_head_dim
    parts = split_rows({"q": key, "k": key, "v": value, "z": value}, groups)
    return {
        "linear_attn": "self_attn",
        "q_proj": split_rows({"q_proj": size, "gate_proj": size}, config.num_attention_heads),
        "in_proj_qkvz": {
            "in_proj_qkv": lambda a: np.concatenate([parts[name](a) for name in "qkv"]),
            "in_proj_z": parts["z"],
        },
        "in_proj_ba": split_rows({"in_proj_b": heads, "in_proj_a": heads}, groups),
        r"conv1d\.weight": {"conv1d.weight": taps_first},
        "shared_expert_gate": "shared_experts.gate",
        r"shared_expert\.": "shared_experts.",
    }


def gguf_fields(file: Metadata, is_tiled: bool = True) -> dict[str, Any]:
    flags, heads = file.get("attention.recurrent_layers"), file["ssm.time_step_rank"]
    return {
        "layer_types": flags and file.layer_types(flags, "linear_attention", "full_attention"),
        "mrope_section": file.get("rope.dimension_sections", [])[:3] or None,
        "linear_heads_are_tiled": is_tiled,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file["ssm.inner_size"] // heads,
        "num_experts": file.get("expert_count", 0),
        "mlp_only_layers": [i for i in file.layers if f"blk.{i}.ffn_up.weight" in file.shapes],
        **file.fields(
            full_attention_interval="full_attention_interval",
            linear_conv_kernel_dim="ssm.conv_kernel",
            linear_key_head_dim="ssm.state_size",
            linear_num_key_heads="ssm.group_count",
            num_experts_per_tok="expert_used_count",
            moe_intermediate_size="expert_feed_forward_length",
            shared_expert_intermediate_size="expert_shared_feed_forward_length",
        ),
    }


def gguf_rules(config: Qwen35Config) -> Rules:
    fused = rules(config)
    return STATE_NAMES | {
        r"(?<!ssm_)norm\.weight": less_one,
        "post_attention_norm": "ffn_norm",
        r"attn_q(?=\.)": "self_attn.q_proj",
        "q_proj": fused["q_proj"],
        "attn_qkv": "self_attn.in_proj_qkv",
        "attn_gate": "self_attn.in_proj_z",
        r"ssm_(a(?=lpha)|b(?=eta)|ba)\w*": r"self_attn.in_proj_\1",
        "ssm_in": "self_attn.in_proj_qkvz",
        "in_proj_qkvz": fused["in_proj_qkvz"],
        "in_proj_ba": fused["in_proj_ba"],
        "ssm_norm": "self_attn.norm",
        "ffn_gate_inp_shexp": {"mlp.shared_experts.gate": lambda a: a.reshape(1, -1)},
    }


NAMES = {
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
}
WRAPPERS = {
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", False),
}
GGUF = [
    Gguf("qwen35", "qwen3_5_text", gguf_fields, gguf_rules),
    Gguf("qwen35moe", "qwen3_5_moe_text", gguf_fields, gguf_rules),
    Gguf("qwen3next", "qwen3_next", lambda file: gguf_fields(file, is_tiled=False), gguf_rules),
]
ARCHITECTURE = Architecture(
    NAMES, Qwen35Config, build, rules, WRAPPERS, lambda config: layer(config, 0, attends=True), GGUF
)
