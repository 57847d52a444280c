"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from hloserve.models.layers.architecture import Architecture, Gguf, Rules
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import Experts, MixtureOfExperts
from hloserve.models.layers.fields import Count, Size
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.layers.rope import Rope
from hloserve.models.layers.windows import WindowedConfig

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(WindowedConfig):
    default_theta = 150_000.0

    num_key_value_heads: Size = 8
    head_dim: Size = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: Count = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 4
    swiglu_alpha: Annotated[float, Field(ge=1.702, le=1.702)] = 1.702  # the kernel has these two
    swiglu_limit: Annotated[float, Field(ge=7, le=7)] = 7

    def ropes(self, fields: Mapping[str, Any]) -> dict[str, Rope]:
        is_given = fields["rope_parameters"] or fields["rope_scaling"]
        return super().ropes(fields if is_given else {**fields, "rope_parameters": _YARN})

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def check(self) -> None:
        super().check()
        self.check_at_most("num_experts_per_tok", "num_local_experts")


def build(config: GptOssConfig) -> Decoder:
    def layer(index: int) -> Layer:
        bias, window = config.attention_bias, config.window(index)
        attention = Attention(config, qkv_bias=bias, output_bias=bias, window=window, sinks=True)
        sizes = config.num_local_experts, config.intermediate_size
        experts = Experts(config, *sizes, activation="clamped_silu", bias=True)
        return Layer(
            config, attention, MixtureOfExperts(experts, config.num_experts_per_tok, bias=True)
        )

    return Decoder(config, [layer(index) for index in range(config.num_hidden_layers)])


def rules(config: GptOssConfig) -> Rules:
    """Experts are saved with their inputs first, and with gates and values in turn."""
    return {
        r"mlp\.router": "mlp.gate",
        "down_proj$": {"down_proj": lambda a: a.mT},
        "down_proj_blocks": "down_proj",  # in MXFP4, outputs come first
        "gate_up_proj_blocks": {"gate_proj": lambda a: a[:, ::2], "up_proj": lambda a: a[:, 1::2]},
        "down_proj_bias": "biases.2",
        "gate_up_proj$": {"gate_proj": lambda a: a.mT[:, ::2], "up_proj": lambda a: a.mT[:, 1::2]},
        "gate_up_proj_bias": {"biases.0": lambda a: a[:, ::2], "biases.1": lambda a: a[:, 1::2]},
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    rope = file.rope()
    return file.windows() | {
        "intermediate_size": file["expert_feed_forward_length"],
        "num_local_experts": file["expert_count"],
        "num_experts_per_tok": file["expert_used_count"],
        "rope_parameters": rope | ({"truncate": False} if rope.get("rope_type") == "yarn" else {}),
    }


def gguf_rules(config: GptOssConfig) -> Rules:
    names = enumerate(("gate", "up", "down"))
    return {
        "post_attention_norm": "ffn_norm",
        r"attn_sinks\.weight": "self_attn.sinks",
        **{rf"ffn_{name}_exps\.bias": f"mlp.experts.biases.{i}" for i, name in names},
    }


GGUF = Gguf("gpt-oss", "gpt_oss", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture(
    {"gpt_oss": "GptOssForCausalLM"}, GptOssConfig, build, rules, gguf=[GGUF]
)
