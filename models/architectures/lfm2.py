"""LFM2: a gated short convolution in most layers. Its MoE form routes by a sigmoid."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from hloserve.common.errors import HloserveError
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import NUMBERED_MATRICES, Architecture, Gguf, Rules
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.convolution import GatedConvolution, taps_first
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, SigmoidMixture
from hloserve.models.layers.fields import Count, Factor, Size
from hloserve.models.layers.gguf_keys import SIGMOID, Metadata


class Lfm2Config(DecoderConfig):
    default_theta = 1_000_000.0

    intermediate_size: Size = Field(
        validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    num_key_value_heads: Size = 8
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Size = 128000
    rms_norm_eps: float = Field(1e-5, ge=0, validation_alias="norm_eps")
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    layer_types: tuple[Literal["full_attention", "conv"], ...] | None = None
    full_attn_idxs: tuple[int, ...] | None = None
    conv_bias: bool = False
    conv_L_cache: Annotated[int, Field(ge=2, le=64)] = 3
    # Only for lfm2.
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Factor | None = 1
    block_multiple_of: Size = 256
    # Only for lfm2_moe.
    num_dense_layers: Count = 2
    num_experts: Count = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1

    nullable = ("block_ffn_dim_multiplier",)

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is None or layer in self.full_attn_idxs
        return self.layer_types[layer] != "conv"

    @property
    def dense_size(self) -> int:
        if self.model_type == "lfm2_moe" or not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size, unit = 2 * self.intermediate_size // 3, self.block_multiple_of
        factor = self.block_ffn_dim_multiplier
        return size if factor is None else -(-int(factor * size) // unit) * unit

    def check(self) -> None:
        super().check()
        self.check_layers("layer_types")
        self.check_at_most("num_experts_per_tok", "num_experts")


def build(config: Lfm2Config) -> Decoder:
    def mlp(index: int) -> nnx.Module:
        if config.model_type == "lfm2" or index < config.num_dense_layers:
            return MLP(config, config.dense_size)
        return SigmoidMixture(
            Experts(config, config.num_experts, config.moe_intermediate_size),
            config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            epsilon=1e-6,
            steers=config.use_expert_bias,
        )

    def layer(index: int) -> Layer:
        sizes = config.hidden_size, config.conv_L_cache, config.conv_bias
        mixer = (
            Attention(config, qk_norm=True) if config.attends(index) else GatedConvolution(*sizes)
        )
        return Layer(config, mixer, mlp(index))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


def rules(config: Lfm2Config) -> Rules:
    return {
        r"(?<=\d\.)conv": "self_attn",
        r"conv\.weight": {"conv.weight": taps_first},
        "out_proj": "o_proj",
        r"(?<=\b[qk]_)layernorm": "norm",
        "operator_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "embedding_norm": "norm",
        "feed_forward": "mlp",
        **NUMBERED_MATRICES,
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    heads = file.per_layer("attention.head_count_kv")
    if file.get("expert_gating_func", SIGMOID) != SIGMOID:
        raise HloserveError("expert_gating_func is not a sigmoid, which is not implemented")
    return {
        "num_key_value_heads": max(heads) or 1,
        "layer_types": file.layer_types(heads, "full_attention", "conv"),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": file.has("shortconv.conv.bias"),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        **file.fields(
            norm_eps="attention.layer_norm_rms_epsilon",
            conv_L_cache="shortconv.l_cache",
            num_dense_layers="leading_dense_block_count",
            num_experts="expert_count",
            num_experts_per_tok="expert_used_count",
            moe_intermediate_size="expert_feed_forward_length",
        ),
    }


def gguf_rules(config: Lfm2Config) -> Rules:
    return {
        "shortconv": "self_attn",
        r"conv\.weight": {"conv.weight": np.transpose},
        "out_proj": "o_proj",
        "token_embd_norm": "output_norm",
    }


NAMES = {"lfm2": "Lfm2ForCausalLM", "lfm2_moe": "Lfm2MoeForCausalLM"}
GGUF = [
    Gguf("lfm2", "lfm2", gguf_fields, gguf_rules),
    Gguf("lfm2moe", "lfm2_moe", gguf_fields, gguf_rules),
]
ARCHITECTURE = Architecture(NAMES, Lfm2Config, build, rules, gguf=GGUF)
