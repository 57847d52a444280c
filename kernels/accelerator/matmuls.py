"""Matmuls in their weights' type, summed in f32. XLA makes its own kernels of them."""

import jax.numpy as jnp
from jax import Array, lax

from hloserve.hlo_tools.formats import Quantized
from hloserve.hlo_tools.reference_attention import saturate

WIDENED = jnp.dtype(jnp.bfloat16)  # what a quantised weight becomes


def linear(x: Array, weight: Array | Quantized, bias: Array | None = None) -> Array:
    weight = _as_floats(weight)
    product = dot_rows(saturate(x, weight.dtype), weight)
    return product if bias is None else product + bias


def head_linear(x: Array, weight: Array | Quantized) -> Array:
    weight, axes = _as_floats(weight), (((2,), (2,)), ((1,), (0,)))
    product = lax.dot_general(
        saturate(x, weight.dtype), weight, axes, precision_for(weight), jnp.float32
    )
    return product.swapaxes(0, 1)


def dot_rows(a: Array, b: Array) -> Array:
    """`a @ b.T`, in a kernel or outside one."""
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), precision_for(b), jnp.float32)


def precision_for(weight: Array) -> str:
    return "highest" if weight.dtype == jnp.float32 else "default"


def _as_floats(weight: Array | Quantized) -> Array:
    return weight.astype(WIDENED) if isinstance(weight, Quantized) else weight
