"""Grouped-query attention with rotary positions."""

import jax
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.caches import Cache, Window
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, weight
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context


class Attention(nnx.Module):
    """A family changes it through `heads` and `merge`."""

    def __init__(
        self,
        config: DecoderConfig,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        rotary: bool = True,
        window: int = 0,
        keeps_all: bool = False,  # blocks behind its window too, as KV that 0.1.0 saved has them
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
    ) -> None:
        kv_heads, self.head_dim = config.kv_shape
        hidden, width = config.hidden_size, config.num_attention_heads * self.head_dim
        self.q_proj = Linear(hidden, width, Shard.COLUMN, qkv_bias)
        self.k_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, qkv_bias)
        self.v_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, qkv_bias)
        self.o_proj = Linear(width, hidden, Shard.ROW, output_bias)
        self.q_norm = config.norm(self.head_dim) if qk_norm else None
        self.k_norm = config.norm(self.head_dim) if qk_norm else None
        self.sinks = weight(config.num_attention_heads) if sinks else None
        self.rope = config.rope if rotary else None
        self.window, self.scale, self.soft_cap = window, scale, soft_cap or 0
        self.is_causal = True  # which only an encoder may change
        self.is_mutual = False  # whether the tokens of an image see each other
        frees = 0 < window < config.max_model_len and not keeps_all
        self.caches: tuple[Cache, ...] = (
            Window(*config.kv_shape, window) if frees else config.kv_shape,
        )

    def __call__(self, x: Array, context: Context) -> Array:
        q, k, v = self.heads(x, context)
        return self.merge(self.attend(self.turn(q, context), self.turn(k, context), v, context), x)

    def heads(self, x: Array, context: Context) -> tuple[Array, Array, Array]:
        q, k, v = (self.split(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v

    def merge(self, mixed: Array, x: Array) -> Array:
        return self.o_proj(mixed)

    def split(self, x: Array) -> Array:
        return x.reshape(x.shape[0], -1, self.head_dim)  # [T, heads, D]

    def turn(self, x: Array, context: Context) -> Array:
        if self.rope is None:
            return x
        return ops.rotary(x, context.table(self.rope, self.head_dim), partial=True)

    def attend(
        self, q: Array, k: Array, v: Array, context: Context, pool: int | None = None
    ) -> Array:
        if not context.pools:
            mixed = ops.self_attention(
                q, k, v, context.batch, scale=self.scale, window=self.window, causal=self.is_causal
            )
            return mixed.reshape(mixed.shape[0], -1)
        mixed = context.update(
            ops.paged_attention,
            *(q, k, v),
            pool=pool,
            window=self.window,
            scale=self.scale,
            soft_cap=self.soft_cap,
            sinks=None if self.sinks is None else self.sinks.get_value(),
            mutual=self.is_mutual and context.batch.embeds_mask is not None,
            shard=Shard.HEAD,
        )
        return mixed.reshape(mixed.shape[0], -1)


class GatedAttention(Attention):
    """A sigmoid of the layer's input scales each feature of the heads' results."""

    def __init__(self, config: DecoderConfig, bias: bool) -> None:
        super().__init__(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
        width = config.num_attention_heads * self.head_dim
        self.gate_proj = Linear(config.hidden_size, width, Shard.COLUMN, bias)

    def merge(self, mixed: Array, x: Array) -> Array:
        return self.o_proj(mixed * jax.nn.sigmoid(self.gate_proj(x)))
