"""SmolLM3: Llama's shape, with no rotary positions in some layers."""

from hloserve.models.layers.architecture import Architecture, Gguf, unpaired_heads
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.windows import SwitchedWindowConfig


class SmolLM3Config(SwitchedWindowConfig):
    default_theta = 2_000_000.0

    num_key_value_heads: Size = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    sliding_window: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layers: tuple[bool, ...] | None = None  # despite its name, true where a layer has it
    no_rope_layer_interval: Size = 4

    def has_rotary(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval > 0
        return self.no_rope_layers[layer]

    def slides_by_default(self, layer: int) -> bool:
        return not self.has_rotary(layer)

    def check(self) -> None:
        self.check_layers("no_rope_layers")
        super().check()


def build(config: SmolLM3Config) -> Decoder:
    def layer(index: int) -> Layer:
        bias, rotary, window = config.attention_bias, config.has_rotary(index), config.window(index)
        attention = Attention(config, qkv_bias=bias, output_bias=bias, rotary=rotary, window=window)
        return Layer(config, attention, MLP(config, bias=config.mlp_bias))

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


GGUF = Gguf("smollm3", "smollm3", rules=unpaired_heads)
ARCHITECTURE = Architecture({"smollm3": "SmolLM3ForCausalLM"}, SmolLM3Config, build, gguf=[GGUF])
