"""Gemma 4: per-layer embeddings, shared KV, wider heads in global layers, and experts."""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import Field

from hloserve.common.errors import HloserveError
from hloserve.models.layers.architecture import Architecture, Gguf, Rules, Wrapper
from hloserve.models.layers.basic import weight, wide
from hloserve.models.layers.context import Context
from hloserve.models.layers.decoder import Decoder, SandwichLayer
from hloserve.models.layers.feed_forward import MLP, Experts, NormedRouter
from hloserve.models.layers.fields import Count, Factor, Size
from hloserve.models.layers.gguf_keys import SANDWICH_NAMES, Metadata
from hloserve.models.layers.layer_inputs import LayerInputGate, LayerInputs
from hloserve.models.layers.rope import Rope
from hloserve.models.layers.shared_attention import SharingAttention, SharingConfig

_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class Gemma4Config(SharingConfig):
    max_position_embeddings: Size = 131072
    sliding_window: Size = 512
    tie_word_embeddings: bool = True
    pad_token_id: int = Field(0, ge=0, lt=2**31)
    use_double_wide_mlp: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    final_logit_softcapping: Factor | None = None
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Size = 1
    moe_intermediate_size: Size = 1

    def ropes(self, fields: Mapping[str, Any]) -> dict[str, Rope]:
        sections = fields["rope_parameters"] or {"full_attention": _PROPORTIONAL}
        return super().ropes({**fields, "rope_parameters": sections})

    def slides(self, layer: int) -> bool:
        return layer + 1 < self.num_hidden_layers and super().slides(layer)

    def check(self) -> None:
        super().check()
        if self.enable_moe_block:
            self.check_at_most("top_k_experts", "num_experts")
        if self.hidden_size_per_layer_input:
            self.check_at_most("vocab_size", "vocab_size_per_layer_input")


class Gemma4Layer(SandwichLayer):
    def __init__(self, config: Gemma4Config, index: int) -> None:
        is_wide = config.use_double_wide_mlp and config.borrows(index)
        mlp = MLP(config, config.intermediate_size << is_wide)
        super().__init__(config, SharingAttention(config, index), mlp)
        self.self_attn.is_mutual = bool(config.use_bidirectional_attention) and config.slides(index)
        size = config.hidden_size_per_layer_input
        self.per_layer = LayerInputGate(config, size) if size else None
        self.layer_scalar, self.index, self.has_experts = weight(1), index, config.enable_moe_block
        if self.has_experts:
            self.router = NormedRouter(config, config.num_experts, config.top_k_experts)
            self.experts = Experts(config, config.num_experts, config.moe_intermediate_size)
            self.post_feedforward_layernorm_1 = config.norm()
            self.pre_feedforward_layernorm_2 = config.norm()
            self.post_feedforward_layernorm_2 = config.norm()

    def __call__(self, x: Array, context: Context) -> Array:
        x = super().__call__(x, context)
        if self.per_layer is not None:
            x = x + self.per_layer(x, context.shared["inputs"][self.index])
        return x * wide(self.layer_scalar)

    def feed_forward(self, x: Array) -> Array:
        dense = super().feed_forward(x)
        if not self.has_experts:
            return dense
        mixed = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(mixed)


class Gemma4(Decoder):
    def __init__(self, config: Gemma4Config) -> None:
        layers = [Gemma4Layer(config, index) for index in range(config.num_hidden_layers)]
        cap, size = config.final_logit_softcapping, config.hidden_size_per_layer_input
        super().__init__(config, layers, embedding_scale=config.hidden_size**0.5, soft_cap=cap)
        self.pad_token_id = config.pad_token_id
        self.per_layer = (
            LayerInputs(config, config.vocab_size_per_layer_input, size) if size else None
        )

    def embed(self, context: Context) -> Array:
        x = super().embed(context)
        if self.per_layer is not None:
            ids, mask = context.batch.input_ids, context.batch.embeds_mask
            ids = ids if mask is None else jnp.where(mask > 0, self.pad_token_id, ids)
            context.shared["inputs"] = self.per_layer(x, ids)
        return x


def rules(config: Gemma4Config) -> Rules:
    return {
        rf"^layers\.({config.borrowers})\.self_attn\.[kv]_": None,
        "embed_tokens_per_layer": "per_layer.table",
        "per_layer_projection_norm|post_per_layer_input_norm": "per_layer.norm",
        "per_layer_(model_)?projection": "per_layer.projection",
        "per_layer_input_gate": "per_layer.gate",
    }


def gguf_fields(file: Metadata) -> dict[str, Any]:
    slides, heads = map(
        file.per_layer, ("attention.sliding_window_pattern", "attention.head_count_kv")
    )
    inner, size = file.per_layer("feed_forward_length"), file["attention.key_length_swa"]
    if file.get("rope.dimension_count_swa", size) != size:
        raise HloserveError(
            "rope.dimension_count_swa is less than a head, which is not implemented"
        )
    local = file.fields(rope_theta="rope.freq_base_swa")
    return file.windows() | {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            i: {"num_key_value_heads": heads[i]} | ({"head_dim": size} if slides[i] else {})
            for i in file.layers
        },
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in file.shapes,
        "rope_parameters": {"full_attention": file.rope(), "sliding_attention": local},
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "vocab_size_per_layer_input": file.shapes.get("per_layer_token_embd.weight", [None])[0],
        "hidden_size_per_layer_input": file["embedding_length_per_layer_input"],
        # No key says so, but only the models without those let an image's tokens see each other.
        "use_bidirectional_attention": None
        if file["embedding_length_per_layer_input"]
        else "vision",
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
        "top_k_experts": file.get("expert_used_count") or None,
        "moe_intermediate_size": file.get("expert_feed_forward_length") or None,
        **file.fields(
            num_kv_shared_layers="attention.shared_kv_layers", num_experts="expert_count"
        ),
    }


def gguf_rules(config: Gemma4Config) -> Rules:
    return SANDWICH_NAMES | {
        rf"^blk\.({config.borrowers})\.attn_[kv][._]": None,
        "per_layer_token_embd": "per_layer.table",
        r"per_layer_proj_norm|(?<=\.)post_norm": "per_layer.norm",
        r"per_layer_model_proj|(?<=\.)proj(?=\.)": "per_layer.projection",
        "inp_gate": "per_layer.gate",
        r"layer_output_scale\.weight": "layer_scalar",
        r"ffn_gate_inp\.scale": "router.scale",
        r"ffn_down_exps\.scale": "router.per_expert_scale",
        "ffn_gate_inp": "router.proj",
        r"ffn_(\w+)_exps\.weight": r"experts.\1_proj",
    }


WRAPPERS = {"gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", True)}
GGUF = Gguf("gemma4", "gemma4_text", gguf_fields, gguf_rules)
ARCHITECTURE = Architecture(
    {"gemma4_text": "Gemma4ForCausalLM"}, Gemma4Config, Gemma4, rules, WRAPPERS, gguf=[GGUF]
)
