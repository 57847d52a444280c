"""Phi-3 and Phi-4: fused projections, partial rotary and LongRoPE."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from hloserve.models.layers.architecture import Architecture, Gguf, Rules, split_rows
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.feed_forward import MLP
from hloserve.models.layers.fields import Size
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.layers.rope import Rope
from hloserve.models.layers.windows import WindowedConfig


class Phi3Config(WindowedConfig):
    max_position_embeddings: Size = 4096
    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Size | None = None
    partial_rotary_factor: float = 1

    def ropes(self, fields: Mapping[str, Any]) -> dict[str, Rope]:
        """The first checkpoints have two other names for LongRoPE."""
        fields = {"original_max_position_embeddings": 4096, **fields}
        for name in ("rope_parameters", "rope_scaling"):
            if fields[name].get("rope_type", fields[name].get("type")) in ("su", "yarn"):
                fields[name] = fields[name] | {"rope_type": "longrope"}
        return super().ropes(fields)


def build(config: Phi3Config) -> Decoder:
    windows = map(config.window, range(config.num_hidden_layers))
    return Decoder(
        config, [Layer(config, Attention(config, window=w), MLP(config)) for w in windows]
    )


def rules(config: Phi3Config) -> Rules:
    (kv_heads, size), inner = config.kv_shape, config.intermediate_size
    heads = {"q_proj": config.num_attention_heads, "k_proj": kv_heads, "v_proj": kv_heads}
    return {
        "qkv_proj": split_rows({name: count * size for name, count in heads.items()}),
        "gate_up_proj": split_rows({"gate_proj": inner, "up_proj": inner}),
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    rope, factor = file.rope(), file.get("rope.scaling.attn_factor")
    if "rope_factors_long.weight" in file.shapes:
        sets = {f"{x}_factor": file.numbers(f"rope_factors_{x}.weight") for x in ("short", "long")}
        rope |= sets | {"rope_type": "longrope", "attention_factor": factor}
    original = file.fields(original_max_position_embeddings="rope.scaling.original_context_length")
    return file.windows() | original | {"rope_parameters": rope}


def gguf_rules(config: Phi3Config) -> Rules:
    return {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj", **rules(config)}


GGUF = Gguf("phi3", "phi3", gguf_fields, gguf_rules, strips_after_controls=True)
ARCHITECTURE = Architecture({"phi3": "Phi3ForCausalLM"}, Phi3Config, build, rules, gguf=[GGUF])
