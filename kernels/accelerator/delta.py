"""The gated delta rule, in terms of one kernel for each platform, and the step that they share.

Tokens go one at a time in prefill too, so no chunking changes a bit.
"""

from collections.abc import Callable

from jax import Array, lax

from hloserve.hlo_tools.reference_state import NORM_EPSILON
from hloserve.kernels.accelerator.tiles import real_starts, zero_padding


def gated_delta(
    walk: Callable[..., tuple[Array, Array]],
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    rate: Array,
    pool: Array,
    starts: Array,
    reads: Array,
    writes: Array,
    distribution: Array,
) -> tuple[Array, Array]:
    q, k = (x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + NORM_EPSILON) for x in (q, k))
    starts = real_starts(starts, distribution)
    read, pool = walk(q * q.shape[-1] ** -0.5, k, v, decay, rate, pool, starts, reads, writes)
    return zero_padding(read, starts[-1]), pool


def step(
    state: Array, q: Array, k: Array, v: Array, decay: Array, rate: Array
) -> tuple[Array, Array]:
    """For one head's `state[K, V]`, with `q` and `k` as columns, and `v` and the result as rows."""
    state *= decay
    state += k * (rate * (v - (state * k).sum(axis=0, keepdims=True)))
    return state, (state * q).sum(axis=0, keepdims=True)
