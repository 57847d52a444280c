"""Ragged paged attention for CUDA, in Pallas on Triton. The pool keeps the contract's layout."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from hloserve.hlo_tools.reference_attention import capped, locate_tokens, saturate

KEY_TILE = 64  # starts at multiples of itself, so that chunking does not change a sum's order
MIN_SIDE = 16  # of a Triton matmul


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
    interpret: bool = False,
) -> tuple[Array, Array]:
    (tokens, heads, _), kv_heads, rows = q.shape, k.shape[1], len(seq_lens)
    launch = partial(
        pl.pallas_call,
        interpret=interpret,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
    )
    blocks, offsets = locate_tokens(tokens, pool, starts, seq_lens, tables, distribution[2])
    pool = launch(
        _write_kv,
        jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        grid=(tokens,),
        input_output_aliases={0: 0},
        name="hloserve_write_kv",
    )(pool, saturate(k, pool.dtype), saturate(v, pool.dtype), blocks, offsets)

    # A tile is some tokens of one request, with all the query heads of one KV head.
    group = pl.next_power_of_2(heads // kv_heads)
    tile_tokens = max((MIN_SIDE if tokens <= rows else 4 * MIN_SIDE) // group, 1)
    counts = jnp.where(jnp.arange(rows) < distribution[2], -(-jnp.diff(starts) // tile_tokens), 0)
    ends = jnp.cumsum(counts)
    tiles = jnp.arange(min(tokens, tokens // tile_tokens + rows))
    requests = jnp.minimum((tiles[:, None] >= ends).sum(axis=-1), rows - 1)
    slots = starts[requests] + (tiles - (ends - counts)[requests]) * tile_tokens
    left = jnp.where(tiles < ends[-1], starts[requests + 1] - slots, 0)
    plan = jnp.stack(
        [requests, slots, jnp.minimum(left, tile_tokens), seq_lens[requests] - left], axis=1
    )
    sinks = jnp.full(heads, -jnp.inf) if sinks is None else sinks
    mixed = launch(
        partial(
            _attend,
            tile_tokens=tile_tokens,
            group=group,
            scale=scale,
            window=window,
            soft_cap=soft_cap,
        ),
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(len(tiles), kv_heads),
        name="hloserve_paged_attention",
    )(saturate(q, pool.dtype), pool, tables, plan, sinks.astype(jnp.float32))
    is_real = jnp.arange(tokens) < starts[distribution[2]]
    return jnp.where(is_real[:, None, None], mixed, 0), pool


def _write_kv(
    _: Any, k_ref: Any, v_ref: Any, blocks_ref: Any, offsets_ref: Any, pool_ref: Any
) -> None:
    token, (_, kv_heads, head_dim) = pl.program_id(0), k_ref.shape
    heads = jnp.arange(pl.next_power_of_2(kv_heads))[:, None]
    features = jnp.arange(pl.next_power_of_2(head_dim))[None, :]
    mask = (heads < kv_heads) & (features < head_dim)
    block, offset = blocks_ref[token], offsets_ref[token]

    @pl.when(block < pool_ref.shape[0])
    def write() -> None:
        for side, ref in enumerate((k_ref, v_ref)):
            values = triton.load(ref.at[token, heads, features], mask=mask, other=0.0)
            triton.store(pool_ref.at[block, offset, side, heads, features], values, mask=mask)


def _attend(
    q_ref: Any,
    pool_ref: Any,
    tables_ref: Any,
    plan_ref: Any,
    sinks_ref: Any,
    out_ref: Any,
    *,
    tile_tokens: int,
    group: int,
    scale: float,
    window: int,
    soft_cap: float,
) -> None:
    tile, kv_head = pl.program_id(0), pl.program_id(1)
    request, slot, count, first = (plan_ref[tile, field] for field in range(4))
    _, block_size, _, kv_heads, head_dim = pool_ref.shape
    real_group = q_ref.shape[1] // kv_heads

    queries = jnp.arange(tile_tokens * group)[:, None]
    tokens, members = queries // group, queries % group
    features = jnp.arange(max(pl.next_power_of_2(head_dim), MIN_SIDE))[None, :]
    is_real = (tokens < count) & (members < real_group) & (features < head_dim)
    place = (slot + tokens, kv_head * real_group + members, features)
    q = triton.load(q_ref.at[place], mask=is_real, other=0.0)
    positions = first + tokens
    low = jnp.maximum(first + 1 - window, 0) if window else 0
    high = jnp.where(count > 0, first + count, 0)

    def add_keys(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        keys = index * KEY_TILE + jnp.arange(KEY_TILE)
        is_stored = (low <= keys) & (keys < high)
        blocks = triton.load(tables_ref.at[request, keys // block_size], mask=is_stored, other=0)
        k, v = (
            triton.load(
                pool_ref.at[blocks[:, None], keys[:, None] % block_size, side, kv_head, features],
                mask=is_stored[:, None] & (features < head_dim),
                other=0.0,
            )
            for side in range(2)
        )
        is_seen = keys[None, :] <= positions
        if window:
            is_seen &= keys[None, :] > positions - window
        scores = jnp.where(is_seen, capped(_dot(q, k.T) * scale, soft_cap), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak[:, None])
        mixed = mixed * decay[:, None] + _dot(weights.astype(v.dtype), v)
        return new_peak, total * decay + weights.sum(axis=1), mixed

    zeros = jnp.zeros(len(q), jnp.float32)
    start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(q.shape, jnp.float32))
    peak, total, mixed = lax.fori_loop(low // KEY_TILE, pl.cdiv(high, KEY_TILE), add_keys, start)
    member = jnp.minimum(jnp.arange(len(q)) % group, real_group - 1)
    total += jnp.exp(triton.load(sinks_ref.at[kv_head * real_group + member]) - peak)
    triton.store(out_ref.at[place], mixed / total[:, None], mask=is_real)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
