"""The gated delta rule, in terms of one kernel for each platform, and the step that they share.

Tokens go one at a time in prefill too, so no chunking changes a bit.
"""

from collections.abc import Callable
from functools import partial

from jax import Array

from hloserve.hlo_tools.reference_state import unit_length
from hloserve.kernels.accelerator.tiles import real_starts, zero_padding

Step = Callable[..., tuple[Array, Array]]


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
    *,
    corrects: bool = True,
) -> tuple[Array, Array]:
    if corrects:
        q, k = unit_length(q), unit_length(k)
        q *= q.shape[-1] ** -0.5
    starts = real_starts(starts, distribution)
    read, pool = walk(partial(_step, corrects), q, k, v, decay, rate, pool, starts, reads, writes)
    return zero_padding(read, starts[-1]), pool


def _step(
    corrects: bool, state: Array, q: Array, k: Array, v: Array, decay: Array, rate: Array
) -> tuple[Array, Array]:
    """For one head's `state[K, V]`, with `q` and `k` as columns, and `v` and the result as rows."""
    state *= decay
    error = v - (state * k).sum(axis=0, keepdims=True) if corrects else v
    state += k * (rate * error)
    return state, (state * q).sum(axis=0, keepdims=True)
