"""Mistral and Ministral 3: windows, and queries that grow with the position."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from hloserve.models.layers.architecture import Architecture, Gguf, Wrapper, unpaired_heads
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.context import Context
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.layers.windows import WindowedConfig

_YARN = {  # of Ministral 3
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16384,
    "llama_4_scaling_beta": 0.1,
}
_MINISTRAL = {"head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}


class MistralConfig(WindowedConfig):
    in_rope_section = ("llama_4_scaling_beta", "max_position_embeddings")

    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 131072
    llama_4_scaling_beta: float = 0

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().given_fields(raw)
        if raw["model_type"] == "mistral":
            return fields
        rope = {} if fields.get("rope_scaling") else {"rope_parameters": _YARN}
        return _MINISTRAL | rope | {"sliding_window": None} | fields


class GrowingAttention(Attention):
    def __init__(self, config: MistralConfig, *, window: int) -> None:
        super().__init__(config, window=window)
        self.beta = config.llama_4_scaling_beta
        self.span = config.rope.original_max_position_embeddings

    def heads(self, x: Array, context: Context) -> tuple[Array, Array, Array]:
        q, k, v = super().heads(x, context)
        spans = (context.batch.input_positions // self.span).astype(jnp.float32)
        return q * (1 + self.beta * jnp.log1p(spans))[:, None, None], k, v


def build(config: MistralConfig) -> Decoder:
    kind = GrowingAttention if config.llama_4_scaling_beta else Attention
    windows = map(config.window, range(config.num_hidden_layers))
    return Decoder(config, [Layer(config, kind(config, window=w), MLP(config)) for w in windows])


def gguf_fields(file: Metadata) -> dict[str, Any]:
    rope, strength = file.rope(), file.get("rope.scaling.yarn_log_multiplier")
    return file.windows() | {
        "llama_4_scaling_beta": file.get("attention.temperature_scale"),
        "rope_parameters": rope | {"mscale": strength, "mscale_all_dim": strength},
    }


GGUF = Gguf("mistral3", "mistral", gguf_fields, unpaired_heads)
ARCHITECTURE = Architecture(
    {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"},
    MistralConfig,
    build,
    wrappers={"mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", True)},
    gguf=[GGUF],
)
