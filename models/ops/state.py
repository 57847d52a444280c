"""The ops that carry a state from each token of a request to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference_state
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.models.batch import Batch
from hloserve.models.marks import call_marked, jit_marked


def recurrent(
    step: Callable[[Array, Any], tuple[Array, Array]], pool: Array, inputs: Any, batch: Batch
) -> tuple[Array, Array]:
    """Runs `step(state, x)` over each request's tokens in order, from a state of zeros.

    `inputs` is a tree of arrays `[T, …]`, and `x` is one token's part of it. `step` is plain JAX,
    may close over weights, and returns the next state and the token's output. The results are the
    outputs `[T, …]` and the new pool.
    """
    slots, (leaves, tree) = _slots(batch, "recurrent"), jax.tree.flatten(inputs)
    if not leaves or any(leaf.shape[:1] != batch.input_ids.shape for leaf in leaves):
        raise HloserveError("recurrent: each of its inputs must be an array [T, …]")
    state, *token = (jax.ShapeDtypeStruct(each.shape[1:], each.dtype) for each in (pool, *leaves))
    # What the step closes over becomes operands, so that the passes see where it comes from.
    closed, result = jax.make_jaxpr(step, return_shape=True)(state, jax.tree.unflatten(tree, token))
    match result:
        case (jax.ShapeDtypeStruct() as after, jax.ShapeDtypeStruct()) if (
            after.shape == state.shape and after.dtype == state.dtype == jnp.float32
        ):
            pass
        case _:
            raise HloserveError(
                f"recurrent: its step must return (state, output), with a float32 state of the "
                f"shape {state.shape} that its State has, but it returns {result}"
            )
    count = 1 + len(slots) + len(leaves)

    def run(*operands: Array) -> tuple[Array, Array]:
        def bound(*arguments: Array) -> Any:
            return jax.core.eval_jaxpr(closed.jaxpr, operands[count:], *arguments)

        return reference_state.recurrent(*operands[:count], step=bound)

    mark = Mark(Op.RECURRENT, attributes={"num_inputs": len(leaves)})
    return jit_marked(run, mark.to_json())(pool, *slots, *leaves, *closed.consts)


def causal_convolution(
    x: Array, weight: Array, bias: Array | None, pool: Array, batch: Batch, *, silu: bool = False
) -> tuple[Array, Array]:
    """Convolves each channel of `x[T,C]` with its taps `weight[K,C]`, in a `State((K - 1, C))`."""
    if pool.ndim == 3 and pool.shape[1] + 1 != len(weight):
        raise HloserveError(
            f"weight has {len(weight)} taps, so its State needs {len(weight) - 1} rows"
        )
    slots = _slots(batch, "causal_convolution")
    weights = (weight,) if bias is None else (weight, bias)
    return call_marked(Op.CAUSAL_CONVOLUTION, x, pool, *slots, *weights, silu=bool(silu))


def gated_delta(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    rate: Array,
    pool: Array,
    batch: Batch,
    *,
    corrects: bool = True,
    shard: Shard = Shard.NONE,
) -> tuple[Array, Array]:
    """The gated delta rule, with a `State((H, K, V))`. `q` and `k` `[T,KH,K]` get unit length.

    Each token multiplies the state by `decay[T,H]`, moves what it holds for `k` towards `v[T,H,V]`
    by the share `rate[T,H]`, and reads it with `q * K ** -0.5`. Without `corrects`, it adds that
    share of `v` whatever it holds, and takes `q` and `k` as they are. That is Mamba-2's rule.
    """
    if v.ndim == k.ndim == 3 and v.shape[1] % k.shape[1]:
        raise HloserveError(f"v has {v.shape[1]} heads; it needs a multiple of k's {k.shape[1]}")
    slots = _slots(batch, "gated_delta")
    settings: dict[str, Any] = {} if corrects else {"corrects": False}
    return call_marked(Op.GATED_DELTA, q, k, v, decay, rate, pool, *slots, shard=shard, **settings)


def _slots(batch: Batch, op: str) -> tuple[Array, ...]:
    if batch.state_reads is None or batch.state_writes is None:
        raise HloserveError(f"{op} needs a pool of states; put a State in kv_shapes")
    return batch.query_start_loc, batch.state_reads, batch.state_writes, batch.request_distribution
