"""A multi-token prediction head: one more layer, which guesses the token after the next."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context


class PredictionHead(nnx.Module):
    def __init__(self, config: DecoderConfig, layer: Any) -> None:
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = config.norm(), config.norm()
        self.fc = Linear(2 * config.hidden_size, config.hidden_size, Shard.COLUMN)
        self.layers = nnx.List([layer])
        self.norm = config.norm()

    def __call__(self, next_tokens: Array, hidden: Array, context: Context) -> Array:
        """Takes each position's hidden state, and the embedding of the token that follows it."""
        both = self.pre_fc_norm_embedding(next_tokens), self.pre_fc_norm_hidden(hidden)
        return self.norm(self.layers[0](self.fc(jnp.concatenate(both, axis=1)), context))
