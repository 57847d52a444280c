"""Gated feed-forward blocks, dense or of experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Linear, weight, wide
from hloserve.models.layers.config import DecoderConfig


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, size: int = 0, *, bias: bool = False) -> None:
        hidden, inner = config.hidden_size, size or config.intermediate_size
        self.gate_proj = Linear(hidden, inner, Shard.COLUMN, bias)
        self.up_proj = Linear(hidden, inner, Shard.COLUMN, bias)
        self.down_proj = Linear(inner, hidden, Shard.ROW, bias)
        self.activation = config.activation

    def __call__(self, x: Array) -> Array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(ops.gated_activation(gate, up, activation=self.activation))


class GatedOutputMLP(MLP):
    """One sigmoid of its input scales its whole result."""

    def __init__(self, config: DecoderConfig, size: int) -> None:
        super().__init__(config, size)
        self.gate = Linear(config.hidden_size, 1, Shard.NONE)

    def __call__(self, x: Array) -> Array:
        return super().__call__(x) * jax.nn.sigmoid(self.gate(x))


class Experts(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        count: int,
        size: int,
        *,
        activation: str = "",
        bias: bool = False,
    ) -> None:
        self.gate_proj = weight(count, size, config.hidden_size)
        self.up_proj = weight(count, size, config.hidden_size)
        self.down_proj = weight(count, config.hidden_size, size)
        sizes = (size, size, config.hidden_size) if bias else ()
        self.biases = nnx.List([weight(count, each) for each in sizes])
        self.count, self.activation = count, activation or config.activation

    def __call__(self, x: Array, routing: Any, **settings: Any) -> Array:
        weights = (each.get_value() for each in (self.gate_proj, self.up_proj, self.down_proj))
        settings |= {"activation": self.activation, "biases": [b.get_value() for b in self.biases]}
        return ops.experts(x, routing, *weights, shard=Shard.EXPERT, **settings)


class MixtureOfExperts(nnx.Module):
    """Routes by a softmax. `shared` is a block that every token takes as well."""

    def __init__(
        self,
        experts: Experts,
        top_k: int,
        *,
        normalize: bool = True,
        bias: bool = False,
        shared: Callable[[Array], Array] | None = None,
    ) -> None:
        hidden = experts.gate_proj.get_value().shape[-1]
        self.gate = Linear(hidden, experts.count, Shard.NONE, bias)
        self.experts, self.shared_experts = experts, shared
        self.top_k, self.normalize = top_k, normalize

    def __call__(self, x: Array) -> Array:
        mixed = self.mix(x, self.gate(x))
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x)

    def mix(self, x: Array, logits: Array) -> Array:
        return self.experts(x, logits, top_k=self.top_k, normalize=self.normalize)


class SigmoidMixture(MixtureOfExperts):
    """Routes by a sigmoid. A bias steers the choice, which may keep to the best few groups."""

    def __init__(
        self,
        experts: Experts,
        top_k: int,
        *,
        scale: float,
        epsilon: float,
        steers: bool = True,
        groups: tuple[int, int] = (1, 1),  # how many are kept, of how many
        **settings: Any,
    ) -> None:
        super().__init__(experts, top_k, **settings)
        self.expert_bias = weight(experts.count) if steers else None
        self.scale, self.epsilon, self.groups = scale, epsilon, groups

    def mix(self, x: Array, logits: Array) -> Array:
        scores, (kept, count) = jax.nn.sigmoid(logits), self.groups
        merits = scores if self.expert_bias is None else scores + wide(self.expert_bias)
        if kept < count:
            grouped = merits.reshape(x.shape[0], count, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), kept)
            is_kept = (best[:, :, None] == jnp.arange(count)).any(axis=1)
            merits = jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(merits.shape)
        _, ids = jax.lax.top_k(merits, self.top_k)
        shares = jnp.take_along_axis(scores, ids, axis=-1, mode="clip")
        if self.normalize:
            shares /= shares.sum(axis=-1, keepdims=True) + self.epsilon
        return self.experts(x, (ids, shares * self.scale))


class NormedRouter(nnx.Module):
    """Routes by a softmax of its normed input, and scales each expert's share."""

    def __init__(self, config: DecoderConfig, count: int, top_k: int) -> None:
        self.scale, self.per_expert_scale = weight(config.hidden_size), weight(count)
        self.proj = Linear(config.hidden_size, count, Shard.NONE)
        self.epsilon, self.top_k = config.rms_norm_eps, top_k

    def __call__(self, x: Array) -> tuple[Array, Array]:
        logits = self.proj(ops.rms_norm(x, self.scale.get_value(), epsilon=self.epsilon))
        best, ids = jax.lax.top_k(logits * x.shape[1] ** -0.5, self.top_k)
        # A sum, since a lookup would get a kernel, and be quantised with the tables.
        picks = ids[:, :, None] == jnp.arange(logits.shape[1])
        return ids, jax.nn.softmax(best) * (picks * wide(self.per_expert_scale)).sum(axis=-1)
