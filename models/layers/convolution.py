"""A short causal convolution over tokens, of each channel by itself."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.caches import State
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, weight
from hloserve.models.layers.context import Context


class CausalConvolution(nnx.Module):
    def __init__(self, channels: int, taps: int, has_bias: bool = False) -> None:
        self.weight = weight(taps, channels)  # checkpoints have [channels, 1, taps]
        self.bias = weight(channels) if has_bias else None
        self.cache = State((taps - 1, channels))  # the last inputs

    def __call__(self, x: Array, context: Context, silu: bool = False) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return context.update(ops.causal_convolution, x, self.weight.get_value(), bias, silu=silu)


class GatedConvolution(nnx.Module):
    """A whole mixer: the convolution, with a gate before it and one after."""

    def __init__(self, hidden: int, taps: int, has_bias: bool) -> None:
        self.in_proj = Linear(hidden, 3 * hidden, Shard.COLUMN, has_bias)
        self.conv = CausalConvolution(hidden, taps, has_bias)
        self.o_proj = Linear(hidden, hidden, Shard.ROW, has_bias)
        self.caches = (self.conv.cache,)

    def __call__(self, x: Array, context: Context) -> Array:
        before, after, x = jnp.split(self.in_proj(x), 3, axis=1)
        return self.o_proj(after * self.conv(before * x, context))


def taps_first(stored: np.ndarray) -> np.ndarray:
    return stored.reshape(len(stored), stored.shape[2]).T
