"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from pydantic import AliasChoices, Field

from hloserve.common.errors import HloserveError
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import Size
from hloserve.models.layers.decoder import Architecture, Decoder, Layer
from hloserve.models.layers.feed_forward import MLP, Experts, MixtureOfExperts
from hloserve.models.layers.windows import WindowedConfig


class Qwen3MoeConfig(WindowedConfig):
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
        if not any(map(self.has_experts, range(self.num_hidden_layers))):
            return
        if self.num_experts_per_tok > self.num_experts:
            raise HloserveError(
                f"num_experts_per_tok is {self.num_experts_per_tok}; it must be at most "
                f"num_experts, which is {self.num_experts}"
            )
        if self.activation != "silu":
            raise HloserveError(f"hidden_act is {self.hidden_act!r}; experts support only silu")


def build(config: Qwen3MoeConfig) -> Decoder:
    def layer(index: int) -> Layer:
        bias, window = config.attention_bias, config.window(index)
        attention = Attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
        if not config.has_experts(index):
            return Layer(config, attention, MLP(config))
        sizes = config.num_experts, config.hidden_size, config.moe_intermediate_size
        experts = Experts(*sizes, top_k=config.num_experts_per_tok, normalize=config.norm_topk_prob)
        return Layer(config, attention, MixtureOfExperts(experts))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


ARCHITECTURE = Architecture({"qwen3_moe": "Qwen3MoeForCausalLM"}, Qwen3MoeConfig, build)
