"""Gemma 2: norms around each branch, a window in every other layer, and soft caps."""

from pydantic import Field

from hloserve.models.layers.architecture import Architecture
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import Activation
from hloserve.models.layers.decoder import Decoder, Layer, SandwichLayer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Factor, Size
from hloserve.models.layers.windows import WindowedConfig


class Gemma2Config(WindowedConfig):
    norm_offset = 1
    nullable = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")

    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Factor = 256
    attn_logit_softcapping: Factor | None = 50
    final_logit_softcapping: Factor | None = 30

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


def build(config: Gemma2Config) -> Decoder:
    def layer(index: int) -> Layer:
        attention = Attention(
            config,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=config.window(index),
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping,
        )
        return SandwichLayer(config, attention, MLP(config))

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return Decoder(config, layers, embedding_scale=scale, soft_cap=cap)


ARCHITECTURE = Architecture({"gemma2": "Gemma2ForCausalLM"}, Gemma2Config, build)
