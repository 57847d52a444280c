"""The ops that keep nothing between steps, other than attention."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.ops import Op
from hloserve.models.batch import Batch
from hloserve.models.marks import call_marked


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


def _known(activation: str) -> str:
    if activation not in reference.ACTIVATIONS:
        known = ", ".join(reference.ACTIVATIONS)
        raise HloserveError(f"activation is {activation!r}; choose one of {known}")
    return activation
