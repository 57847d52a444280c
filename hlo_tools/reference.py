"""What each marked op computes, in plain JAX. Kernels are tested against these."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from hloserve.hlo_tools.formats import Quantized

CLAMP = 7.0
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)),
    "clamped_silu": lambda x: jnp.minimum(x, CLAMP) * jax.nn.sigmoid(1.702 * jnp.minimum(x, CLAMP)),
}

exact_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def _f32(x: Array) -> Array:
    return x.astype(jnp.float32)


def embedding(table: Array | Quantized, ids: Array) -> Array:
    if isinstance(table, Quantized):
        return table.format.widen(jnp.take(table.rows, ids, axis=0, mode="clip"))
    return _f32(jnp.take(table, ids, axis=0, mode="clip"))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = exact_einsum("tk,nk->tn", x, _f32(weight))
    return product if bias is None else product + _f32(bias)


def low_rank(y: Array, x: Array, ids: Array, ends: Array, down: Array, up: Array) -> Array:
    """Adapter i, from 1 on, has the ranks from `ends[i - 1]` to `ends[i]`; 0 has none."""
    owners = (jnp.arange(len(down))[:, None] >= ends).sum(axis=1)
    hidden = jnp.where(owners == ids[:, None], linear(x, down), 0)
    return y + exact_einsum("tr,rn->tn", hidden, _f32(up))


def head_linear(x: Array, weight: Array) -> Array:
    return exact_einsum("thk,hnk->thn", x, _f32(weight))


def rms_norm(x: Array, weight: Array | None = None, *, epsilon: float, offset: float = 0) -> Array:
    x = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    if weight is None:
        return x
    return x * (_f32(weight) + offset if offset else _f32(weight))


def layer_norm(x: Array, weight: Array, bias: Array | None = None, *, epsilon: float) -> Array:
    x = rms_norm(x - x.mean(axis=-1, keepdims=True), weight, epsilon=epsilon)
    return x if bias is None else x + _f32(bias)


def rotary_table(positions: Array, inverse_frequencies: Array, *, scale: float) -> Array:
    angles = _f32(positions)[:, None] * inverse_frequencies
    return scale * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def rotary(x: Array, table: Array) -> Array:
    if (size := 2 * table.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotary(x[..., :size], table), x[..., size:]], axis=-1)
    cos, sin = table[:, None, 0], table[:, None, 1]
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def gated_activation(gate: Array, up: Array, *, activation: str) -> Array:
    if activation == "clamped_silu":
        up = jnp.clip(up, -CLAMP, CLAMP) + 1
    return ACTIVATIONS[activation](gate) * up


def activate(x: Array, *, activation: str) -> Array:
    return ACTIVATIONS[activation](x)


def select_rows(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def experts(
    x: Array, logits: Array, gate: Array, up: Array, down: Array, *, top_k: int, normalize: bool
) -> Array:
    # A stable sort settles ties, and unlike lax.top_k it needs no custom call.
    ranks = jnp.argsort(jnp.argsort(-logits, axis=-1, stable=True), axis=-1)
    chosen = ranks < top_k
    shares = jnp.where(chosen, jax.nn.softmax(logits, axis=-1), 0)
    if normalize:
        shares /= shares.sum(axis=-1, keepdims=True)

    def expand(index: Array) -> Array:
        return jax.nn.silu(linear(x, gate[index])) * linear(x, up[index])

    return _mix_experts(x, chosen, shares, expand, down)


def routed_experts(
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
    def expand(index: Array) -> Array:
        pairs = ((gate, gate_bias), (up, up_bias))
        sides = (linear(x, w[index], None if b is None else b[index]) for w, b in pairs)
        return gated_activation(*sides, activation=activation)

    is_known = (ids >= 0) & (ids < len(gate))
    picks = jnp.clip(ids, 0, len(gate) - 1)[:, :, None] == jnp.arange(len(gate))
    spread = jnp.where(picks, jnp.where(is_known, shares, jnp.nan)[:, :, None], 0).sum(axis=1)
    mixed = _mix_experts(x, picks.any(axis=1), spread, expand, down)
    return mixed if down_bias is None else add_expert_biases(mixed, down_bias, ids, shares)


def add_expert_biases(mixed: Array, biases: Array, ids: Array, shares: Array) -> Array:
    return mixed + (shares[:, :, None] * embedding(biases, ids)).sum(axis=1)


def _mix_experts(
    x: Array, chosen: Array, shares: Array, expand: Callable[[Array], Array], down: Array
) -> Array:
    def add_expert(index: Array, total: Array) -> Array:
        def add() -> Array:
            hidden = expand(index)
            result = shares[:, index, None] * linear(hidden, down[index])
            return total + jnp.where(chosen[:, index, None], result, 0)

        return lax.cond(chosen[:, index].any(), add, lambda: total)

    return lax.fori_loop(0, len(down), add_expert, jnp.zeros_like(x))
