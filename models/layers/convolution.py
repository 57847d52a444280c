"""A short causal convolution over tokens, of each channel by itself."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hloserve.models import ops
from hloserve.models.caches import State
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import weight, wide
from hloserve.models.layers.context import Context


class CausalConvolution(nnx.Module):
    def __init__(self, channels: int, taps: int, has_bias: bool = False) -> None:
        self.weight = weight(taps, channels)  # checkpoints have [channels, 1, taps]
        self.bias = weight(channels) if has_bias else None
        self.cache = State((taps - 1, channels))  # the last inputs

    def __call__(self, x: Array, context: Context) -> Array:
        taps = self.weight.get_value()

        def step(past: Array, x: Array) -> tuple[Array, Array]:
            inputs = [*past, x]
            y = sum(tap.astype(jnp.float32) * each for tap, each in zip(taps, inputs, strict=True))
            return jnp.stack(inputs[1:]), y if self.bias is None else y + wide(self.bias)

        return context.update(lambda pool, batch: ops.recurrent(step, pool, x, batch))


def taps_first(stored: np.ndarray) -> np.ndarray:
    return stored.reshape(len(stored), stored.shape[2]).T
