"""The device sampler's stages. Each treats every row alone, and leaves a neutral row as it is.

None has a branch that depends on data, since a GPU would stop the host to take it. Sums are of
integers, since XLA adds floats in an order that changes with the number of rows.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hloserve.runtime.sampling.sampler import GREEDY_BELOW, MIN_LOGPROB, NO_TOKEN

# A row's settings travel as one array of 32-bit words, so that a step makes one upload.
SETTINGS = np.dtype(
    [(name, np.uint32) for name in ("key_high", "key_low", "position", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
)
EDIT = np.dtype([("row", np.int32), ("id", np.int32), ("add", np.float32), ("ratio", np.float32)])
_DIGIT_BITS = 2


def as_words(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint32).reshape(len(records), -1)


@jax.jit
def edit(scores: Array, edits: Array) -> Array:
    """Adds to some distinct scores, then lowers them by a ratio. Rows past the end are padding."""
    rows, ids, add, ratio = _fields(edits, EDIT)
    old = scores[rows, ids] + add
    return scores.at[rows, ids].set(jnp.where(old > 0, old / ratio, old * ratio), mode="drop")


@jax.jit
def mask(scores: Array, allowed: Array) -> Array:
    bits = jnp.unpackbits(allowed, axis=1, count=scores.shape[1], bitorder="little")
    return jnp.minimum(scores, jnp.where(bits, jnp.inf, -jnp.inf))


@jax.jit
def truncate(scores: Array, settings: Array) -> Array:
    """Applies top-k, then top-p, and keeps all ties at an edge."""
    *_, top_k, temperature, top_p, _ = (field[:, None] for field in _fields(settings, SETTINGS))
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores), jnp.uint32)
    ranks = jnp.where(scores < 0, ~bits, bits | jnp.uint32(1 << 31))  # ordered as the scores are
    is_cut = (top_k > 0) & (ranks < _edge(ranks, jnp.ones_like(ranks), top_k))
    weights = jnp.where(is_cut, 0, jnp.exp(_log_weights(scores, temperature)))
    shares = jnp.round(weights * (2.0**31 / _total(weights))).astype(jnp.uint32)
    nucleus = jnp.maximum(top_p * shares.sum(axis=1, keepdims=True), 1).astype(jnp.uint32)
    is_cut |= (top_p < 1) & (ranks < _edge(ranks, shares, nucleus))
    return jnp.minimum(scores, jnp.where(is_cut, -jnp.inf, jnp.inf))


@partial(jax.jit, static_argnums=2)
def pick(scores: Array, settings: Array, length: int) -> Array:
    """Applies min-p and draws. The result is padded to `length`, the same for every step."""
    *key, position, _, temperature, _, min_p = _fields(settings, SETTINGS)

    def noise(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, scores.shape[1:], mode="high")

    log_weights = _log_weights(scores, temperature[:, None])
    noisy = log_weights + jax.vmap(noise)(jnp.stack(key, axis=1), position)
    noisy = jnp.where(log_weights >= jnp.log(min_p)[:, None], noisy, -jnp.inf)
    token_ids = jnp.where(temperature[:, None] < GREEDY_BELOW, scores, noisy).argmax(axis=1)
    token_ids = jnp.where(_has_peak(scores), token_ids, NO_TOKEN)
    return jnp.pad(token_ids, (0, length - len(token_ids)))


@partial(jax.jit, static_argnums=2)
def rank(logits: Array, token_ids: Array, count: int) -> tuple[Array, Array]:
    """Each row's given token and then its `count` likeliest: their ids and log-probabilities."""
    best = lax.top_k(logits, min(count, logits.shape[1]))[1]
    ids = jnp.concatenate([token_ids[: len(logits), None], best], axis=1)
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs = jnp.take_along_axis(shifted, ids, axis=1) - jnp.log(_total(jnp.exp(shifted)))
    return ids, jnp.where(_has_peak(logits)[:, None], jnp.maximum(logprobs, MIN_LOGPROB), jnp.nan)


def _fields(words: Array, layout: np.dtype) -> list[Array]:
    return [lax.bitcast_convert_type(words[:, i], layout[i]) for i in range(words.shape[1])]


def _has_peak(scores: Array) -> Array:
    """Whether a row has a finite maximum and no NaN."""
    return (scores < jnp.inf).all(axis=1) & (scores > -jnp.inf).any(axis=1)


def _total(weights: Array) -> Array:
    """Sums each row of fewer than a million weights from 0 to 1, to 36 binary places."""
    total = jnp.zeros((len(weights), 1))
    for place in (1, 2, 3):
        digits, weights = jnp.floor(weights * 4096), weights * 4096
        total += digits.astype(jnp.uint32).sum(axis=1, keepdims=True) * 4096.0**-place
        weights -= digits
    return total


def _log_weights(scores: Array, temperature: Array) -> Array:
    return (scores - scores.max(axis=1, keepdims=True)) / jnp.maximum(temperature, GREEDY_BELOW)


def _edge(ranks: Array, weights: Array, goal: Array) -> Array:
    """The highest rank from which up the weights reach `goal`, found by digits and with no sort."""
    digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)

    def refine(edge: Array, shift: Array) -> tuple[Array, None]:
        is_above = ranks[:, None] >= (edge | digits << shift)[..., None]
        reached = jnp.where(is_above, weights[:, None], 0).sum(axis=2) >= goal
        return edge | reached.sum(axis=1, keepdims=True, dtype=jnp.uint32) << shift, None

    shifts = jnp.arange(0, 32, _DIGIT_BITS, dtype=jnp.uint32)
    return lax.scan(refine, jnp.zeros(goal.shape, jnp.uint32), shifts, reverse=True)[0]
