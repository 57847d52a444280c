"""Qwen2 and Qwen2.5: biases on q, k and v."""

from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import Size
from hloserve.models.layers.decoder import Architecture, Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.windows import WindowedConfig


class Qwen2Config(WindowedConfig):
    max_position_embeddings: Size = 32768


def build(config: Qwen2Config) -> Decoder:
    def layer(index: int) -> Layer:
        attention = Attention(config, qkv_bias=True, window=config.window(index))
        return Layer(config, attention, MLP(config))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


ARCHITECTURE = Architecture({"qwen2": "Qwen2ForCausalLM"}, Qwen2Config, build)
