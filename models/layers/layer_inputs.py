"""Per-layer embeddings: each layer gets a small input of its own for every token."""

import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Embedding, Linear
from hloserve.models.layers.config import DecoderConfig


class LayerInputs(nnx.Module):
    """Mixes a table's row with a projection of the token's embedding."""

    def __init__(self, config: DecoderConfig, vocab_size: int, size: int) -> None:
        self.count, self.size = config.num_hidden_layers, size
        self.table = Embedding(self.count * size, vocab_size, Shard.COLUMN)
        self.projection = Linear(config.hidden_size, self.count * size, Shard.COLUMN)
        self.norm = config.norm(size)

    def __call__(self, x: Array, ids: Array) -> list[Array]:
        shape = x.shape[0], self.count, self.size
        projected = self.norm(self.projection(x).reshape(shape) * x.shape[1] ** -0.5)
        both = (projected + self.table.lookup(ids).reshape(shape) * self.size**0.5) * 0.5**0.5
        return list(jnp.unstack(both, axis=1))


class LayerInputGate(nnx.Module):
    """The branch through which a layer takes its input."""

    def __init__(self, config: DecoderConfig, size: int) -> None:
        self.gate = Linear(config.hidden_size, size, Shard.NONE)
        self.projection = Linear(size, config.hidden_size, Shard.NONE)
        self.norm, self.activation = config.norm(), config.activation

    def __call__(self, x: Array, own: Array) -> Array:
        gated = ops.gated_activation(self.gate(x), own, activation=self.activation)
        return self.norm(self.projection(gated))
