"""The causal convolution, for all tokens at once. XLA makes its own kernels of it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from hloserve.kernels.accelerator.tiles import zero_padding


def causal_convolution(
    x: Array,
    pool: Array,
    starts: Array,
    reads: Array,
    writes: Array,
    distribution: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    silu: bool,
) -> tuple[Array, Array]:
    """A slot of the pool may also be flat."""
    slots, kept, num_real = jnp.arange(len(x)), len(weight) - 1, starts[distribution[2]]
    saved = jnp.take(pool, reads, axis=0, mode="clip").reshape(len(reads), kept, -1)
    # Were the read fused into what follows, XLA would keep a copy of the pool for it.
    saved, pool = lax.optimization_barrier((jnp.where(reads[:, None, None] >= 0, saved, 0), pool))
    rows = (slots[:, None] >= starts[1:-1]).sum(axis=-1, keepdims=True)
    places = slots[:, None] + jnp.arange(-kept, 1)
    places = jnp.where(
        places >= starts[rows], places, len(x) + (rows + 1) * kept + places - starts[rows]
    )
    inputs = jnp.take(jnp.concatenate([x, saved.reshape(-1, x.shape[1])]), places, 0, mode="clip")

    targets = jnp.where((writes >= 0) & (slots < num_real), writes, len(pool))
    latest = jnp.zeros(len(pool) + 1, slots.dtype).at[targets].max(slots)
    targets = jnp.where(latest[targets] == slots, targets, len(pool))
    pool = pool.at[targets].set(inputs[:, 1:].reshape(len(x), *pool.shape[1:]), mode="drop")
    y = (inputs * weight).sum(axis=1) + (0 if bias is None else bias)
    return zero_padding(jax.nn.silu(y) if silu else y, num_real), pool
