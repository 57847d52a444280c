"""What the layers of one step share."""

from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array

from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.caches import WindowPool
from hloserve.models.layers.rope import Rope


class Context:
    def __init__(self, batch: Batch, pools: list[Any]) -> None:
        self.batch, self.pools = batch, list(pools)
        self.shared: dict[Hashable, Any] = {}  # what a layer leaves for later ones
        self._num_taken = 0

    def take_pool(self) -> int:
        """Layers take the pools in the order in which they list their `caches`."""
        self._num_taken += 1
        return self._num_taken - 1

    def update(
        self, op: Callable[..., Any], *operands: Any, pool: int | None = None, **settings: Any
    ) -> Array:
        """Calls an op whose operands end with a pool and the batch, by default on the next pool."""
        index = self.take_pool() if pool is None else pool
        x, self.pools[index] = op(*operands, self.pools[index], self.batch, **settings)
        return x

    def table(self, rope: Rope, head_dim: int) -> Array:
        if (rope, head_dim) not in self.shared:
            frequencies: Any = rope.inverse_frequencies(head_dim)
            if rope.short_context:
                short, long = frequencies
                frequencies = jnp.where(self._is_longer_than(rope.short_context), long, short)
            table = ops.rotary_table(self.batch.input_positions, frequencies, scale=rope.scale)
            self.shared[rope, head_dim] = table
        return self.shared[rope, head_dim]

    def _is_longer_than(self, length: int) -> Array:
        """Whether `max_model_len` is, in whole blocks. The answer is fixed at load."""
        pool = self.pools[0].array if isinstance(self.pools[0], WindowPool) else self.pools[0]
        return jnp.asarray(self.batch.block_tables.shape[1]) > -(-length // pool.shape[1])
