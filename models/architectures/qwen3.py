"""Qwen3: a norm on each query and key head."""

from hloserve.models.layers.architecture import Architecture, Gguf
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.windows import SwitchedWindowConfig


class Qwen3Config(SwitchedWindowConfig):
    max_position_embeddings: Size = 32768
    head_dim: Size = 128
    attention_bias: bool = False


def build(config: Qwen3Config) -> Decoder:
    def layer(index: int) -> Layer:
        bias, window = config.attention_bias, config.window(index)
        attention = Attention(
            config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, keeps_all=True
        )
        return Layer(config, attention, MLP(config))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


GGUF = Gguf("qwen3", "qwen3")
ARCHITECTURE = Architecture({"qwen3": "Qwen3ForCausalLM"}, Qwen3Config, build, gguf=[GGUF])
