"""Ragged paged attention. The pool keeps the contract's layout."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.experimental.pallas.triton as triton
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from hloserve.hlo_tools.reference_attention import saturate
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator.attention import LOWEST, Pages, Scoring, Softmax
from hloserve.kernels.accelerator.gpu.launch import MIN_SIDE, launch, side_for
from hloserve.kernels.accelerator.matmuls import dot_rows

KEY_TILE_BYTES = 32 << 10  # two tiles and the queries must fit in the 99 KiB of the smaller GPUs
WANTED_BLOCKS = 512  # about four for each multiprocessor of an H100
MAX_SPLITS = 32


@dataclass(frozen=True)
class Tiling:
    """A block takes some tokens of one request, and some query heads of one KV head.

    Tile `i` of the keys starts at position `i * keys` and belongs to split `i % splits`, so neither
    a sequence's length nor its company changes the order of a sum.
    """

    tokens: int
    members: int  # query heads
    keys: int
    splits: int
    num_warps: int

    @classmethod
    def choose(cls, q: Array, pool: Array, num_requests: int, value_size: int) -> Tiling:
        (tokens, heads, head_dim), (_, _, sides, kv_heads, _) = q.shape, pool.shape
        group, width = heads // kv_heads, side_for(value_size)
        most_rows = max(min(64, 8192 // width), MIN_SIDE)
        members = min(pl.next_power_of_2(group), most_rows)
        rows = max(MIN_SIDE, members) if tokens <= num_requests else most_rows
        keys = max(min(64, KEY_TILE_BYTES // (2 * sides * side_for(head_dim))), MIN_SIDE)
        blocks = tokens * kv_heads * pl.cdiv(group, members)  # if each token is a decode
        splits = min(pl.next_power_of_2(pl.cdiv(WANTED_BLOCKS, blocks)), MAX_SPLITS)
        return cls(rows // members, members, keys, splits, 4 if width <= 256 else 8)


def pool_type(contract: TensorType) -> TensorType:
    return contract


def attend(
    q: Array,
    sides: Array,
    pool: Array,
    sinks: Array,
    pages: Pages,
    scoring: Scoring,
    *,
    interpret: bool = False,
) -> tuple[Array, Array]:
    (tokens, heads, _), kv_heads = q.shape, pool.shape[3]
    pool = launch(
        _write_kv,
        jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        (tokens,),
        interpret,
        input_output_aliases={0: 0},
    )(pool, saturate(sides, pool.dtype), *pages.locate(tokens, pool))

    tiling = Tiling.choose(q, pool, len(pages.seq_lens), scoring.value_size)
    plan = pages.plan(tokens, tiling.tokens)
    peaks, totals, mixed = launch(
        partial(_attend, tiling=tiling, scoring=scoring),
        [
            jax.ShapeDtypeStruct((tiling.splits, tokens, heads, size), jnp.float32)
            for size in (1, 1, scoring.value_size)
        ],
        (plan.shape[1], kv_heads * pl.cdiv(heads // kv_heads, tiling.members), tiling.splits),
        interpret,
        num_warps=tiling.num_warps,
    )(saturate(q, pool.dtype), pool, pages.tables, plan)
    if tiling.splits == 1:
        return _merged(peaks, totals, mixed, sinks[:, None]), pool
    result = jax.ShapeDtypeStruct((tokens, heads, scoring.value_size), jnp.float32)
    return launch(_merge, result, (tokens, heads), interpret)(peaks, totals, mixed, sinks), pool


def _merged(peaks: Array, totals: Array, mixed: Array, sinks: Array) -> Array:
    """Finishes a softmax from its splits, which are the first axis."""
    peak = jnp.maximum(peaks.max(axis=0), sinks)
    weights = jnp.exp(peaks - peak)
    return (weights * mixed).sum(axis=0) / ((weights * totals).sum(axis=0) + jnp.exp(sinks - peak))


def _merge(peaks_ref: Any, totals_ref: Any, mixed_ref: Any, sinks_ref: Any, out_ref: Any) -> None:
    """XLA would make three kernels of this."""
    token, head, (count, *_, size) = pl.program_id(0), pl.program_id(1), mixed_ref.shape
    splits, features = jnp.arange(count)[:, None], jnp.arange(side_for(size))
    place, mask = (splits, token, head, features[None, :]), features < size
    mixed = triton.load(mixed_ref.at[place], mask=mask[None, :], other=0.0)
    peaks, totals = (ref[:, token, head] for ref in (peaks_ref, totals_ref))
    merged = _merged(peaks, totals, mixed, sinks_ref[head])
    triton.store(out_ref.at[token, head, features], merged, mask=mask)


def _write_kv(_: Any, sides_ref: Any, blocks_ref: Any, offsets_ref: Any, pool_ref: Any) -> None:
    token, (_, sides, kv_heads, head_dim) = pl.program_id(0), sides_ref.shape
    heads = jnp.arange(pl.next_power_of_2(kv_heads))[:, None]
    features = jnp.arange(pl.next_power_of_2(head_dim))[None, :]
    mask = (heads < kv_heads) & (features < head_dim)
    block, offset = blocks_ref[token], offsets_ref[token]

    @pl.when(block < pool_ref.shape[0])
    def write() -> None:
        for side in range(sides):
            values = triton.load(sides_ref.at[token, side, heads, features], mask=mask, other=0.0)
            triton.store(pool_ref.at[block, offset, side, heads, features], values, mask=mask)


def _attend(
    q_ref: Any,
    pool_ref: Any,
    tables_ref: Any,
    plan_ref: Any,
    *out_refs: Any,
    tiling: Tiling,
    scoring: Scoring,
) -> None:
    request, slot, count, first, ahead, last = (plan_ref[i, pl.program_id(0)] for i in range(6))
    _, block_size, sides, kv_heads, head_dim = pool_ref.shape
    group, split = q_ref.shape[1] // kv_heads, pl.program_id(2)
    kv_head, part = divmod(pl.program_id(1), pl.cdiv(group, tiling.members))

    tokens, members = divmod(jnp.arange(tiling.tokens * tiling.members)[:, None], tiling.members)
    members += part * tiling.members
    is_real = (tokens < count) & (members < group)
    place = slot + tokens, kv_head * group + members
    # Triton's sides are powers of two, so what a latent has past its value is a second piece.
    bounds = [(0, scoring.value_size), (scoring.value_size, head_dim)]
    pieces = [(a + jnp.arange(side_for(b - a))[None, :], b) for a, b in bounds if a < b]
    queries = [
        triton.load(q_ref.at[*place, features], mask=is_real & (features < end), other=0.0)
        for features, end in pieces
    ]
    low, high = scoring.first_key(first), jnp.where(count > 0, last + 1, 0)
    latest = jnp.minimum(first + tokens + ahead, last)

    def add_keys(turn: Array, state: Softmax) -> Softmax:
        keys = (turn * tiling.splits + split) * tiling.keys + jnp.arange(tiling.keys)
        is_stored = (low <= keys) & (keys < high)  # any other position may hold NaN
        entries = tables_ref.at[request, lax.div(keys, block_size)]
        blocks = triton.load(entries, mask=is_stored, other=0)

        def load(side: int, features: Array, end: int) -> Array:
            where = blocks[:, None], lax.rem(keys, block_size)[:, None], side, kv_head, features
            mask = is_stored[:, None] & (features < end)
            return triton.load(pool_ref.at[where], mask=mask, other=0.0)

        k = [load(0, *piece) for piece in pieces]
        dots = reduce(jnp.add, map(dot_rows, queries, k, strict=True))
        v = k[0] if sides == 1 else load(1, *pieces[0])
        return scoring.add(state, dots, scoring.sees(first + tokens, latest, keys[None, :]), v)

    def turns_before(key_tile: Array) -> Array:
        return pl.cdiv(jnp.maximum(key_tile - split, 0), tiling.splits)

    zeros = jnp.zeros(tokens.shape, jnp.float32)
    start = (zeros + LOWEST, zeros, jnp.zeros(queries[0].shape, jnp.float32))
    turns = turns_before(low // tiling.keys), turns_before(pl.cdiv(high, tiling.keys))
    for ref, values in zip(out_refs, lax.fori_loop(*turns, add_keys, start), strict=True):
        features = jnp.arange(values.shape[1])[None, :]
        mask = is_real & (features < ref.shape[-1])
        triton.store(ref.at[split, *place, features], values, mask=mask)
