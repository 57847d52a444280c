"""What the layers of one step share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.layers.rope import Rope


class Context:
    def __init__(self, batch: Batch, pools: list[Any], rope_sections: Sequence[int] = ()) -> None:
        self.batch, self.pools, self._rope_sections = batch, list(pools), rope_sections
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
            self.shared[rope, head_dim] = self._table(frequencies, rope.scale)
        return self.shared[rope, head_dim]

    def with_features(self, x: Array, depth: int) -> Array:
        """Gives an image's tokens the features that its tower made for after that many layers."""
        mask, embeds, size = self.batch.embeds_mask, self.batch.input_embeds, x.shape[1]
        if mask is None or embeds is None or depth * size >= embeds.shape[1]:
            return x
        features = embeds[:, depth * size : (depth + 1) * size]
        return jnp.where(mask[:, None] > 0, x + features if depth else features, x)

    def _table(self, frequencies: Any, scale: float) -> Array:
        """With three axes, they take the fastest frequencies in turn, and the first the rest."""
        if (positions := self.batch.rope_positions) is None:
            return ops.rotary_table(self.batch.input_positions, frequencies, scale=scale)
        table, *others = (
            ops.rotary_table(positions[:, axis], frequencies, scale=scale) for axis in range(3)
        )
        turn, owner = np.divmod(np.arange(table.shape[-1]), 3)
        for axis, other in enumerate(others, start=1):
            table = jnp.where((owner == axis) & (turn < self._rope_sections[axis]), other, table)
        return table

    def _is_longer_than(self, length: int) -> Array:
        """Whether `max_model_len` is, in whole blocks. The answer is fixed at load."""
        paged = (pool for pool in jax.tree.leaves(self.pools) if pool.dtype == jnp.float16)
        block_size = next((pool.shape[1] for pool in paged), 1)  # with only states, nothing turns
        return jnp.asarray(self.batch.block_tables.shape[1]) > -(-length // block_size)
