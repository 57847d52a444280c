"""Qwen3: a norm on each query and key head."""

from hloserve.models.layers.architecture import Architecture, Gguf
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.windows import SwitchedWindowConfig


class Qwen3Config(SwitchedWindowConfig):
    max_position_embeddings: Size = 32768
    head_dim: Size = 128
    attention_bias: bool = False


def attention(config: DecoderConfig, bias: bool, window: int = 0) -> Attention:
    """Qwen3-MoE and Qwen3-VL have it too."""
    return Attention(
        config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, keeps_all=True
    )


def build(config: Qwen3Config) -> Decoder:
    windows = map(config.window, range(config.num_hidden_layers))
    mixers = (attention(config, config.attention_bias, window) for window in windows)
    return Decoder(config, [Layer(config, mixer, MLP(config)) for mixer in mixers])


GGUF = Gguf("qwen3", "qwen3")
ARCHITECTURE = Architecture({"qwen3": "Qwen3ForCausalLM"}, Qwen3Config, build, gguf=[GGUF])
