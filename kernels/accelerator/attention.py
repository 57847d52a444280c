"""The attention ops, in terms of one kernel for each platform, and what those kernels share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools.reference_attention import capped, locate_tokens, mutual_ends
from hloserve.hlo_tools.signature import DTYPES, TensorType
from hloserve.kernels.accelerator.tiles import cut_tiles, real_starts, zero_padding

LOWEST = float(jnp.finfo(jnp.float32).min)  # a peak starts here, since -inf - -inf is NaN
SCRATCH_BLOCK = 32  # tokens
Softmax = tuple[Array, Array, Array]  # for each query: its peak score, its total, its mixed values


class Pages(NamedTuple):
    starts: Array
    seq_lens: Array
    tables: Array
    distribution: Array
    ahead: Array | int = 0  # how many later positions a query sees, or those of each request

    def locate(self, tokens: int, pool: Array) -> tuple[Array, Array]:
        return locate_tokens(tokens, pool, *self[:3], self.distribution[2])

    def plan(self, tokens: int, tile_tokens: int, aligned: bool = False) -> Array:
        """Six rows: each tile's request, first slot, count, position, `ahead` and last key."""
        starts = real_starts(self.starts, self.distribution)
        request, slot, count = cut_tiles(starts, tokens, tile_tokens, aligned)
        position = self.seq_lens[request] - (starts[request + 1] - slot)
        ahead = jnp.broadcast_to(self.ahead, self.seq_lens.shape)[request]
        end = jnp.minimum(position + count + ahead, self.seq_lens[request])
        return jnp.stack([request, slot, count, position, ahead, end - 1])


@dataclass(frozen=True)
class Scoring:
    scale: float
    value_size: int  # a value is the start of a head's last side
    window: int = 0
    soft_cap: float = 0

    def first_key(self, position: Array) -> Array:
        return jnp.maximum(position + 1 - self.window, 0) if self.window else position * 0

    def sees(self, positions: Array, latest: Array, keys: Array) -> Array:
        return (
            (keys <= latest) & (keys > positions - self.window) if self.window else keys <= latest
        )

    def add(self, state: Softmax, dots: Array, is_seen: Array, values: Array) -> Softmax:
        """One step of an online softmax. Keys that a query cannot see change no bit of its state.

        `values` must be finite, seen or not.
        """
        peak, total, mixed = state
        scores = jnp.where(is_seen, capped(dots * self.scale, self.soft_cap), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        added = jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return new_peak, total * decay + weights.sum(axis=1, keepdims=True), mixed * decay + added


# From q, this step's sides `[T, S, KH, D]`, the pool and the sinks, to the result and the pool.
Attend = Callable[[Array, Array, Array, Array, Pages, Scoring], tuple[Array, Array]]


def paged_attention(
    attend: Attend, q: Array, k: Array, v: Array, pool: Array, *rest: Array, **settings: float
) -> tuple[Array, Array]:
    pages = Pages(*rest[:4])
    if settings.pop("mutual", False):
        pages = pages._replace(ahead=mutual_ends(pages.seq_lens, pages.distribution))
    scoring = Scoring(value_size=v.shape[-1], **settings)  # type: ignore[arg-type]
    return _run(attend, scoring, q, jnp.stack([k, v], axis=1), pool, pages, *rest[4:])


def latent_attention(
    attend: Attend,
    q: Array,
    latent: Array,
    pool: Array,
    *pages: Array,
    scale: float,
    value_size: int,
) -> tuple[Array, Array]:
    return _run(attend, Scoring(scale, value_size), q, latent[:, None, None], pool, Pages(*pages))


def self_attention(
    attend: Attend,
    q: Array,
    k: Array,
    v: Array,
    starts: Array,
    *,
    pool_type: Callable[[TensorType], TensorType],
    scale: float,
    window: int,
    causal: bool,
) -> Array:
    """Each request starts a block of a scratch pool, so its slot changes the order of no sum."""
    contract, tables = scratch_types(k.shape, len(starts) - 1)
    pool, lengths = pool_type(contract), jnp.diff(starts)
    blocks = -(-lengths // SCRATCH_BLOCK)
    own = (jnp.cumsum(blocks) - blocks)[:, None] + jnp.arange(tables.shape[1])
    ahead = 0 if causal else (window or len(q)) - 1
    pages = Pages(starts, lengths, own, jnp.array([0, 0, len(lengths)]), ahead)
    sides, scoring = jnp.stack([k, v], axis=1), Scoring(scale, v.shape[-1], window)
    return _run(attend, scoring, q, sides, jnp.zeros(pool.shape, DTYPES[pool.dtype]), pages)[0]


def scratch_types(keys: Sequence[int], num_requests: int) -> tuple[TensorType, TensorType]:
    """Of the pool that holds keys of that shape and their values, and of its block tables."""
    pages = -(-keys[0] // SCRATCH_BLOCK)
    pool = TensorType("f16", (pages + num_requests, SCRATCH_BLOCK, 2, *keys[1:]))
    return pool, TensorType("i32", (num_requests, pages))


def _run(
    attend: Attend,
    scoring: Scoring,
    q: Array,
    sides: Array,
    pool: Array,
    pages: Pages,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    sinks = jnp.full(q.shape[1], LOWEST) if sinks is None else sinks.astype(jnp.float32)
    mixed, pool = attend(q, sides, pool, jnp.maximum(sinks, LOWEST), pages, scoring)
    return zero_padding(mixed, pages.starts[pages.distribution[2]]), pool
