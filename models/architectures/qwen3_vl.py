"""The text model of Qwen3-VL: Qwen3, where an image's tokens have positions on three axes."""

from typing import Any

from hloserve.models.architectures import qwen3
from hloserve.models.layers.architecture import Architecture, Gguf, Wrapper
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Count, Size
from hloserve.models.layers.gguf_keys import Metadata


class Qwen3VLConfig(DecoderConfig):
    default_theta = 500_000.0
    in_rope_section = ("mrope_section", "mrope_interleaved")

    mrope_section: tuple[Count, Count, Count] = (24, 20, 20)
    max_position_embeddings: Size = 128000
    head_dim: Size = 128
    attention_bias: bool = False


def build(config: Qwen3VLConfig) -> Decoder:
    layers = [
        Layer(config, qwen3.attention(config, config.attention_bias), MLP(config))
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(config, layers, rope_sections=config.mrope_section)


def gguf_fields(file: Metadata) -> dict[str, Any]:
    file.get("n_deepstack_layers")  # the tower's file says it too
    return {"mrope_section": file["rope.dimension_sections"][:3]}


ARCHITECTURE = Architecture(
    {"qwen3_vl_text": "Qwen3VLTextModel"},
    Qwen3VLConfig,
    build,
    wrappers={"qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", False)},
    gguf=[Gguf("qwen3vl", "qwen3_vl_text", gguf_fields)],
)
