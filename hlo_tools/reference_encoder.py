"""What the ops over whole requests compute, in plain JAX. Kernels are tested against these."""

import jax.numpy as jnp
from jax import Array, lax

from hloserve.hlo_tools.reference import exact_einsum

TILE = 128  # attention works on this many queries of one request at once, and as many keys


def self_attention(
    q: Array, k: Array, v: Array, starts: Array, *, scale: float, window: int, causal: bool
) -> Array:
    queries, k, v = (jnp.pad(x, ((0, TILE), (0, 0), (0, 0))) for x in (q * scale, k, v))
    queries = queries.reshape(-1, k.shape[1], q.shape[1] // k.shape[1], q.shape[2])
    before = window - 1 if window else 2**30
    after = 0 if causal else before

    # Tiles go in slot order, so each overwrites the zeros that the one before spilt past its row.
    def attend_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        slot, output = state
        row = (starts[1:] <= slot).sum()
        end, tile = starts[row + 1], lax.dynamic_slice_in_dim(queries, slot, TILE)
        low, high = jnp.maximum(starts[row], slot - before), jnp.minimum(end, slot + TILE + after)
        slots = (slot + jnp.arange(TILE))[:, None, None, None]

        def add_keys(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = sums
            at = low + index * TILE + jnp.arange(TILE)
            keys, values = (
                jnp.where((at < high)[:, None, None], lax.dynamic_slice_in_dim(x, at[0], TILE), 0)
                for x in (k, v)
            )
            is_seen = (at < high) & (at - slots <= after) & (slots - at <= before)
            scores = jnp.where(is_seen, exact_einsum("qhgd,shd->qhgs", tile, keys), -jnp.inf)
            highest = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            decay, shares = jnp.exp(peak - highest), jnp.exp(scores - highest)
            total = total * decay + shares.sum(axis=-1, keepdims=True)
            return highest, total, mixed * decay + exact_einsum("qhgs,shd->qhgd", shares, values)

        zeros = jnp.zeros((*tile.shape[:-1], 1), jnp.float32)
        sums = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(tile))
        _, total, mixed = lax.fori_loop(0, (high - low + TILE - 1) // TILE, add_keys, sums)
        mixed = jnp.where(slots < end, mixed / total, 0)
        return jnp.minimum(slot + TILE, end), lax.dynamic_update_slice_in_dim(
            output, mixed, slot, 0
        )

    start = (jnp.int32(0), jnp.zeros_like(queries))
    _, output = lax.while_loop(lambda state: state[0] < starts[-1], attend_tile, start)
    return output[: q.shape[0]].reshape(q.shape)


def pool_rows(x: Array, indices: Array, starts: Array, *, mean: bool) -> Array:
    firsts = jnp.where(starts <= indices[:, None], starts, 0).max(axis=1)
    if not mean:
        return jnp.take(x, firsts, axis=0, mode="clip")
    slots = jnp.arange(x.shape[0])
    is_own = (firsts[:, None] <= slots) & (slots <= indices[:, None])
    # A share of zero would not keep one request's NaN from the others.
    is_finite = jnp.isfinite(x).all(axis=1)
    sums = exact_einsum("lt,td->ld", is_own.astype(x.dtype), jnp.where(is_finite[:, None], x, 0))
    is_spoilt = (is_own & ~is_finite).any(axis=1, keepdims=True)
    return jnp.where(is_spoilt, jnp.nan, sums / (indices + 1 - firsts)[:, None])
