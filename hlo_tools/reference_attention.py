"""What the attention ops compute, in plain JAX. Kernels are tested against these."""

import jax.numpy as jnp
from jax import Array, lax

from hloserve.hlo_tools.reference import exact_einsum

QUERY_TILE = 16  # attention works on this many queries of one request at once,
KEY_TILE = 128  # and on about this many stored positions


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array,
    starts: Array,
    seq_lens: Array,
    tables: Array,
    distribution: Array,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int,
    soft_cap: float = 0,
    mutual: bool = False,
) -> tuple[Array, Array]:
    """A pool of one side holds only the keys, which are then the values too."""
    num_tokens, num_heads, head_dim = q.shape
    places = locate_tokens(num_tokens, pool, starts, seq_lens, tables, distribution[2])
    sides = jnp.stack([k, v][: pool.shape[2]], axis=1)
    pool = pool.at[places].set(saturate(sides, pool.dtype), mode="drop")
    queries = jnp.pad(q * scale, ((0, QUERY_TILE), (0, 0), (0, 0)))
    queries = queries.reshape(-1, k.shape[1], num_heads // k.shape[1], head_dim)

    # Tiles go in slot order, so each overwrites the zeros that the one before spilt past its row.
    def attend_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, slot, output = state
        end = starts[row + 1]
        count = jnp.minimum(end - slot, QUERY_TILE)
        tile = lax.dynamic_slice_in_dim(queries, slot, QUERY_TILE)
        first = seq_lens[row] - (end - slot)
        seen = mutual_ends(seq_lens, distribution)[row] if mutual else None
        mixed = _attend(tile, count, first, seen, pool, tables, row, sinks, window, soft_cap)
        output = lax.dynamic_update_slice_in_dim(output, mixed, slot, axis=0)
        return row + (slot + count == end), slot + count, output

    start = (jnp.int32(0), jnp.int32(0), jnp.zeros_like(queries))
    *_, output = lax.while_loop(lambda state: state[0] < distribution[2], attend_tile, start)
    return output[:num_tokens].reshape(q.shape), pool


def latent_attention(
    q: Array, latent: Array, pool: Array, *batch: Array, scale: float, value_size: int
) -> tuple[Array, Array]:
    shared = latent[:, None]
    mixed, pool = paged_attention(q, shared, shared, pool, *batch, scale=scale, window=0)
    return mixed[..., :value_size], pool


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


def mutual_ends(seq_lens: Array, distribution: Array) -> Array:
    """The length of each request whose tokens of this step see each other, and 0 for the rest."""
    rows = jnp.arange(seq_lens.shape[0])
    return jnp.where((distribution[0] <= rows) & (rows < distribution[1]), seq_lens, 0)


def saturate(x: Array, dtype: jnp.dtype) -> Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype)


def capped(x: Array, soft_cap: float) -> Array:
    return soft_cap * jnp.tanh(x / soft_cap) if soft_cap else x


def _attend(
    tile: Array,
    count: Array,
    first: Array,
    mutual_end: Array | None,
    pool: Array,
    tables: Array,
    row: Array,
    sinks: Array | None,
    window: int,
    soft_cap: float,
) -> Array:
    """Online softmax for `count` queries, from position `first` on, over the blocks they see."""
    blocks_at_once = max(1, KEY_TILE // pool.shape[1])
    span, last = blocks_at_once * pool.shape[1], pool.shape[2] - 1
    positions = (first + jnp.arange(QUERY_TILE))[:, None, None, None]
    low, high = jnp.maximum(first - window + 1, 0) if window else 0, first + count
    high = high if mutual_end is None else jnp.maximum(high, mutual_end)

    def add_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        entries = index * blocks_at_once + jnp.arange(blocks_at_once)
        blocks = tables.at[row, entries].get(mode="clip")
        kv = jnp.take(pool, blocks, axis=0, mode="clip").reshape(span, *pool.shape[2:])
        keys = index * span + jnp.arange(span)
        kv = jnp.where(
            ((low <= keys) & (keys < high))[:, None, None, None], kv.astype(jnp.float32), 0
        )
        latest = positions if mutual_end is None else jnp.maximum(positions, mutual_end - 1)
        is_seen = (keys <= latest) & (keys > positions - window if window else True)
        scores = capped(exact_einsum("qhgd,shd->qhgs", tile, kv[:, 0]), soft_cap)
        scores = jnp.where(is_seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, mixed * decay + exact_einsum("qhgs,shd->qhgd", weights, kv[:, last])

    zeros = jnp.zeros((*tile.shape[:-1], 1), jnp.float32)
    start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(tile))
    peak, total, mixed = lax.fori_loop(low // span, (high + span - 1) // span, add_span, start)
    if sinks is not None:
        total += jnp.exp(sinks.astype(jnp.float32).reshape(total.shape[1:]) - peak)
    return jnp.where(positions < high, mixed / total, 0)
