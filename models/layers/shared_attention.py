"""Attention with normed values, where later layers may use an earlier one's keys and values."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.models import ops
from hloserve.models.layers.attention import Attention
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.context import Context
from hloserve.models.layers.fields import Count, Size
from hloserve.models.layers.two_ropes import TwoRopeConfig

_HeadSizes = dict[Literal["head_dim", "num_key_value_heads"], Size]


class SharingConfig(TwoRopeConfig):
    """Global layers have heads of their own size, and the last layers store no KV."""

    num_key_value_heads: Size = 4
    head_dim: Size = 256
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, _HeadSizes] | None = None  # in place of those two
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0

    @property
    def borrowers(self) -> str:
        """A pattern for their numbers."""
        return "|".join(map(str, filter(self.borrows, range(self.num_hidden_layers))))

    def borrows(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def for_layer(self, layer: int) -> Self:
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        sizes: Mapping[Any, int] = {
            "head_dim": self.global_head_dim,
            "num_key_value_heads": kv_heads or self.num_key_value_heads,
        }
        if self.per_layer_config is not None or self.slides(layer):
            sizes = (self.per_layer_config or {}).get(layer, {})
        return super().for_layer(layer).model_copy(update=sizes)

    def check(self) -> None:
        super().check()
        layers = range(self.num_hidden_layers)
        for layer in layers:
            DecoderConfig.check(self.for_layer(layer))
        if {*map(self.slides, layers)} != {self.slides(i) for i in layers if not self.borrows(i)}:
            raise HloserveError("num_kv_shared_layers leaves no layer of some type to share from")


class SharingAttention(Attention):
    """One that `borrows` has no cache, and attends to that of the last with the same window."""

    def __init__(self, config: SharingConfig, index: int) -> None:
        bias, window, own = config.attention_bias, config.window(index), config.for_layer(index)
        super().__init__(own, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, scale=1)
        self.epsilon, borrows = config.rms_norm_eps, config.borrows(index)
        self.keys_are_values = config.attention_k_eq_v and not config.slides(index)
        if borrows or self.keys_are_values:
            del self.v_proj
        if borrows:
            del self.k_proj, self.k_norm
            self.caches = ()

    def __call__(self, x: Array, context: Context) -> Array:
        if self.caches:
            assert self.k_norm is not None
            k = self.split(self.k_proj(x))
            v = k if self.keys_are_values else self.split(self.v_proj(x))
            k, v = self.turn(self.k_norm(k), context), ops.rms_norm(v, epsilon=self.epsilon)
            context.shared["window", self.window] = k, v, context.take_pool()
        # A borrower writes the same values to the same place again, which costs less than an op.
        k, v, pool = context.shared["window", self.window]
        assert self.q_norm is not None
        q = self.turn(self.q_norm(self.split(self.q_proj(x))), context)
        return self.o_proj(self.attend(q, k, v, context, pool))
