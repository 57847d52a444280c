"""Granite: multipliers throughout. Granite 4 adds Mamba-2 layers and experts."""

from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import (
    Architecture,
    Gguf,
    Rules,
    split_rows,
    unpaired_heads,
)
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, MixtureOfExperts
from hloserve.models.layers.fields import Count, Factor, Size
from hloserve.models.layers.gguf_keys import STATE_NAMES, Metadata
from hloserve.models.layers.mamba import Mamba, MambaConfig


class GraniteConfig(MambaConfig):
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: Factor = 1
    attention_multiplier: Factor = 1
    residual_multiplier: Factor = 1
    logits_scaling: Factor = 1
    # The rest is read only for granitemoehybrid.
    layer_types: (
        tuple[Literal["mamba", "linear_attention", "attention", "full_attention"], ...] | None
    ) = Field(None, validation_alias=AliasChoices("layer_types", "layers_block_type"))
    position_embedding_type: Literal["rope", "nope"] = "nope"
    shared_intermediate_size: Size = 1024
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @property
    def is_hybrid(self) -> bool:
        return self.model_type == "granitemoehybrid"

    def has_mamba(self, layer: int) -> bool:
        kind = "mamba" if self.layer_types is None else self.layer_types[layer]
        return self.is_hybrid and kind in ("mamba", "linear_attention")

    def check(self) -> None:
        self.check_layers("layer_types")
        has_mamba = any(map(self.has_mamba, range(self.num_hidden_layers)))
        (MambaConfig if has_mamba else DecoderConfig).check(self)
        if self.is_hybrid and self.num_local_experts:
            self.check_at_most("num_experts_per_tok", "num_local_experts")


def build(config: GraniteConfig) -> Decoder:
    def mixer(index: int) -> nnx.Module:
        if config.has_mamba(index):
            return Mamba(config)
        bias, scale = config.attention_bias, config.attention_multiplier
        rotary = not config.is_hybrid or config.position_embedding_type == "rope"
        return Attention(config, qkv_bias=bias, output_bias=bias, rotary=rotary, scale=scale)

    def mlp() -> nnx.Module:
        if not config.is_hybrid:
            return MLP(config, bias=config.mlp_bias)
        shared = MLP(config, config.shared_intermediate_size)
        if not config.num_local_experts:
            return shared
        experts = Experts(config, config.num_local_experts, config.intermediate_size)
        return MixtureOfExperts(experts, config.num_experts_per_tok, shared=shared)

    indices = range(config.num_hidden_layers)
    layers = [Layer(config, mixer(i), mlp(), config.residual_multiplier) for i in indices]
    return Decoder(
        config,
        layers,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def rules(config: GraniteConfig) -> Rules:
    shared = "mlp.shared_experts" if config.num_local_experts else "mlp"
    inner = config.shared_intermediate_size
    return {
        r"\.mamba\.": ".self_attn.",
        **config.mamba_rules,
        r"shared_mlp\.input_linear": split_rows(
            {f"{shared}.gate_proj": inner, f"{shared}.up_proj": inner}
        ),
        r"shared_mlp\.output_linear": f"{shared}.down_proj",
        r"input_linear\.weight": "experts.gate_up_proj",
        r"output_linear\.weight": "experts.down_proj",
        r"router(\.layer)?": "gate",
        "block_sparse_moe": "mlp",
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    heads, hidden = file.per_layer("attention.head_count_kv"), file["embedding_length"]
    shared, experts = file.get("expert_shared_feed_forward_length"), file.get("expert_count", 0)
    return {
        "num_key_value_heads": max(heads) or None,
        "layer_types": file.layer_types(heads, "attention", "mamba"),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "attention_multiplier": file.get("attention.scale")
        or (hidden // file["attention.head_count"]) ** -0.5,
        "intermediate_size": (not experts and shared) or file["feed_forward_length"],
        "shared_intermediate_size": shared or file["feed_forward_length"],
        "num_local_experts": experts,
        "mamba_expand": file.get("ssm.inner_size", hidden) // hidden,
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        **file.fields(
            embedding_multiplier="embedding_scale",
            residual_multiplier="residual_scale",
            logits_scaling="logit_scale",
            num_experts_per_tok="expert_used_count",
            mamba_n_heads="ssm.time_step_rank",
            mamba_n_groups="ssm.group_count",
            mamba_d_state="ssm.state_size",
            mamba_d_conv="ssm.conv_kernel",
        ),
    }


def gguf_rules(config: GraniteConfig) -> Rules:
    return {
        **unpaired_heads(config),
        **STATE_NAMES,
        "ssm_in": split_rows({f"self_attn.{n}": size for n, size in config.mamba_sizes.items()}),
        "ssm_d$": {"self_attn.D": np.ravel},
        r"ssm_norm\.weight": {"self_attn.norm": np.ravel},
    }


NAMES = {"granite": "GraniteForCausalLM", "granitemoehybrid": "GraniteMoeHybridForCausalLM"}
GGUF = [
    Gguf("granite", "granite", gguf_fields, gguf_rules),
    Gguf("granitehybrid", "granitemoehybrid", gguf_fields, gguf_rules),
]
ARCHITECTURE = Architecture(NAMES, GraniteConfig, build, rules, gguf=GGUF)
