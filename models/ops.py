"""The marked ops: building blocks that a pass can replace with a kernel.

Each is an ordinary JAX function, so it also runs eagerly and under `jax.jit`. Activations are
float32. Hand a weight to an op as it is stored: one that was transposed or cast gets no kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference, reference_state
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.models.batch import Batch
from hloserve.models.caches import WindowPool
from hloserve.models.marks import call_marked, jit_marked


def embedding(table: Array, ids: Array, *, shard: Shard = Shard.NONE) -> Array:
    """Looks up `ids[T]` in `table[V,D]`."""
    return call_marked(Op.EMBEDDING, table, ids, shard=shard)


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, shard: Shard = Shard.NONE
) -> Array:
    """Returns `x[T,K] @ weight[N,K].T + bias[N]`."""
    weights = (weight,) if bias is None else (weight, bias)
    return call_marked(Op.LINEAR, x, *weights, shard=shard)


def head_linear(x: Array, weight: Array, *, shard: Shard = Shard.NONE) -> Array:
    """Multiplies each head of `x[T,H,K]` by its own matrix in `weight[H,N,K]`."""
    return call_marked(Op.HEAD_LINEAR, x, weight, shard=shard)


def rms_norm(x: Array, weight: Array | None = None, *, epsilon: float, offset: float = 0) -> Array:
    """Normalises the last axis of `x[T,D]` or `x[T,H,D]`, and scales it by `weight[D] + offset`."""
    weights = () if weight is None else (weight,)
    more: dict[str, Any] = {"offset": float(offset)} if offset and weights else {}
    return call_marked(Op.RMS_NORM, x, *weights, epsilon=float(epsilon), **more)


def layer_norm(x: Array, weight: Array, bias: Array | None = None, *, epsilon: float) -> Array:
    """Gives each row of `x[T,D]` mean 0 and variance 1, times `weight[D]`, plus `bias[D]`."""
    weights = (weight,) if bias is None else (weight, bias)
    return call_marked(Op.LAYER_NORM, x, *weights, epsilon=float(epsilon))


def activate(x: Array, *, activation: str) -> Array:
    """Returns `activation(x[T,N])`."""
    return call_marked(Op.ACTIVATE, x, activation=_known(activation))


def rotary_table(positions: Array, inverse_frequencies: ArrayLike, *, scale: float = 1.0) -> Array:
    """Returns the cosines and sines `[T,2,D/2]`, times `scale`, that every layer shares."""
    frequencies = jnp.asarray(inverse_frequencies, jnp.float32)
    return call_marked(Op.ROTARY_TABLE, positions, frequencies, scale=float(scale))


def rotary(x: Array, table: Array, *, partial: bool = False) -> Array:
    """Turns element i of each head of `x[T,H,D]` with element i + D/2.

    With `partial`, the table may be for less than a head, and turns only the start of each.
    """
    size = 2 * table.shape[-1]
    if x.shape[-1] < size or (x.shape[-1] > size and not partial):
        raise HloserveError(f"rotary: x has heads of {x.shape[-1]}, but the table is for {size}")
    return call_marked(Op.ROTARY, x, table)


def gated_activation(gate: Array, up: Array, *, activation: str = "silu") -> Array:
    """Returns `activation(gate[T,N]) * up[T,N]`."""
    return call_marked(Op.GATED_ACTIVATION, gate, up, activation=_known(activation))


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
        batch = batch._replace(block_tables=batch.window_block_tables)
        same: dict[str, Any] = {
            "scale": scale,
            "soft_cap": soft_cap,
            "sinks": sinks,
            "mutual": mutual,
            "shard": shard,
        }
        x, array = paged_attention(q, k, v, pool.array, batch, window=window or pool.window, **same)
        return x, WindowPool(array, pool.window)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    settings: dict[str, Any] = {"scale": float(scale), "window": int(window)}
    settings |= {"soft_cap": float(soft_cap)} if soft_cap else {}
    settings |= {"mutual": True} if mutual else {}
    operands = q, k, v, pool, *_pages(batch), *(() if sinks is None else (sinks,))
    return call_marked(Op.PAGED_ATTENTION, *operands, shard=shard, **settings)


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
    operands = (
        x,
        pool,
        *_slots(batch, "causal_convolution"),
        weight,
        *(() if bias is None else (bias,)),
    )
    return call_marked(Op.CAUSAL_CONVOLUTION, *operands, silu=bool(silu))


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


def experts(
    x: Array,
    router_logits: Array | tuple[Array, Array],
    gate: Array,
    up: Array,
    down: Array,
    *,
    top_k: int | None = None,
    normalize: bool | None = None,
    activation: str = "silu",
    biases: Sequence[Array] = (),
    shard: Shard = Shard.NONE,
) -> Array:
    """Mixes each token's gated experts.

    With `router_logits[T,E]`, they are its `top_k` best, by the softmax of those, and `normalize`
    makes the shares sum to 1. In their place, give the pair `(ids[T,K], shares[T,K])` from a router
    of your own. `biases` are those of the gate, the up and the down matrices.
    """
    if len(biases) not in (0, 3):
        raise HloserveError("experts: biases must be three arrays: [E,I], [E,I] and [E,D]")
    if isinstance(router_logits, tuple):
        if (top_k, normalize) != (None, None):
            raise HloserveError("experts: top_k and normalize go with logits, not with ids")
        operands = x, *router_logits, gate, up, down, *biases
        return call_marked(Op.ROUTED_EXPERTS, *operands, shard=shard, activation=_known(activation))
    if top_k is None or not 1 <= top_k <= len(gate):
        raise HloserveError(f"top_k is {top_k}; it must be from 1 to the {len(gate)} experts")
    if normalize is None:
        raise HloserveError("experts: say with normalize= whether the shares sum to 1")
    if biases or activation != "silu":
        shares, ids = jax.lax.top_k(jax.nn.softmax(router_logits), top_k)
        routing = ids, shares / shares.sum(axis=-1, keepdims=True) if normalize else shares
        return experts(
            x, routing, gate, up, down, activation=activation, biases=biases, shard=shard
        )
    settings = {"top_k": int(top_k), "normalize": bool(normalize)}
    return call_marked(Op.EXPERTS, x, router_logits, gate, up, down, shard=shard, **settings)


def select_rows(x: Array, logits_indices: Array) -> Array:
    """Returns the rows of `x[T,D]` whose logits are wanted."""
    return call_marked(Op.SELECT_ROWS, x, logits_indices)


def pool_rows(x: Array, batch: Batch, *, mode: str = "mean") -> Array:
    """For an encoder: the `mean`, the `first` or the `last` of each request's rows of `x[T,D]`."""
    if mode not in ("mean", "first", "last"):
        raise HloserveError(f"mode is {mode!r}; choose one of mean, first, last")
    if mode == "last":
        return select_rows(x, batch.logits_indices)
    operands = x, batch.logits_indices, batch.query_start_loc
    return call_marked(Op.POOL_ROWS, *operands, mean=mode == "mean")


def _check_attention(q: Array, k: Array, window: int) -> None:
    if q.ndim == k.ndim == 3 and q.shape[1] % k.shape[1]:
        raise HloserveError(f"q has {q.shape[1]} heads; it needs a multiple of k's {k.shape[1]}")
    if not 0 <= window < 2**31:
        raise HloserveError(f"window is {window}; give a number of positions, or 0 for all")


def _known(activation: str) -> str:
    if activation not in reference.ACTIVATIONS:
        known = ", ".join(reference.ACTIVATIONS)
        raise HloserveError(f"activation is {activation!r}; choose one of {known}")
    return activation


def _pages(batch: Batch) -> tuple[Array, ...]:
    return batch.query_start_loc, batch.seq_lens, batch.block_tables, batch.request_distribution


def _slots(batch: Batch, op: str) -> tuple[Array, ...]:
    if batch.state_reads is None or batch.state_writes is None:
        raise HloserveError(f"{op} needs a pool of states; put a State in kv_shapes")
    return batch.query_start_loc, batch.state_reads, batch.state_writes, batch.request_distribution
