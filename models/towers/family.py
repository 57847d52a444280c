"""What a file of this folder offers, and what all towers share.

Attributes are named as in GGUF's `mmproj` files, which call the same part the same in every family.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array
from pydantic import BaseModel, ConfigDict, PositiveFloat

from hloserve.hlo_tools.image_layout import ImageLayout
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.fields import Depth, Size, validated
from hloserve.models.layers.gguf_keys import Metadata

Fields = Mapping[str, Any]


class Settings(NamedTuple):
    """As transformers saves them."""

    model: Fields  # config.json
    vision: Fields  # its `vision_config`
    processor: Fields  # of images


class Processor(BaseModel):
    """Fields are named, and default, as in transformers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    do_resize: Literal[True] = True
    resample: int = 3
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)

    def normalize(self, patches: Array) -> Array:
        """From bytes, where each pixel has its three colours together."""
        colours = (self.image_mean, self.image_std) if self.do_normalize else (0, 1)
        mean, std = (np.resize(each, patches.shape[1]).astype(np.float32) for each in colours)
        return (patches * (self.rescale_factor if self.do_rescale else 1) - mean) / std


class TowerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 16
    patch_size: Size = 16
    num_channels: Literal[3] = 3


class Tower(nnx.Module):
    """A token is a square of patches. Each patch has a row, and those of a token lie together."""

    def __init__(self, processor: Processor, feature_size: int, **layout: Any) -> None:
        self.processor, self.feature_size = processor, feature_size
        self.layout = validated(ImageLayout, {"resample": processor.resample, **layout})
        self.patch_values = 3 * self.layout.patch_size**2
        self.num_patches = self.layout.merge_size**2  # of a token

    def __call__(self, batch: Batch) -> Array:
        """Returns `[T, feature_size]`."""
        raise NotImplementedError

    def rules(self) -> Rules:
        """From transformers' names to these."""
        raise NotImplementedError

    def gguf_rules(self) -> Rules:
        raise NotImplementedError

    def patches(self, batch: Batch) -> Array:
        assert batch.input_embeds is not None
        return self.processor.normalize(batch.input_embeds.reshape(-1, self.patch_values))

    def places(self, batch: Batch) -> list[Array]:
        """Each patch's row and column, and how many of each its tile has."""
        assert batch.image_places is not None
        side = self.layout.merge_size
        within = *np.divmod(np.arange(side**2), side), *np.zeros((2, side**2), int)
        return [
            (batch.image_places[:, axis : axis + 1] * side + np.int32(offsets)).reshape(-1)
            for axis, offsets in enumerate(within)
        ]

    def by_token(self, x: Array) -> Array:
        return x.reshape(-1, self.num_patches, x.shape[1])


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # of config.json
    build: Callable[[Settings, int], Tower]  # also takes the decoder's `hidden_size`
    projector: str  # its name in GGUF
    text_types: tuple[str, ...]  # of the decoders that it is made for
    gguf_settings: Callable[[Metadata, Settings], Settings]  # from those that all families have


def pixels_together(kernel: np.ndarray) -> np.ndarray:
    """A convolution's weight, as a matrix over patches."""
    return kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
