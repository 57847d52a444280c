"""Gemma 4: an image of any shape in a fixed number of tokens, through layers like the decoder's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import (
    Activation,
    Embedding,
    Linear,
    RMSNorm,
    op_activation,
    weight,
    wide,
)
from hloserve.models.layers.fields import Depth, Size, validated
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.towers.family import Family, Processor, Settings, Tower, TowerConfig
from hloserve.models.towers.vit import PATCH_RULE, Axial


class Gemma4Config(TowerConfig):
    hidden_size: Size = 768
    num_hidden_layers: Depth = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: float = Field(1e-6, ge=0)
    rope_parameters: Axial = Axial(rope_theta=100)
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4Processor(Processor):
    do_normalize: bool = False
    max_soft_tokens: Size = 280


class ClippedLinear(Linear):
    def __init__(self, config: Gemma4Config, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, Shard.NONE)
        self.clips = config.use_clipped_linears
        if self.clips:
            self.input_min, self.input_max = weight(1), weight(1)
            self.output_min, self.output_max = weight(1), weight(1)

    def __call__(self, x: Array) -> Array:
        if not self.clips:
            return super().__call__(x)
        x = super().__call__(jnp.clip(x, wide(self.input_min), wide(self.input_max)))
        return jnp.clip(x, wide(self.output_min), wide(self.output_max))


class Gemma4Layer(nnx.Module):
    def __init__(self, config: Gemma4Config) -> None:
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size
        self.ln1, self.attn_post_norm, self.ln2, self.ffn_post_norm = (
            RMSNorm(hidden, config.rms_norm_eps) for _ in range(4)
        )
        self.attn_q = ClippedLinear(config, hidden, width)
        self.attn_k, self.attn_v = (ClippedLinear(config, hidden, kv_width) for _ in range(2))
        self.attn_q_norm, self.attn_k_norm = (RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.attn_out = ClippedLinear(config, width, hidden)
        self.ffn_gate, self.ffn_up = (ClippedLinear(config, hidden, inner) for _ in range(2))
        self.ffn_down, self.config = ClippedLinear(config, inner, hidden), config

    def __call__(self, x: Array, batch: Batch, table: Array) -> Array:
        normed, count = self.ln1(x), x.shape[0]
        q, k, v = (
            project(normed).reshape(count, -1, self.config.head_dim)
            for project in (self.attn_q, self.attn_k, self.attn_v)
        )
        q, k = ops.rotary(self.attn_q_norm(q), table), ops.rotary(self.attn_k_norm(k), table)
        v = ops.rms_norm(v, epsilon=self.config.rms_norm_eps)
        mixed = ops.self_attention(q, k, v, batch, scale=1).reshape(count, -1)
        x += self.attn_post_norm(self.attn_out(mixed))
        normed, activation = self.ln2(x), op_activation(self.config.hidden_activation)
        gate, up = self.ffn_gate(normed), self.ffn_up(normed)
        gated = ops.gated_activation(gate, up, activation=activation)
        return x + self.ffn_post_norm(self.ffn_down(gated))


class Gemma4(Tower):
    def __init__(self, settings: Settings, text_size: int) -> None:
        config = validated(Gemma4Config, settings.vision)
        processor = validated(Gemma4Processor, settings.processor)
        super().__init__(
            processor,
            text_size,
            patch_size=config.patch_size,
            merge_size=config.pooling_kernel_size,
            fit="filled",
            max_tokens=processor.max_soft_tokens,
            slot="<|image|>",
            token="<|image|>",
            text="<|image>{tile}<image|>",
        )
        self.config, hidden = config, config.hidden_size
        self.patch_embd = Linear(self.patch_values, hidden, Shard.NONE)
        self.columns, self.rows = (
            Embedding(hidden, config.position_embedding_size, Shard.NONE) for _ in range(2)
        )
        self.blk = nnx.List([Gemma4Layer(config) for _ in range(config.num_hidden_layers)])
        if config.standardize:
            self.std_bias, self.std_scale = weight(hidden), weight(hidden)
        self.projection = Linear(hidden, text_size, Shard.NONE)

    def __call__(self, batch: Batch) -> Array:
        config, (row, column, _, _) = self.config, self.places(batch)
        positions = self.columns.lookup(column) + self.rows.lookup(row)
        x = self.patch_embd(2 * self.patches(batch) - 1) + positions
        table = config.rope_parameters.table(column, row, config.head_dim)
        for layer in self.blk:
            x = layer(x, batch, table)
        x = self.by_token(x).mean(axis=1) * config.hidden_size**0.5
        if config.standardize:
            x = (x - wide(self.std_bias)) * wide(self.std_scale)
        return self.projection(ops.rms_norm(x, epsilon=config.rms_norm_eps))

    def rules(self) -> Rules:
        return {
            r"^vision_tower\.|\.linear(?=\.)": "",
            r"^embed_vision\.embedding_projection": "projection",
            r"^patch_embedder\.input_proj": "patch_embd",
            r"^patch_embedder\.position_embedding_table": "position_embd.weight",
            r"^encoder\.layers": "blk",
            "input_layernorm": "ln1",
            "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2",
            "post_feedforward_layernorm": "ffn_post_norm",
            r"self_attn\.o_proj": "attn_out",
            r"self_attn\.(\w)(_proj)?": r"attn_\1",
            r"mlp\.(\w+)_proj": r"ffn_\1",
            **self._rearranging(),
        }

    def gguf_rules(self) -> Rules:
        names = {r"^v\.": "", r"^mm\.input_projection": "projection"}
        return {**names, **PATCH_RULE, **self._rearranging()}

    def _rearranging(self) -> Rules:
        def halves_apart(a: np.ndarray) -> np.ndarray:
            """Each axis pairs the halves of its own half of a head, and `ops.rotary` a head's."""
            quarters = a.reshape(-1, 2, 2, self.config.head_dim // 4, *a.shape[1:])
            return quarters.swapaxes(1, 2).reshape(a.shape)

        return {
            "^position_embd": {"columns": lambda a: a[0], "rows": lambda a: a[1]},
            r"attn_[qk](_norm)?\.weight": {r"\g<0>": halves_apart},
            r"put_m(in|ax)$": {r"\g<0>": np.ravel},
            r"_m(in|ax)$": lambda bound: np.clip(bound, -3e38, 3e38),  # it may be infinite
        }


def gguf_settings(file: Metadata, usual: Settings) -> Settings:
    (size,) = file.shapes["v.blk.0.attn_q_norm.weight"]
    vision: dict[str, Any] = {
        "head_dim": size,
        "num_key_value_heads": file.shapes["v.blk.0.attn_k.weight"][0] // size,
        "rms_norm_eps": usual.vision["layer_norm_eps"],
        "pooling_kernel_size": file.get("projector.scale_factor", 3),
        "position_embedding_size": file.shapes["v.position_embd.weight"][1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.shapes,
        "standardize": "v.std_bias" in file.shapes,
    }
    return usual._replace(vision={**usual.vision, **vision})


FAMILY = Family(("gemma4",), Gemma4, "gemma4v", ("gemma4_text",), gguf_settings)
