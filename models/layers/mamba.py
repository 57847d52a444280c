"""The Mamba-2 mixer: a short convolution, a state-space layer, and a gated norm."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.caches import State
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules, split_rows
from hloserve.models.layers.basic import Linear, weight, wide
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.convolution import CausalConvolution, taps_first
from hloserve.models.layers.fields import Size


class MambaConfig(DecoderConfig):
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_conv: Annotated[int, Field(ge=2, le=64)] = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    # transformers writes an infinity as an object, since JSON has none.
    time_step_limit: tuple[
        float, Annotated[float, Field(allow_inf_nan=True)] | dict[str, Literal["Infinity"]]
    ] = (0, float("inf"))

    @property
    def mamba_sizes(self) -> dict[str, int]:
        """The parts of the input projection."""
        inner = self.mamba_expand * self.hidden_size
        mixed = inner + 2 * self.mamba_n_groups * self.mamba_d_state
        return {"gate_proj": inner, "mixed_proj": mixed, "time_proj": self.mamba_n_heads}

    @property
    def mamba_rules(self) -> Rules:
        parts = split_rows(self.mamba_sizes)
        return {
            "in_proj": parts,
            r"conv1d\.weight": {"conv1d.weight": taps_first},
            r"(?<=attn\.)norm\.weight": "norm",
        }

    def check(self) -> None:
        super().check()
        head, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if (
            rest
            or self.mamba_d_head not in ("auto", head)
            or self.mamba_n_heads % self.mamba_n_groups
        ):
            raise HloserveError(
                "mamba_n_heads must be a multiple of mamba_n_groups, and times mamba_d_head it "
                "must equal mamba_expand times hidden_size"
            )
        if self.activation != "silu":
            raise HloserveError(f"hidden_act is {self.hidden_act!r}; this model supports only silu")


class Mamba(nnx.Module):
    def __init__(self, config: MambaConfig) -> None:
        hidden, bias, (inner, mixed, heads) = (
            config.hidden_size,
            config.mamba_proj_bias,
            config.mamba_sizes.values(),
        )
        self.gate_proj = Linear(hidden, inner, Shard.COLUMN, bias)
        self.mixed_proj = Linear(hidden, mixed, Shard.COLUMN, bias)
        self.time_proj = Linear(hidden, heads, Shard.NONE, bias)
        self.conv1d = CausalConvolution(mixed, config.mamba_d_conv, config.mamba_conv_bias)
        self.A_log, self.D, self.dt_bias = weight(heads), weight(heads), weight(heads)
        self.norm = weight(inner)
        self.out_proj = Linear(inner, hidden, Shard.ROW, bias)
        self.groups, self.inner, self.epsilon = config.mamba_n_groups, inner, config.rms_norm_eps
        low, high = config.time_step_limit
        self.time_limits = low, None if isinstance(high, dict) else high
        # With the channels last, the sum over the state's axis is one of whole vectors.
        self.caches = (
            self.conv1d.cache,
            State((self.groups, config.mamba_d_state, inner // self.groups)),
        )

    def __call__(self, x: Array, context: Context) -> Array:
        def by_group(x: Array) -> Array:
            return x.reshape(x.shape[0], self.groups, -1)

        def by_channel(heads: Array) -> Array:
            return by_group(jnp.repeat(heads, self.inner // heads.shape[1], axis=1))

        def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            decay, value, write, read = token
            state = state * decay[:, None] + write[:, :, None] * value[:, None]
            return state, jnp.einsum("gn,gnc->gc", read, state, precision="highest")

        value, rest = jnp.split(
            self.conv1d(self.mixed_proj(x), context, silu=True), [self.inner], axis=1
        )
        value, (write, read) = by_group(value), map(by_group, jnp.split(rest, 2, axis=1))
        time = jnp.clip(jax.nn.softplus(self.time_proj(x) + wide(self.dt_bias)), *self.time_limits)
        decay = by_channel(jnp.exp(-jnp.exp(wide(self.A_log)) * time))
        tokens = decay, value * by_channel(time), write, read
        y = context.update(lambda pool, batch: ops.recurrent(step, pool, tokens, batch))
        y = (y + value * by_channel(wide(self.D)[None])) * by_group(jax.nn.silu(self.gate_proj(x)))
        y *= jax.lax.rsqrt((y * y).mean(axis=-1, keepdims=True) + self.epsilon)
        return self.out_proj(y.reshape(x.shape[0], -1) * wide(self.norm))
