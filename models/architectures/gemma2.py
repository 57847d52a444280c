"""Gemma 2: norms around each branch, a window in every other layer, and soft caps."""

from typing import Any

from pydantic import Field

from hloserve.models.layers.architecture import Architecture, Gguf, Rules
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.basic import Activation
from hloserve.models.layers.decoder import Decoder, Layer, SandwichLayer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Factor, Size
from hloserve.models.layers.gguf_keys import SANDWICH_NAMES, Metadata, less_one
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


def gguf_fields(file: Metadata) -> dict[str, Any]:
    # No key holds the scale. Only the 27B model, of 46 layers, does not take it from its heads.
    size = file["embedding_length"] // file["attention.head_count"]
    return file.windows() | {
        "query_pre_attn_scalar": size if len(file.layers) == 46 else file["attention.key_length"],
        **file.fields(
            **{f"{x}_logit_softcapping": f"{x}_logit_softcapping" for x in ("attn", "final")}
        ),
    }


def gguf_rules(config: Gemma2Config) -> Rules:
    return {r"norm\.weight": less_one, **SANDWICH_NAMES}


GGUF = Gguf("gemma2", "gemma2", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture({"gemma2": "Gemma2ForCausalLM"}, Gemma2Config, build, gguf=[GGUF])
