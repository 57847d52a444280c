"""The ops in which a token sees the others of its request."""

from typing import Any

from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.ops import Op
from hloserve.models.batch import Batch
from hloserve.models.caches import WindowPool
from hloserve.models.marks import call_marked


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array | WindowPool,
    batch: Batch,
    *,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0,
    sinks: Array | None = None,
    mutual: bool = False,
    shard: Shard = Shard.NONE,
) -> tuple[Array, Any]:
    """Stores `k` and `v` `[T,KH,D]`, attends causally with `q[T,H,D]`, and returns the new pool.

    `scale` defaults to `D ** -0.5`. A query sees the last `window` positions, or with 0, all that
    the pool keeps. A score is limited to `soft_cap` by a tanh, and `sinks[H]` are scores that take
    part in the softmax and have no value. With `mutual`, the tokens of an image see each other.
    """
    _check_attention(q, k, window)
    if not 0 <= soft_cap < 2**31:
        raise HloserveError(f"soft_cap is {soft_cap}; give a positive number, or 0 for none")
    if isinstance(pool, WindowPool):
        if window > pool.window:
            raise HloserveError(f"window is {window}, but its pool keeps only {pool.window} tokens")
        assert batch.window_block_tables is not None
        batch, window = (
            batch._replace(block_tables=batch.window_block_tables),
            window or pool.window,
        )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    settings: dict[str, Any] = {"scale": float(scale), "window": int(window)}
    settings |= {"soft_cap": float(soft_cap)} if soft_cap else {}
    settings |= {"mutual": True} if mutual else {}
    array = pool.array if isinstance(pool, WindowPool) else pool
    operands = q, k, v, array, *_pages(batch), *(() if sinks is None else (sinks,))
    x, array = call_marked(Op.PAGED_ATTENTION, *operands, shard=shard, **settings)
    return x, WindowPool(array, pool.window) if isinstance(pool, WindowPool) else array


def self_attention(
    q: Array,
    k: Array,
    v: Array,
    batch: Batch,
    *,
    scale: float | None = None,
    window: int = 0,
    causal: bool = False,
) -> Array:
    """For an encoder: each query of `q[T,H,D]` attends to its request's `k` and `v` `[T,KH,D]`.

    It sees the tokens that are less than `window` away, or with 0, all. With `causal`, it sees none
    that come after it.
    """
    _check_attention(q, k, window)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    settings: dict[str, Any] = {"scale": float(scale), "window": min(int(window), 2**30)}
    starts = batch.query_start_loc if batch.patch_start_loc is None else batch.patch_start_loc
    return call_marked(
        Op.SELF_ATTENTION, q, k, v, starts, shard=Shard.HEAD, causal=bool(causal), **settings
    )


def latent_attention(
    q: Array,
    latent: Array,
    pool: Array,
    batch: Batch,
    *,
    scale: float,
    value_size: int,
    shard: Shard = Shard.NONE,
) -> tuple[Array, Array]:
    """Like `paged_attention`, with `latent[T,D]` as each head's key, and its start as the value."""
    if not 0 < value_size <= latent.shape[-1]:
        raise HloserveError(f"value_size is {value_size}; it must be from 1 to {latent.shape[-1]}")
    settings = {"scale": float(scale), "value_size": int(value_size)}
    return call_marked(
        Op.LATENT_ATTENTION, q, latent, pool, *_pages(batch), shard=shard, **settings
    )


def _check_attention(q: Array, k: Array, window: int) -> None:
    if q.ndim == k.ndim == 3 and q.shape[1] % k.shape[1]:
        raise HloserveError(f"q has {q.shape[1]} heads; it needs a multiple of k's {k.shape[1]}")
    if not 0 <= window < 2**31:
        raise HloserveError(f"window is {window}; give a number of positions, or 0 for all")


def _pages(batch: Batch) -> tuple[Array, ...]:
    return batch.query_start_loc, batch.seq_lens, batch.block_tables, batch.request_distribution
