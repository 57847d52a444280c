"""Gated feed-forward blocks, dense or of experts."""

from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, weight
from hloserve.models.layers.config import DecoderConfig


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, *, bias: bool = False) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = Linear(hidden, inner, Shard.COLUMN, bias)
        self.up_proj = Linear(hidden, inner, Shard.COLUMN, bias)
        self.down_proj = Linear(inner, hidden, Shard.ROW, bias)
        self.activation = config.activation

    def __call__(self, x: Array) -> Array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(ops.gated_activation(gate, up, activation=self.activation))


class Experts(nnx.Module):
    def __init__(self, count: int, hidden: int, inner: int, *, top_k: int, normalize: bool) -> None:
        self.gate_proj = weight(count, inner, hidden)
        self.up_proj = weight(count, inner, hidden)
        self.down_proj = weight(count, hidden, inner)
        self.top_k, self.normalize = top_k, normalize

    def __call__(self, x: Array, router_logits: Array) -> Array:
        weights = (each.get_value() for each in (self.gate_proj, self.up_proj, self.down_proj))
        return ops.experts(
            x,
            router_logits,
            *weights,
            top_k=self.top_k,
            normalize=self.normalize,
            shard=Shard.EXPERT,
        )


class MixtureOfExperts(nnx.Module):
    def __init__(self, experts: Experts) -> None:
        count, _, hidden = experts.gate_proj.get_value().shape
        self.gate = Linear(hidden, count, Shard.NONE)
        self.experts = experts

    def __call__(self, x: Array) -> Array:
        return self.experts(x, self.gate(x))
