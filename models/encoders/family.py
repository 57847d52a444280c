"""What a file of this folder offers, and the settings that all of them have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jax import Array
from pydantic import BaseModel, ConfigDict, Field

from hloserve.common.errors import HloserveError
from hloserve.models import ops
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import weight
from hloserve.models.layers.fields import Size

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish"]


def op_activation(name: Activation) -> str:
    return name if name == "gelu" else "gelu_tanh" if name.startswith("gelu") else "silu"


class EncoderConfig(BaseModel):
    """Fields are named, and default, as in transformers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: Size
    hidden_size: Size = 768
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Size = 12
    max_position_embeddings: Size
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @property
    def head_dim(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise HloserveError(
                f"hidden_size is {self.hidden_size}; it must be a multiple of num_attention_heads"
            )
        return self.hidden_size // self.num_attention_heads


class Norm(nnx.Module):
    def __init__(self, size: int, epsilon: float, has_bias: bool = True) -> None:
        self.weight = weight(size)
        self.bias = weight(size) if has_bias else None
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return ops.layer_norm(x, self.weight.get_value(), bias, epsilon=self.epsilon)


@dataclass(frozen=True)
class Body:
    """A model with no weights yet. It has `hidden(batch)`, and maybe `classify(hidden, batch)`."""

    model: Any
    max_model_len: int
    rules: Rules


@dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # each `model_type`, with the start of its classes' names
    build: Callable[[Mapping[str, Any], bool], Body]  # from config.json, and whether it classifies
