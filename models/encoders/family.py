"""What a file of this folder offers, and the settings that all of them have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from hloserve.common.errors import HloserveError
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.fields import Depth, Size


class EncoderConfig(BaseModel):
    """Fields are named, and default, as in transformers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: Size
    hidden_size: Size = 768
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size = 12
    max_position_embeddings: Size
    is_decoder: Literal[False] = False
    is_causal: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @property
    def head_dim(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise HloserveError(
                f"hidden_size is {self.hidden_size}; it must be a multiple of num_attention_heads"
            )
        return self.hidden_size // self.num_attention_heads


@dataclass(frozen=True)
class Body:
    """A model with no weights yet. It has `hidden(batch)`, and maybe `classify(hidden, batch)`."""

    model: Any
    max_model_len: int
    rules: Rules
    ties_head: bool = False  # whether it has a head, and that is its embedding


@dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # each `model_type`, with the start of its classes' names
    build: Callable[[Mapping[str, Any], bool], Body]  # from config.json, and whether it classifies
