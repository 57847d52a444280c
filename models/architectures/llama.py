"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from hloserve.models.layers.architecture import Architecture, Gguf, Wrapper, unpaired_heads
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size


class LlamaConfig(DecoderConfig):
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False


def build(config: LlamaConfig) -> Decoder:
    def layer() -> Layer:
        bias = config.attention_bias
        attention = Attention(config, qkv_bias=bias, output_bias=bias)
        return Layer(config, attention, MLP(config, bias=config.mlp_bias))

    return Decoder(config, [layer() for _ in range(config.num_hidden_layers)])


GGUF = Gguf("llama", "llama", rules=unpaired_heads)
WRAPPERS = {
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", False),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", False),
}
ARCHITECTURE = Architecture(
    {"llama": "LlamaForCausalLM"}, LlamaConfig, build, wrappers=WRAPPERS, gguf=[GGUF]
)
