"""Gemma 4: per-layer embeddings, shared KV, wider heads in global layers, and experts."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import (
    Architecture,
    Gguf,
    Rules,
    Wrapper,
)
from hloserve.models.layers.basic import Linear, weight, wide
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.decoder import Decoder, SandwichLayer
from hloserve.models.layers.feed_forward import MLP, Experts
from hloserve.models.layers.fields import Count, Factor, Size
from hloserve.models.layers.gguf_keys import SANDWICH_NAMES, Metadata
from hloserve.models.layers.layer_inputs import LayerInputGate, LayerInputs
from hloserve.models.layers.rope import Rope
from hloserve.models.layers.shared_attention import SharingAttention
from hloserve.models.layers.two_ropes import TwoRopeConfig

_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_HeadSizes = dict[Literal["head_dim", "num_key_value_heads"], Size]


class Gemma4Config(TwoRopeConfig):
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, _HeadSizes] | None = None  # in place of those two
    max_position_embeddings: Size = 131072
    sliding_window: Size = 512
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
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

    def borrows(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def for_layer(self, layer: int) -> Self:
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        sizes: Mapping[Any, int] = {
            "head_dim": self.global_head_dim,
            "num_key_value_heads": kv_heads or self.num_key_value_heads,
        }
        if self.per_layer_config is not None or self.slides(layer):
            sizes = (self.per_layer_config or {}).get(layer, {})
        return super().for_layer(layer).model_copy(update=sizes)

    def check(self) -> None:
        super().check()
        layers = range(self.num_hidden_layers)
        for layer in layers:
            DecoderConfig.check(self.for_layer(layer))
        if {*map(self.slides, layers)} != {self.slides(i) for i in layers if not self.borrows(i)}:
            raise HloserveError("num_kv_shared_layers leaves no layer of some type to share from")
        if self.enable_moe_block:
            self.check_at_most("top_k_experts", "num_experts")
        if self.hidden_size_per_layer_input:
            self.check_at_most("vocab_size", "vocab_size_per_layer_input")


class Router(nnx.Module):
    def __init__(self, config: Gemma4Config) -> None:
        self.scale, self.per_expert_scale = weight(config.hidden_size), weight(config.num_experts)
        self.proj = Linear(config.hidden_size, config.num_experts, Shard.NONE)
        self.epsilon, self.top_k = config.rms_norm_eps, config.top_k_experts

    def __call__(self, x: Array) -> tuple[Array, Array]:
        logits = self.proj(ops.rms_norm(x, self.scale.get_value(), epsilon=self.epsilon))
        best, ids = jax.lax.top_k(logits * x.shape[1] ** -0.5, self.top_k)
        # A sum, since a lookup would get a kernel, and be quantised with the tables.
        picks = ids[:, :, None] == jnp.arange(logits.shape[1])
        return ids, jax.nn.softmax(best) * (picks * wide(self.per_expert_scale)).sum(axis=-1)


class Gemma4Layer(SandwichLayer):
    def __init__(self, config: Gemma4Config, index: int) -> None:
        attention = SharingAttention(
            config.for_layer(index),
            borrows=config.borrows(index),
            keys_are_values=config.attention_k_eq_v and not config.slides(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=config.window(index),
            scale=1,
        )
        is_wide = config.use_double_wide_mlp and config.borrows(index)
        super().__init__(config, attention, MLP(config, config.intermediate_size << is_wide))
        size = config.hidden_size_per_layer_input
        self.per_layer = LayerInputGate(config, size) if size else None
        self.layer_scalar, self.index, self.has_experts = weight(1), index, config.enable_moe_block
        if self.has_experts:
            self.router = Router(config)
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
        self.per_layer = (
            LayerInputs(config, config.vocab_size_per_layer_input, size) if size else None
        )

    def embed(self, context: Context) -> Array:
        x = super().embed(context)
        if self.per_layer is not None:
            context.shared["inputs"] = self.per_layer(x, context.batch.input_ids)
        return x


def rules(config: Gemma4Config) -> Rules:
    borrowers = "|".join(map(str, filter(config.borrows, range(config.num_hidden_layers))))
    return {
        rf"^layers\.({borrowers})\.self_attn\.[kv]_": None,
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
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
        "top_k_experts": file.get("expert_used_count") or None,
        "moe_intermediate_size": file.get("expert_feed_forward_length") or None,
        **file.fields(
            num_kv_shared_layers="attention.shared_kv_layers", num_experts="expert_count"
        ),
    }


def gguf_rules(config: Gemma4Config) -> Rules:
    borrowers = "|".join(map(str, filter(config.borrows, range(config.num_hidden_layers))))
    return SANDWICH_NAMES | {
        rf"^blk\.({borrowers})\.attn_[kv][._]": None,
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
