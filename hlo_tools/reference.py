"""What each marked op computes, in plain JAX. Kernels are tested against these."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
QUERY_TILE = 16  # attention works on this many queries of one request at once,
KEY_TILE = 128  # and on about this many stored positions

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def _f32(x: Array) -> Array:
    return x.astype(jnp.float32)


def embedding(table: Array, ids: Array) -> Array:
    return _f32(jnp.take(table, ids, axis=0, mode="clip"))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = _einsum("tk,nk->tn", x, _f32(weight))
    return product if bias is None else product + _f32(bias)


def rms_norm(x: Array, weight: Array, *, epsilon: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * _f32(weight)


def rotary_table(positions: Array, inverse_frequencies: Array, *, scale: float) -> Array:
    angles = _f32(positions)[:, None] * inverse_frequencies
    return scale * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def rotary(x: Array, table: Array) -> Array:
    cos, sin = table[:, None, 0], table[:, None, 1]
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def gated_activation(gate: Array, up: Array, *, activation: str) -> Array:
    return ACTIVATIONS[activation](gate) * up


def select_rows(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def experts(
    x: Array, logits: Array, gate: Array, up: Array, down: Array, *, top_k: int, normalize: bool
) -> Array:
    # A stable sort settles ties, and unlike lax.top_k it needs no custom call.
    ranks = jnp.argsort(jnp.argsort(-logits, axis=-1, stable=True), axis=-1)
    chosen = ranks < top_k
    shares = jnp.where(chosen, jax.nn.softmax(logits, axis=-1), 0)
    if normalize:
        shares /= shares.sum(axis=-1, keepdims=True)

    def add_expert(index: Array, total: Array) -> Array:
        def add() -> Array:
            hidden = jax.nn.silu(linear(x, gate[index])) * linear(x, up[index])
            result = shares[:, index, None] * linear(hidden, down[index])
            return total + jnp.where(chosen[:, index, None], result, 0)

        return lax.cond(chosen[:, index].any(), add, lambda: total)

    return lax.fori_loop(0, len(gate), add_expert, jnp.zeros_like(x))


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array,
    starts: Array,
    seq_lens: Array,
    tables: Array,
    distribution: Array,
    *,
    scale: float,
    window: int,
) -> tuple[Array, Array]:
    num_tokens, num_heads, head_dim = q.shape
    places = locate_tokens(num_tokens, pool, starts, seq_lens, tables, distribution[2])
    pool = pool.at[places].set(saturate(jnp.stack([k, v], axis=1), pool.dtype), mode="drop")
    queries = jnp.pad(q * scale, ((0, QUERY_TILE), (0, 0), (0, 0)))
    queries = queries.reshape(-1, k.shape[1], num_heads // k.shape[1], head_dim)

    # Tiles go in slot order, so each overwrites the zeros that the one before spilt past its row.
    def attend_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, slot, output = state
        end = starts[row + 1]
        count = jnp.minimum(end - slot, QUERY_TILE)
        tile = lax.dynamic_slice_in_dim(queries, slot, QUERY_TILE)
        mixed = _attend(tile, count, seq_lens[row] - (end - slot), pool, tables, row, window)
        output = lax.dynamic_update_slice_in_dim(output, mixed, slot, axis=0)
        return row + (slot + count == end), slot + count, output

    start = (jnp.int32(0), jnp.int32(0), jnp.zeros_like(queries))
    *_, output = lax.while_loop(lambda state: state[0] < distribution[2], attend_tile, start)
    return output[:num_tokens].reshape(q.shape), pool


def locate_tokens(
    count: int, pool: Array, starts: Array, seq_lens: Array, tables: Array, num_requests: Array
) -> tuple[Array, Array]:
    """Each token slot's block and its offset there. Padding gets the block past the last."""
    num_blocks, block_size = pool.shape[:2]
    slots = jnp.arange(count)
    rows = (slots[:, None] >= starts[1:-1]).sum(axis=-1)
    positions = seq_lens[rows] - (starts[rows + 1] - slots)
    is_real = slots < starts[num_requests]
    blocks = jnp.where(is_real, tables[rows, positions // block_size], num_blocks)
    return blocks, positions % block_size


def saturate(x: Array, dtype: jnp.dtype) -> Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype)


def _attend(
    tile: Array, count: Array, first: Array, pool: Array, tables: Array, row: Array, window: int
) -> Array:
    """Online softmax for `count` queries, from position `first` on, over the blocks they see."""
    blocks_at_once = max(1, KEY_TILE // pool.shape[1])
    span = blocks_at_once * pool.shape[1]
    positions = (first + jnp.arange(QUERY_TILE))[:, None, None, None]
    low, high = jnp.maximum(first - window + 1, 0) if window else 0, first + count

    def add_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        entries = index * blocks_at_once + jnp.arange(blocks_at_once)
        blocks = tables.at[row, entries].get(mode="clip")
        kv = jnp.take(pool, blocks, axis=0, mode="clip").reshape(span, *pool.shape[2:])
        keys = index * span + jnp.arange(span)
        kv = jnp.where(((low <= keys) & (keys < high))[:, None, None, None], _f32(kv), 0)
        is_seen = (keys <= positions) & (keys > positions - window if window else True)
        scores = jnp.where(is_seen, _einsum("qhgd,shd->qhgs", tile, kv[:, 0]), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, mixed * decay + _einsum("qhgs,shd->qhgd", weights, kv[:, 1])

    zeros = jnp.zeros((*tile.shape[:-1], 1), jnp.float32)
    start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(tile))
    _, total, mixed = lax.fori_loop(low // span, (high + span - 1) // span, add_span, start)
    return jnp.where(positions < high, mixed / total, 0)
