"""Attention whose cache holds one short vector a token, from which every head's KV follows."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.caches import Latent
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import Linear, RMSNorm, weight
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.fields import Size
from hloserve.models.layers.rope import YarnRope

_INNER_EPSILON = 1e-6  # whatever rms_norm_eps is, as in transformers


class LatentConfig(DecoderConfig):
    nullable = ("q_lora_rank",)

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_rope_head_dim: Size = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        return super().given_fields(raw) | {"num_key_value_heads": 1}

    @property
    def kv_shape(self) -> tuple[int, int]:
        """Of the part that turns."""
        return 1, self.qk_rope_head_dim

    @property
    def latent_rules(self) -> Rules:
        """The matrix that would expand the latent is applied to the queries and the results."""
        size = self.qk_nope_head_dim

        def heads(stored: np.ndarray) -> np.ndarray:
            return stored.reshape(self.num_attention_heads, size + self.v_head_dim, stored.shape[1])

        views = {
            "k_b_proj": lambda a: heads(a)[:, :size].mT,
            "v_b_proj": lambda a: heads(a)[:, size:],
        }
        return {r"kv_b_proj\.weight": views}


class LatentAttention(nnx.Module):
    def __init__(self, config: LatentConfig) -> None:
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        rank, plain, turned = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
        if config.q_lora_rank is None:
            self.q_proj = Linear(hidden, heads * (plain + turned), Shard.COLUMN)
        else:
            self.q_a_proj = Linear(hidden, config.q_lora_rank, Shard.NONE, bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _INNER_EPSILON)
            self.q_b_proj = Linear(config.q_lora_rank, heads * (plain + turned), Shard.COLUMN)
        self.kv_a_proj_with_mqa = Linear(hidden, rank + turned, Shard.NONE, bias)
        self.kv_a_layernorm = RMSNorm(rank, _INNER_EPSILON)
        self.k_b_proj = weight(heads, rank, plain)
        self.v_b_proj = weight(heads, config.v_head_dim, rank)
        self.o_proj = Linear(heads * config.v_head_dim, hidden, Shard.ROW, bias)
        self.config, self.caches = config, (Latent(rank + turned),)
        self.scale = (plain + turned) ** -0.5
        if isinstance(config.rope, YarnRope):
            self.scale *= config.rope.sharpening(config.rope.mscale_all_dim) ** 2

    def __call__(self, x: Array, context: Context) -> Array:
        c, tokens = self.config, x.shape[0]
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if c.q_lora_rank else self.q_proj(x)
        q, q_turned = jnp.split(
            q.reshape(tokens, c.num_attention_heads, -1), [c.qk_nope_head_dim], axis=2
        )
        latent, k_turned = jnp.split(self.kv_a_proj_with_mqa(x), [c.kv_lora_rank], axis=1)
        q = ops.head_linear(q, self.k_b_proj.get_value(), shard=Shard.COLUMN)
        q = jnp.concatenate([q, self._turn(q_turned, context)], axis=2)
        k_turned = self._turn(k_turned[:, None], context).reshape(tokens, -1)
        latent = jnp.concatenate([self.kv_a_layernorm(latent), k_turned], axis=1)
        settings = {"scale": self.scale, "value_size": c.kv_lora_rank, "shard": Shard.HEAD}
        mixed = context.update(ops.latent_attention, q, latent, **settings)
        mixed = ops.head_linear(mixed, self.v_b_proj.get_value(), shard=Shard.COLUMN)
        return self.o_proj(mixed.reshape(tokens, -1))

    def _turn(self, x: Array, context: Context) -> Array:
        if self.config.rope_interleave:
            x = x.reshape(*x.shape[:2], -1, 2).mT.reshape(x.shape)
        return ops.rotary(x, context.table(self.config.rope, x.shape[-1]))
