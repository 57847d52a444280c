"""Ragged paged attention: a scatter of this step's KV, then a kernel that streams pages to VMEM.

The pool is bf16, with one row a token: each head's key and then its value, padded to whole lanes.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator.attention import Pages, Scoring
from hloserve.kernels.accelerator.matmuls import dot_rows
from hloserve.kernels.accelerator.tpu.limits import (
    LANES,
    SMEM_BYTES,
    VMEM_BYTES,
    VMEM_LIMIT_BYTES,
    round_up,
)

HEAD_AXIS = 2
SUBLANES = 16  # of bf16
MAX_ROWS, MAX_KEYS = 256, 512  # of a tile
MAX_PAGES = SMEM_BYTES // 16  # two rows of the block table take half, and the plan has the rest


@dataclass(frozen=True)
class Spans:
    """Whole lanes of a token's row that hold each head's key, or each head's value.

    The kernel slices only those. A query is zero beside its own key, and a result is cut after.
    """

    starts: tuple[int, ...]
    offsets: tuple[int, ...]  # of the head's own part in its span
    size: int

    @classmethod
    def around(cls, firsts: range, size: int, width: int) -> Spans:
        size = max(round_up(first % LANES + size, LANES) for first in firsts)
        starts = tuple(min(first // LANES * LANES, width - size) for first in firsts)
        return cls(starts, tuple(a - b for a, b in zip(firsts, starts, strict=True)), size)


def pool_type(contract: TensorType) -> TensorType:
    num_blocks, block_size, *token = contract.shape
    return TensorType("bf16", (num_blocks, block_size, round_up(math.prod(token), LANES)))


def obstacle(pool: TensorType, tables: TensorType) -> str | None:
    _, block_size, width = pool_type(pool).shape
    if block_size % SUBLANES or 4 * block_size * width > VMEM_BYTES // 2:
        return f"the TPU kernel needs blocks of at most 4 MiB, in multiples of {SUBLANES} tokens"
    if tables.shape[1] > MAX_PAGES:
        return f"the TPU kernel takes {MAX_PAGES:,} blocks a sequence; lower max_model_len"
    return None


def attend(
    q: Array,
    sides: Array,
    pool: Array,
    sinks: Array,
    pages: Pages,
    scoring: Scoring,
    *,
    interpret: Any = False,
) -> tuple[Array, Array]:
    (tokens, num_sides, kv_heads, head_dim), (_, block_size, width) = sides.shape, pool.shape
    blocks, offsets = pages.locate(tokens, pool)
    new = sides.swapaxes(1, 2).reshape(tokens, -1).astype(pool.dtype)
    stride, used, group = num_sides * head_dim, new.shape[1], q.shape[1] // kv_heads
    new = jnp.pad(new, ((0, 0), (0, width - used)))
    flat = pool.reshape(-1, width).at[blocks * block_size + offsets].set(new, mode="drop")
    pool = flat.reshape(pool.shape)

    keys = Spans.around(range(0, used, stride), head_dim, width)
    values = Spans.around(range(stride - head_dim, used, stride), scoring.value_size, width)
    # Two blocks of queries, of sinks and of results, and one softmax.
    row_bytes = kv_heads * (4 * keys.size + 12 * values.size + 16 * LANES)
    most_rows = min(VMEM_BYTES // 2 // row_bytes, MAX_ROWS) if tokens > len(pages.seq_lens) else 0
    least = SUBLANES // math.gcd(SUBLANES, group)
    tile_tokens = max(most_rows // group // least, 1) * least
    rows = tile_tokens * group
    key_tile = min(MAX_KEYS, VMEM_BYTES // 2 // (4 * width)) // LANES * LANES
    key_tile = max(key_tile // block_size, 1) * block_size

    grouped = q.astype(pool.dtype).reshape(tokens, kv_heads, group, head_dim)
    queries = jnp.stack(
        [
            jnp.pad(
                grouped[:, head].reshape(-1, head_dim),
                ((0, -tokens * group % rows), (offset, keys.size - head_dim - offset)),
            )
            for head, offset in enumerate(keys.offsets)
        ]
    )

    def by_tile(size: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (kv_heads, rows, size), lambda i, _, slots, *rest: (0, slots[i] // tile_tokens, 0)
        )

    plan = pages.plan(tokens, tile_tokens, aligned=True)
    # The table would not fit in SMEM, so a tile gets its own row, as whole tiles of a vector.
    tables = jnp.pad(pages.tables, ((0, 0), (0, -pages.tables.shape[1] % (8 * LANES))))
    table = pl.BlockSpec(tables.shape[1:], lambda i, row, *_: (row[i],), memory_space=pltpu.SMEM)
    mixed = pl.pallas_call(
        partial(_attend, keys=keys, values=values, group=group, scoring=scoring),
        jax.ShapeDtypeStruct((*queries.shape[:2], values.size), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(plan),
            grid=(jnp.count_nonzero(plan[2]),),
            in_specs=[
                table,
                by_tile(keys.size),
                pl.BlockSpec((kv_heads, rows, 1), lambda *_: (0, 0, 0)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_tile(values.size),
            scratch_shapes=[
                pltpu.VMEM((2, key_tile, width), pool.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                *(pltpu.VMEM((kv_heads, rows, n), jnp.float32) for n in (1, 1, values.size)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=VMEM_LIMIT_BYTES
        ),
        interpret=interpret,
        name="hloserve_attend",
    )(
        *plan,
        tables.ravel(),
        queries,
        jnp.tile(sinks.reshape(kv_heads, group, 1), (1, tile_tokens, 1)),
        pool,
    )
    size = scoring.value_size
    own = [
        mixed[head, : tokens * group, offset : offset + size].reshape(tokens, group, size)
        for head, offset in enumerate(values.offsets)
    ]
    return jnp.concatenate(own, axis=1), pool


def _attend(*refs: Any, keys: Spans, values: Spans, group: int, scoring: Scoring) -> None:
    """A tile is one request's tokens in one block of queries. The next tile may share the block."""
    slot, count, first, ahead, last = (ref[pl.program_id(0)] for ref in refs[1:6])
    table_ref, q_ref, sinks_ref, pool_ref, out_ref, kv_ref, arrived, *softmax_refs = refs[6:]
    rows, key_tile, block_size = q_ref.shape[1], kv_ref.shape[1], pool_ref.shape[1]
    low, high = scoring.first_key(first), last + 1
    own_row = lax.rem(slot * group, rows)  # its first in the block

    def each_copy(tile: Array, action: str) -> None:
        buffer, origin = lax.rem(tile, 2), tile * key_tile

        def copy(page: Array, _: None) -> None:
            start = pl.multiple_of(page * block_size - origin, block_size)
            place = kv_ref.at[buffer, pl.ds(start, block_size)]
            source = pool_ref.at[table_ref[page]]
            getattr(pltpu.make_async_copy(source, place, arrived.at[buffer]), action)()

        end = pl.cdiv(jnp.minimum(high, origin + key_tile), block_size)
        lax.fori_loop(lax.div(jnp.maximum(low, origin), block_size), end, copy, None)

    def count_along(axis: int, *shape: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def add_keys(tile: Array, _: None) -> None:
        pl.when((tile + 1) * key_tile < high)(lambda: each_copy(tile + 1, "start"))
        each_copy(tile, "wait")
        buffer, origin = lax.rem(tile, 2), tile * key_tile
        tokens = lax.div(count_along(0, rows, key_tile), group) - lax.div(own_row, group)
        latest = jnp.minimum(first + tokens + ahead, last)
        is_seen = scoring.sees(first + tokens, latest, origin + count_along(1, rows, key_tile))
        positions = origin + count_along(0, key_tile, values.size)
        is_stored = (low <= positions) & (positions < high)  # any other position may hold NaN
        for head, (k_start, v_start) in enumerate(zip(keys.starts, values.starts, strict=True)):
            dots = dot_rows(q_ref[head], kv_ref[buffer, :, pl.ds(k_start, keys.size)])
            v = kv_ref[buffer, :, pl.ds(v_start, values.size)]
            v = jnp.where(is_stored, v.astype(jnp.float32), 0).astype(v.dtype)
            peak, total, mixed = (ref.at[head] for ref in softmax_refs)
            state = peak[...], total[...], mixed[...]
            peak[...], total[...], mixed[...] = scoring.add(state, dots, is_seen, v)

    each_copy(lax.div(low, key_tile), "start")
    peak_ref, total_ref, mixed_ref = softmax_refs
    peak_ref[...] = sinks_ref[...]
    total_ref[...] = jnp.ones(total_ref.shape, jnp.float32)
    mixed_ref[...] = jnp.zeros(mixed_ref.shape, jnp.float32)
    lax.fori_loop(lax.div(low, key_tile), pl.cdiv(high, key_tile), add_keys, None)
    row = count_along(0, rows, values.size) - own_row
    is_own = (row >= 0) & (row < count * group)
    for head in range(len(keys.starts)):
        out_ref[head] = jnp.where(is_own, mixed_ref[head] / total_ref[head], out_ref[head])
