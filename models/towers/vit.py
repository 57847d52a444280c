"""The vision transformer that most towers are, and SigLIP's form of it."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import BaseModel, ConfigDict, Field

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import Activation, Embedding, LayerNorm, Linear, op_activation
from hloserve.models.layers.fields import Size
from hloserve.models.towers.family import Tower, TowerConfig, pixels_together

PATCH_RULE: Rules = {r"patch_embd\.weight$": {r"\g<0>": pixels_together}}
SIGLIP_RULES: Rules = {
    r"^(vision_tower\.)?(vision_model\.)?": "",
    r"^head\.|position_ids$": None,
    r"^embeddings\.(patch|position)_embedding": r"v.\1_embd",
    r"^encoder\.layers": "v.blk",
    r"layer_norm(\d)": r"ln\1",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    "^post_layernorm": "v.post_ln",
    **PATCH_RULE,
}


class VitConfig(TowerConfig):
    image_size: Size = 224
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: float = Field(1e-6, ge=0)

    @property
    def head_dim(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise HloserveError(f"hidden_size is {self.hidden_size}, which the heads do not divide")
        return self.hidden_size // self.num_attention_heads


def dense(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, Shard.NONE, has_bias=True)


class VitLayer(nnx.Module):
    def __init__(self, config: VitConfig) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.ln1, self.ln2 = (LayerNorm(hidden, config.layer_norm_eps) for _ in range(2))
        self.attn_q, self.attn_k, self.attn_v = (dense(hidden, hidden) for _ in range(3))
        self.attn_out = dense(hidden, hidden)
        self.ffn_up, self.ffn_down = dense(hidden, inner), dense(inner, hidden)
        self.head_dim, self.activation = config.head_dim, op_activation(config.hidden_act)

    def __call__(self, x: Array, batch: Batch, table: Array | None = None) -> Array:
        normed = self.ln1(x)
        q, k, v = (
            project(normed).reshape(x.shape[0], -1, self.head_dim)
            for project in (self.attn_q, self.attn_k, self.attn_v)
        )
        if table is not None:
            q, k = ops.rotary(q, table), ops.rotary(k, table)
        x += self.attn_out(ops.self_attention(q, k, v, batch).reshape(x.shape))
        return x + self.ffn_down(ops.activate(self.ffn_up(self.ln2(x)), activation=self.activation))


class Siglip(nnx.Module):
    """It takes tiles of one size, and has a learned position for each of their patches."""

    def __init__(self, config: VitConfig) -> None:
        hidden, side = config.hidden_size, config.image_size // config.patch_size
        self.patch_embd = dense(3 * config.patch_size**2, hidden)
        self.position_embd = Embedding(hidden, side**2, Shard.NONE)
        self.blk = nnx.List([VitLayer(config) for _ in range(config.num_hidden_layers)])
        self.post_ln = LayerNorm(hidden, config.layer_norm_eps)

    def __call__(self, tower: Tower, batch: Batch) -> Array:
        """Returns `[T, patches, hidden_size]`."""
        row, column, _, columns = tower.places(batch)
        positions = self.position_embd.lookup(row * columns + column)
        x = self.patch_embd(tower.patches(batch)) + positions
        for layer in self.blk:
            x = layer(x, batch)
        return tower.by_token(self.post_ln(x))


class Axial(BaseModel):
    """Rotary positions, where each of two axes turns half of a head's pairs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: float = Field(gt=1)

    def table(self, first: Array, second: Array, head_dim: int) -> Array:
        frequencies = self.rope_theta ** -(np.arange(0, head_dim // 2, 2) / (head_dim // 2))
        return jnp.concatenate([ops.rotary_table(each, frequencies) for each in (first, second)], 2)
