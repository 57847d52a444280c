"""Attention with normed values, where later layers may use an earlier one's keys and values."""

from typing import Any

from jax import Array

from hloserve.models import ops
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context


class SharingAttention(Attention):
    """One that `borrows` has no cache, and attends to that of the last with the same window."""

    def __init__(
        self, config: DecoderConfig, *, borrows: bool, keys_are_values: bool, **settings: Any
    ) -> None:
        super().__init__(config, qk_norm=True, **settings)
        self.epsilon, self.keys_are_values = config.rms_norm_eps, keys_are_values
        if borrows or keys_are_values:
            del self.v_proj
        if borrows:
            del self.k_proj, self.k_norm
            self.caches = ()

    def __call__(self, x: Array, context: Context) -> Array:
        if self.caches:
            assert self.k_norm is not None
            k = self.split(self.k_proj(x))
            v = k if self.keys_are_values else self.split(self.v_proj(x))
            k, v = self.turn(self.k_norm(k), context), ops.rms_norm(v, epsilon=self.epsilon)
            context.shared["window", self.window] = k, v, context.take_pool()
        # A borrower writes the same values to the same place again, which costs less than an op.
        k, v, pool = context.shared["window", self.window]
        assert self.q_norm is not None
        q = self.turn(self.q_norm(self.split(self.q_proj(x))), context)
        return self.o_proj(self.attend(q, k, v, context, pool))
