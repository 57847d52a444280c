"""Qwen2 and Qwen2.5: biases on q, k and v."""

from hloserve.models.layers.architecture import Architecture, Gguf
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.windows import SwitchedWindowConfig


class Qwen2Config(SwitchedWindowConfig):
    max_position_embeddings: Size = 32768


def build(config: Qwen2Config) -> Decoder:
    def layer(index: int) -> Layer:
        attention = Attention(config, qkv_bias=True, window=config.window(index), keeps_all=True)
        return Layer(config, attention, MLP(config))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


GGUF = Gguf("qwen2", "qwen2")
ARCHITECTURE = Architecture({"qwen2": "Qwen2ForCausalLM"}, Qwen2Config, build, gguf=[GGUF])
