"""Grouped-query attention with rotary positions."""

from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, RMSNorm
from hloserve.models.layers.config import DecoderConfig


class Attention(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        window: int = 0,
    ) -> None:
        kv_heads, self.head_dim = config.kv_shape
        hidden, width = config.hidden_size, config.num_attention_heads * self.head_dim
        self.q_proj = Linear(hidden, width, Shard.COLUMN, qkv_bias)
        self.k_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, qkv_bias)
        self.v_proj = Linear(hidden, kv_heads * self.head_dim, Shard.COLUMN, qkv_bias)
        self.o_proj = Linear(width, hidden, Shard.ROW, output_bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if qk_norm else None
        self.window = window

    def __call__(self, x: Array, table: Array, pool: Array, batch: Batch) -> tuple[Array, Array]:
        q, k, v = (
            project(x).reshape(x.shape[0], -1, self.head_dim)  # [T, heads, D]
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = ops.rotary(q, table), ops.rotary(k, table)
        x, pool = ops.paged_attention(q, k, v, pool, batch, window=self.window, shard=Shard.HEAD)
        return self.o_proj(x.reshape(x.shape[0], -1)), pool
