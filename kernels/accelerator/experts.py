"""Both expert ops as grouped matmuls, which read only the experts that real tokens chose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools import reference
from hloserve.hlo_tools.formats import Quantized
from hloserve.hlo_tools.reference_attention import saturate
from hloserve.kernels.accelerator.matmuls import WIDENED
from hloserve.kernels.accelerator.tiles import zero_padding

# Takes `x`, `rows`, weights `[E, N, K]` and `starts[E + 1]`, and gives a result for each weight.
# Its row `i` is `x[rows[i]]`, or with no `rows` `x[i]`, times the matrix of the expert whose run
# holds `i`. Rows in no run may hold anything.
GroupedMatmul = Callable[[Array, Array | None, Sequence[Array], Array], Sequence[Array]]

WIDENED_BYTES = 128 << 20  # of one weight's experts at a time


def experts(
    matmul: GroupedMatmul,
    ends: Array,
    x: Array,
    logits: Array,
    *weights: Array,
    top_k: int,
    normalize: bool,
) -> Array:
    ids = jnp.argsort(-logits, axis=-1, stable=True)[:, :top_k]
    shares = jnp.take_along_axis(jax.nn.softmax(logits, axis=-1), ids, axis=-1)
    if normalize:
        shares /= shares.sum(axis=-1, keepdims=True)
    return routed_experts(matmul, ends, x, ids, shares, *weights, activation="silu")


def routed_experts(
    matmul: GroupedMatmul,
    ends: Array,
    x: Array,
    ids: Array,
    shares: Array,
    gate: Array,
    up: Array,
    down: Array,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    *,
    activation: str,
) -> Array:
    """The last element of `ends` is the number of real rows."""
    count, (tokens, top_k) = len(gate), ids.shape
    is_known = (ids >= 0) & (ids < count)
    keys = jnp.where(is_known & (jnp.arange(tokens) < ends[-1])[:, None], ids, count).ravel()
    chosen, order = jax.lax.sort_key_val(keys, jnp.arange(len(keys)))
    starts = (keys < jnp.arange(count + 1)[:, None]).sum(axis=1)

    products = _multiply(matmul, x, order // top_k, (gate, up), starts)
    sides = (
        product if bias is None else product + reference.embedding(bias, chosen)
        for product, bias in zip(products, (gate_bias, up_bias), strict=True)
    )
    hidden = reference.gated_activation(*sides, activation=activation)
    (results,) = _multiply(matmul, hidden, None, (down,), starts)

    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    shares = jnp.where(is_known, shares, jnp.nan)
    mixed = (shares[:, :, None] * results[places.reshape(ids.shape)]).sum(axis=1)
    if down_bias is not None:
        mixed = reference.add_expert_biases(mixed, down_bias, ids, shares)
    return zero_padding(mixed, ends[-1])


def _multiply(
    matmul: GroupedMatmul, x: Array, rows: Array | None, weights: Sequence[Any], starts: Array
) -> Sequence[Array]:
    """Quantised experts are widened a few at a time, and only those that have rows."""
    if not any(isinstance(weight, Quantized) for weight in weights):
        return matmul(saturate(x, weights[0].dtype), rows, weights, starts)
    (count, outputs, inputs), height = weights[0].shape, len(x if rows is None else rows)
    size = max(min(WIDENED_BYTES // (WIDENED.itemsize * outputs * inputs), count, height), 1)
    has_rows, x = jnp.diff(starts) > 0, saturate(x, WIDENED)
    (chosen,) = jnp.nonzero(has_rows, size=count + size, fill_value=count)
    places = jnp.arange(height)[:, None]

    def add_some(turn: Array, products: Sequence[Array]) -> Sequence[Array]:
        some = jax.lax.dynamic_slice_in_dim(chosen, turn * size, size + 1)
        widened = [w[jnp.minimum(some[:-1], count - 1)].astype(WIDENED) for w in weights]
        bounds = starts[some]
        is_new = (bounds[0] <= places) & (places < bounds[-1])
        pairs = zip(matmul(x, rows, widened, bounds), products, strict=True)
        return [jnp.where(is_new, new, old) for new, old in pairs]

    zeros = [jnp.zeros((height, outputs), jnp.float32) for _ in weights]
    return jax.lax.fori_loop(0, -(-has_rows.sum() // size), add_some, zeros)
