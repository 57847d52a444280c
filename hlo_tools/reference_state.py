"""What the ops with a state compute, in plain JAX.

Tokens go one at a time through the same code, so no chunking and no batch changes a bit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

NORM_EPSILON = 1e-6  # of the delta rule's queries and keys


def recurrent(
    pool: Array,
    starts: Array,
    reads: Array,
    writes: Array,
    distribution: Array,
    *inputs: Array,
    step: Callable[..., tuple[Array, Array]],
) -> tuple[Array, Array]:
    """`step(state, *one_token_of_each_input)` returns the next state and the token's output."""
    one = [jax.ShapeDtypeStruct(each.shape[1:], each.dtype) for each in (pool, *inputs)]
    _, output = jax.eval_shape(step, *one)

    def at(array: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    def put(array: Array, value: Array, index: Array) -> Array:
        return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)

    def run_request(row: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        def run_token(slot: Array, carried: tuple[Array, ...]) -> tuple[Array, ...]:
            state, outputs, pool = carried
            state, output = step(state, *(at(each, slot) for each in inputs))
            target = at(writes, slot)
            # A loop of one turn or none, since XLA would copy the pool into a branch.
            turns = (target >= 0).astype(jnp.int32)
            pool = lax.fori_loop(0, turns, lambda _, pool: put(pool, state, target), pool)
            return state, put(outputs, output, slot), pool

        source = at(reads, row)
        state = jnp.where(source >= 0, at(carried[1], jnp.maximum(source, 0)), 0)
        first, end = at(starts, row), at(starts, row + 1)
        return lax.fori_loop(first, end, run_token, (state, *carried))[1:]

    outputs = jnp.zeros((writes.shape[0], *output.shape), output.dtype)
    return lax.fori_loop(0, distribution[2], run_request, (outputs, pool))


def causal_convolution(x: Array, pool: Array, *rest: Array, silu: bool) -> tuple[Array, Array]:
    batch, (weight, *bias) = rest[:4], (each.astype(jnp.float32) for each in rest[4:])

    def step(past: Array, x: Array) -> tuple[Array, Array]:
        inputs = jnp.concatenate([past, x[None]])
        y = sum(bias, (inputs * weight).sum(axis=0))
        return inputs[1:], jax.nn.silu(y) if silu else y

    return recurrent(pool, *batch, x, step=step)


def unit_length(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + NORM_EPSILON)


def gated_delta(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    rate: Array,
    pool: Array,
    *batch: Array,
    corrects: bool = True,
) -> tuple[Array, Array]:
    def by_head(x: Array) -> Array:
        if corrects:
            x = unit_length(x)
        return jnp.repeat(x, v.shape[1] // len(x), axis=0)[:, :, None]

    def step(state: Array, *token: Array) -> tuple[Array, Array]:
        q, k, v, decay, rate = token
        state, key = state * decay[:, None, None], by_head(k)
        error = v - (state * key).sum(axis=1) if corrects else v
        state += key * (rate[:, None] * error)[:, None, :]
        return state, (state * by_head(q)).sum(axis=1) * q.shape[-1] ** (-0.5 * corrects)

    return recurrent(pool, *batch, q, k, v, decay, rate, step=step)
