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
        hidden, bias = config.hidden_size, config.mamba_proj_bias
        inner, mixed, heads = config.mamba_sizes.values()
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
        self.heads, self.state_size = heads, config.mamba_d_state
        self.caches = self.conv1d.cache, State((heads, self.state_size, inner // heads))

    def __call__(self, x: Array, context: Context) -> Array:
        tokens, mixed = x.shape[0], self.conv1d(self.mixed_proj(x), context, silu=True)
        ends = [self.inner, self.inner + self.groups * self.state_size]
        value, write, read = jnp.split(mixed, ends, axis=1)
        read, write = (each.reshape(tokens, self.groups, -1) for each in (read, write))
        time = jnp.clip(jax.nn.softplus(self.time_proj(x) + wide(self.dt_bias)), *self.time_limits)
        operands = (
            read,
            write,
            value.reshape(tokens, self.heads, -1),
            jnp.exp(-jnp.exp(wide(self.A_log)) * time),
            time,
        )
        y = context.update(ops.gated_delta, *operands, corrects=False).reshape(tokens, -1)
        y += mixed[:, : self.inner] * jnp.repeat(wide(self.D), self.inner // self.heads)
        y = ops.gated_activation(self.gate_proj(x), y).reshape(tokens, self.groups, -1)
        y = ops.rms_norm(y, epsilon=self.epsilon).reshape(tokens, -1)
        return self.out_proj(y * wide(self.norm))
