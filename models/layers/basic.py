"""Linear layers, tables and norms.

Attributes are named as in Hugging Face checkpoints, so a weight's path is its name there. Weights
start as bare shapes: an export traces the model and never loads it.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx

Activation = Literal[
    "silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"
]  # transformers' names


def weight(*shape: int) -> nnx.Param:
    return nnx.Param(ShapeDtypeStruct(shape, jnp.float32))


def wide(param: nnx.Param) -> Array:
    """A small weight's value, for plain JAX."""
    return param.get_value().astype(jnp.float32)


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def op_activation(name: Activation) -> str:
    """The name that the ops have for it."""
    return name if name == "gelu" else "gelu_tanh" if name.startswith("gelu") else "silu"


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, shard: Shard, has_bias: bool = False) -> None:
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if has_bias else None
        self.shard = shard

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return ops.linear(x, self.weight.get_value(), bias, shard=self.shard)


class Embedding(Linear):
    """A table of tokens. Called as a linear, it is the tied head."""

    def lookup(self, ids: Array) -> Array:
        return ops.embedding(self.weight.get_value(), ids, shard=self.shard)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, offset: float = 0) -> None:
        self.weight = weight(size)
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, x: Array) -> Array:
        return ops.rms_norm(x, self.weight.get_value(), epsilon=self.epsilon, offset=self.offset)


class LayerNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, has_bias: bool = True) -> None:
        self.weight = weight(size)
        self.bias = weight(size) if has_bias else None
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return ops.layer_norm(x, self.weight.get_value(), bias, epsilon=self.epsilon)
