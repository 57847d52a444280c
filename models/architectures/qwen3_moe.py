"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from typing import Any

from pydantic import AliasChoices, Field

from hloserve.models.architectures import qwen3
from hloserve.models.layers.architecture import Architecture, Gguf
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, MixtureOfExperts
from hloserve.models.layers.fields import Size
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.layers.windows import SwitchedWindowConfig


class Qwen3MoeConfig(SwitchedWindowConfig):
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    num_experts: int = Field(
        128, ge=0, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def slides_by_default(self, layer: int) -> bool:
        return True

    def has_experts(self, layer: int) -> bool:
        is_sparse = layer not in self.mlp_only_layers and not (layer + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and is_sparse

    def check(self) -> None:
        super().check()
        if any(map(self.has_experts, range(self.num_hidden_layers))):
            self.check_at_most("num_experts_per_tok", "num_experts")


def build(config: Qwen3MoeConfig) -> Decoder:
    def layer(index: int) -> Layer:
        attention = qwen3.attention(config, config.attention_bias, config.window(index))
        if not config.has_experts(index):
            return Layer(config, attention, MLP(config))
        experts = Experts(config, config.num_experts, config.moe_intermediate_size)
        top_k, normalize = config.num_experts_per_tok, config.norm_topk_prob
        return Layer(config, attention, MixtureOfExperts(experts, top_k, normalize=normalize))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


def gguf_fields(file: Metadata) -> dict[str, Any]:
    file.get("expert_shared_feed_forward_length")  # some files have it, with no such expert
    return {
        "num_experts": file["expert_count"],
        "num_experts_per_tok": file["expert_used_count"],
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "norm_topk_prob": True,
        "mlp_only_layers": [i for i in file.layers if f"blk.{i}.ffn_up.weight" in file.shapes],
    }


GGUF = Gguf("qwen3moe", "qwen3_moe", gguf_fields)
ARCHITECTURE = Architecture(
    {"qwen3_moe": "Qwen3MoeForCausalLM"}, Qwen3MoeConfig, build, gguf=[GGUF]
)
