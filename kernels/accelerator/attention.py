"""The attention ops, in terms of one kernel for each platform, and what those kernels share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools.reference_attention import capped, locate_tokens, mutual_ends
from hloserve.kernels.accelerator.tiles import cut_tiles, real_starts, zero_padding

LOWEST = float(jnp.finfo(jnp.float32).min)  # a peak starts here, since -inf - -inf is NaN
Softmax = tuple[Array, Array, Array]  # for each query: its peak score, its total, its mixed values


class Pages(NamedTuple):
    starts: Array
    seq_lens: Array
    tables: Array
    distribution: Array

    def locate(self, tokens: int, pool: Array) -> tuple[Array, Array]:
        return locate_tokens(tokens, pool, *self[:3], self.distribution[2])

    def plan(self, tokens: int, tile_tokens: int, mutual: bool, aligned: bool = False) -> Array:
        """Four rows: each tile's request, its first token's slot, its count, and that position.

        With `mutual`, a fifth has the position before which it sees all keys, or 0.
        """
        starts = real_starts(self.starts, self.distribution)
        request, slot, count = cut_tiles(starts, tokens, tile_tokens, aligned)
        position = self.seq_lens[request] - (starts[request + 1] - slot)
        ends = [mutual_ends(self.seq_lens, self.distribution)[request]] if mutual else []
        return jnp.stack([request, slot, count, position, *ends])


@dataclass(frozen=True)
class Scoring:
    scale: float
    value_size: int  # a value is the start of a head's last side
    window: int = 0
    soft_cap: float = 0
    mutual: bool = False

    def ages(self, positions: Array, keys: Array, mutual_end: Array | int) -> Array:
        ages = positions - keys
        return jnp.where(keys < mutual_end, jnp.maximum(ages, 0), ages) if self.mutual else ages

    def first_key(self, position: Array) -> Array:
        return jnp.maximum(position + 1 - self.window, 0) if self.window else position * 0

    def add(self, state: Softmax, dots: Array, ages: Array, values: Array) -> Softmax:
        """One step of an online softmax. Keys that a query cannot see change no bit of its state.

        `ages` is each query's position less each key's. `values` must be finite, seen or not.
        """
        peak, total, mixed = state
        is_seen = (ages >= 0) & (ages < self.window) if self.window else ages >= 0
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
    scoring = Scoring(value_size=v.shape[-1], **settings)  # type: ignore[arg-type]
    return _run(attend, scoring, q, jnp.stack([k, v], axis=1), pool, Pages(*rest[:4]), *rest[4:])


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
