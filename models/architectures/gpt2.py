"""GPT-2: LayerNorm, learned positions and an MLP with no gate."""

from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from pydantic import AliasChoices, Field

from hloserve.hlo_tools.contract import Shard
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Architecture, Gguf, Rules, split_rows
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.basic import Embedding, LayerNorm, Linear
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.fields import Depth, Size
from hloserve.models.layers.gguf_keys import Metadata


class GPT2Config(DecoderConfig):
    vocab_size: Size = 50257
    hidden_size: Size = Field(768, validation_alias=AliasChoices("n_embd", "hidden_size"))
    intermediate_size: int = Field(0, ge=0, lt=2**31, validation_alias="n_inner")
    num_hidden_layers: Depth = Field(
        12, validation_alias=AliasChoices("n_layer", "num_hidden_layers")
    )
    num_attention_heads: Size = Field(
        12, validation_alias=AliasChoices("n_head", "num_attention_heads")
    )
    max_position_embeddings: Size = Field(
        1024, validation_alias=AliasChoices("n_positions", "max_position_embeddings")
    )
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu"] = "gelu_new"
    layer_norm_epsilon: float = Field(1e-5, ge=0)
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def norm(self, size: int | None = None) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.layer_norm_epsilon)


class PlainMLP(nnx.Module):
    def __init__(self, config: GPT2Config) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size or 4 * config.hidden_size
        self.c_fc = Linear(hidden, inner, Shard.COLUMN, has_bias=True)
        self.c_proj = Linear(inner, hidden, Shard.ROW, has_bias=True)
        self.is_exact = config.activation_function == "gelu"

    def __call__(self, x: Array) -> Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=not self.is_exact))


class GPT2(Decoder):
    def __init__(self, config: GPT2Config) -> None:
        def layer(index: int) -> Layer:
            scale = config.kv_shape[1] ** -0.5 if config.scale_attn_weights else 1
            scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
            attention = Attention(
                config, qkv_bias=True, output_bias=True, rotary=False, scale=scale
            )
            return Layer(config, attention, PlainMLP(config))

        super().__init__(config, [layer(index) for index in range(config.num_hidden_layers)])
        self.wpe = Embedding(config.hidden_size, config.max_position_embeddings, Shard.NONE)

    def embed(self, context: Context) -> Array:
        return super().embed(context) + self.wpe.lookup(context.batch.input_positions)


def rules(config: GPT2Config) -> Rules:
    return {
        r"\.attn\.bias$": None,  # the causal mask
        r"(?<=c_)(attn|proj|fc)\.weight": {r"\g<0>": np.transpose},
        r"^h\.": "layers.",
        r"\.attn\.c_proj": ".self_attn.o_proj",
        r"attn\.c_attn": split_rows({f"self_attn.{x}_proj": config.hidden_size for x in "qkv"}),
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "ln_f": "norm",
        "wte": "embed_tokens",
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    epsilon, size = file["attention.layer_norm_epsilon"], file["feed_forward_length"]
    return {"layer_norm_epsilon": epsilon, "n_inner": size, "mlp_bias": False}


def gguf_rules(config: GPT2Config) -> Rules:
    return {
        "attn_qkv": split_rows({f"attn_{x}": config.hidden_size for x in "qkv"}),
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
        "position_embd": "wpe",
    }


GGUF = Gguf("gpt2", "gpt2", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture({"gpt2": "GPT2LMHeadModel"}, GPT2Config, GPT2, rules, gguf=[GGUF])
