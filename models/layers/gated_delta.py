"""A recurrent mixer: a short convolution, the gated delta rule, and a gated norm."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.caches import State
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, RMSNorm, weight, wide
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.convolution import CausalConvolution
from hloserve.models.layers.fields import Size


class GatedDeltaConfig(DecoderConfig):
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=64)] = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_heads_are_tiled: bool = False  # value heads take the key heads in turn, not in runs

    def check(self) -> None:
        super().check()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise HloserveError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.activation != "silu":
            raise HloserveError(f"hidden_act is {self.hidden_act!r}; this model supports only silu")


class GatedDelta(nnx.Module):
    def __init__(self, config: GatedDeltaConfig) -> None:
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        self.key_dim, self.value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        self.keys, values = config.linear_num_key_heads * self.key_dim, heads * self.value_dim
        self.tiles = heads // config.linear_num_key_heads if config.linear_heads_are_tiled else 1
        self.in_proj_qkv = Linear(hidden, 2 * self.keys + values, Shard.COLUMN)
        self.in_proj_z = Linear(hidden, values, Shard.COLUMN)
        self.in_proj_a = Linear(hidden, heads, Shard.NONE)
        self.in_proj_b = Linear(hidden, heads, Shard.NONE)
        self.conv1d = CausalConvolution(2 * self.keys + values, config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = weight(heads), weight(heads)
        self.norm = RMSNorm(self.value_dim, config.rms_norm_eps)
        self.out_proj = Linear(values, hidden, Shard.ROW)
        self.caches = self.conv1d.cache, State((heads, self.key_dim, self.value_dim))

    def __call__(self, x: Array, context: Context) -> Array:
        tokens, mixed = x.shape[0], self.conv1d(self.in_proj_qkv(x), context, silu=True)
        q, k, v = jnp.split(mixed, [self.keys, 2 * self.keys], axis=1)
        q, k = q.reshape(tokens, -1, self.key_dim), k.reshape(tokens, -1, self.key_dim)
        if self.tiles > 1:
            q, k = (jnp.concatenate([each] * self.tiles, axis=1) for each in (q, k))
        v = v.reshape(tokens, -1, self.value_dim)
        time = jax.nn.softplus(self.in_proj_a(x) + wide(self.dt_bias))
        decay, rate = jnp.exp(-jnp.exp(wide(self.A_log)) * time), jax.nn.sigmoid(self.in_proj_b(x))
        read = self.norm(context.update(ops.gated_delta, q, k, v, decay, rate, shard=Shard.HEAD))
        return self.out_proj(ops.gated_activation(self.in_proj_z(x), read.reshape(tokens, -1)))
