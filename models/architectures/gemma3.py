"""Gemma 3: norms around each branch and on heads, and windows with their own rotary table."""

from typing import Any

from hloserve.models.layers.architecture import Architecture, Gguf, Rules, Wrapper
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer, SandwichLayer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Factor, Size
from hloserve.models.layers.gguf_keys import SANDWICH_NAMES, Metadata, less_one
from hloserve.models.layers.two_ropes import TwoRopeConfig


class Gemma3Config(TwoRopeConfig):
    """The published multimodal configs give only what differs from these."""

    norm_offset = 1

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Factor = 256
    final_logit_softcapping: Factor | None = None


def build(config: Gemma3Config) -> Decoder:
    def layer(index: int) -> Layer:
        attention = Attention(
            config.for_layer(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            window=config.window(index),
            scale=config.query_pre_attn_scalar**-0.5,
        )
        attention.is_mutual = True
        return SandwichLayer(config, attention, MLP(config))

    layers = list(map(layer, range(config.num_hidden_layers)))
    cap = config.final_logit_softcapping
    return Decoder(config, layers, embedding_scale=config.hidden_size**0.5, soft_cap=cap)


def gguf_fields(file: Metadata) -> dict[str, Any]:
    # No key holds the scale. Only the 27B model, of 62 layers, does not take it from its heads.
    size = file["embedding_length"] // file["attention.head_count"]
    windows, local = file.windows(), file.fields(rope_theta="rope.freq_base_swa")
    return windows | {
        "query_pre_attn_scalar": size if len(file.layers) == 62 else file["attention.key_length"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "sliding_window_pattern": 6 if windows["sliding_window"] else 1,
        "rope_parameters": {"full_attention": file.rope(), "sliding_attention": local},
    }


def gguf_rules(config: Gemma3Config) -> Rules:
    return {r"norm\.weight": less_one, **SANDWICH_NAMES}


GGUF = Gguf("gemma3", "gemma3_text", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture(
    {"gemma3_text": "Gemma3ForCausalLM"},
    Gemma3Config,
    build,
    wrappers={"gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", True)},
    gguf=[GGUF],
)
