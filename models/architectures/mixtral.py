"""Mixtral: experts in every layer."""

from typing import Any

from pydantic import AliasChoices, Field

from hloserve.models.layers.architecture import (
    NUMBERED_MATRICES,
    Architecture,
    Gguf,
    Rules,
    unpaired_heads,
)
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import Experts, MixtureOfExperts
from hloserve.models.layers.fields import Count, Size
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.layers.windows import WindowedConfig


class MixtralConfig(WindowedConfig):
    default_theta = 1_000_000.0

    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Size | None = None
    num_local_experts: Count = Field(
        8, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 2

    def check(self) -> None:
        super().check()
        self.check_at_most("num_experts_per_tok", "num_local_experts")


def build(config: MixtralConfig) -> Decoder:
    def layer(index: int) -> Layer:
        experts = Experts(config, config.num_local_experts, config.intermediate_size)
        mixture = MixtureOfExperts(experts, config.num_experts_per_tok)
        return Layer(config, Attention(config, window=config.window(index)), mixture)

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


def rules(config: MixtralConfig) -> Rules:
    return {"block_sparse_moe": "mlp", **NUMBERED_MATRICES}


def gguf_fields(file: Metadata) -> dict[str, Any]:
    experts = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
    return file.fields(**experts)


GGUF = Gguf("llama", "mixtral", gguf_fields, unpaired_heads, needs="expert_count")
ARCHITECTURE = Architecture(
    {"mixtral": "MixtralForCausalLM"}, MixtralConfig, build, rules, gguf=[GGUF]
)
