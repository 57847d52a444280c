"""The marked ops: building blocks that a pass can replace with a kernel.

Each is an ordinary JAX function, so it also runs eagerly and under `jax.jit`. Activations are
float32. Hand a weight to an op as it is stored: one that was transposed or cast gets no kernel.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.ops import Op
from hloserve.models.batch import Batch
from hloserve.models.marks import call_marked


def embedding(table: Array, ids: Array, *, shard: Shard = Shard.NONE) -> Array:
    """Looks up `ids[T]` in `table[V,D]`."""
    return call_marked(Op.EMBEDDING, table, ids, shard=shard)


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, shard: Shard = Shard.NONE
) -> Array:
    """Returns `x[T,K] @ weight[N,K].T + bias[N]`."""
    weights = (weight,) if bias is None else (weight, bias)
    return call_marked(Op.LINEAR, x, *weights, shard=shard)


def rms_norm(x: Array, weight: Array, *, epsilon: float) -> Array:
    """Normalises the last axis of `x[T,D]` or `x[T,H,D]`, and scales it by `weight[D]`."""
    return call_marked(Op.RMS_NORM, x, weight, epsilon=float(epsilon))


def rotary_table(positions: Array, inverse_frequencies: ArrayLike, *, scale: float = 1.0) -> Array:
    """Returns the cosines and sines `[T,2,D/2]`, times `scale`, that every layer shares."""
    frequencies = jnp.asarray(inverse_frequencies, jnp.float32)
    return call_marked(Op.ROTARY_TABLE, positions, frequencies, scale=float(scale))


def rotary(x: Array, table: Array) -> Array:
    """Turns element i of each head of `x[T,H,D]` with element i + D/2."""
    if x.shape[-1] != 2 * table.shape[-1]:
        raise HloserveError(
            f"rotary: x has heads of {x.shape[-1]}, but the table is for {2 * table.shape[-1]}"
        )
    return call_marked(Op.ROTARY, x, table)


def gated_activation(gate: Array, up: Array, *, activation: str = "silu") -> Array:
    """Returns `activation(gate[T,N]) * up[T,N]`."""
    if activation not in reference.ACTIVATIONS:
        known = ", ".join(reference.ACTIVATIONS)
        raise HloserveError(f"activation is {activation!r}; choose one of {known}")
    return call_marked(Op.GATED_ACTIVATION, gate, up, activation=activation)


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array,
    batch: Batch,
    *,
    scale: float | None = None,
    window: int = 0,
    shard: Shard = Shard.NONE,
) -> tuple[Array, Array]:
    """Stores `k` and `v` `[T,KH,D]`, attends causally with `q[T,H,D]`, and returns the new pool.

    `scale` defaults to `D ** -0.5`. A query sees the last `window` positions, or all if it is 0.
    """
    if q.ndim == k.ndim == 3 and q.shape[1] % k.shape[1]:
        raise HloserveError(f"q has {q.shape[1]} heads; it needs a multiple of k's {k.shape[1]}")
    if not 0 <= window < 2**31:
        raise HloserveError(f"window is {window}; give a number of positions, or 0 for all")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    rows = batch.query_start_loc, batch.seq_lens, batch.block_tables, batch.request_distribution
    settings = {"scale": float(scale), "window": int(window)}
    return call_marked(Op.PAGED_ATTENTION, q, k, v, pool, *rows, shard=shard, **settings)


def experts(
    x: Array,
    router_logits: Array,
    gate: Array,
    up: Array,
    down: Array,
    *,
    top_k: int,
    normalize: bool,
    shard: Shard = Shard.NONE,
) -> Array:
    """Mixes each token's `top_k` best SiLU-gated experts; `normalize` makes the shares sum to 1."""
    if not 1 <= top_k <= len(gate):
        raise HloserveError(f"top_k is {top_k}; it must be from 1 to the {len(gate)} experts")
    settings = {"top_k": int(top_k), "normalize": bool(normalize)}
    return call_marked(Op.EXPERTS, x, router_logits, gate, up, down, shard=shard, **settings)


def select_rows(x: Array, logits_indices: Array) -> Array:
    """Returns the rows of `x[T,D]` whose logits are wanted."""
    return call_marked(Op.SELECT_ROWS, x, logits_indices)
