"""Gemma 3: SigLIP on the whole image as a square, and the mean of each token's patches."""

import math
from typing import Literal

import numpy as np
from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models.batch import Batch
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import Linear, RMSNorm
from hloserve.models.layers.fields import Size, validated
from hloserve.models.layers.gguf_keys import Metadata, less_one
from hloserve.models.towers.family import Family, Processor, Settings, Tower
from hloserve.models.towers.vit import PATCH_RULE, SIGLIP_RULES, Siglip, VitConfig


class Gemma3Config(VitConfig):
    hidden_size: Size = 768
    num_attention_heads: Size = 12
    mm_tokens_per_image: Size = 256


class Gemma3Processor(Processor):
    resample: int = 2
    do_pan_and_scan: Literal[False] = False
    image_token: str = "<image_soft_token>"


class Gemma3(Tower):
    def __init__(self, settings: Settings, text_size: int) -> None:
        count = {"mm_tokens_per_image": settings.model.get("mm_tokens_per_image", 256)}
        config = validated(Gemma3Config, {**settings.vision, **count})
        processor = validated(Gemma3Processor, settings.processor)
        side = math.isqrt(config.mm_tokens_per_image)
        if side**2 != config.mm_tokens_per_image or config.image_size % (side * config.patch_size):
            raise HloserveError("mm_tokens_per_image must be a square that divides the patches")
        super().__init__(
            processor,
            text_size,
            patch_size=config.patch_size,
            merge_size=config.image_size // config.patch_size // side,
            fit="square",
            tile_size=config.image_size,
            slot="<start_of_image>",
            token=processor.image_token,
            text="\n\n<start_of_image>{tile}<end_of_image>\n\n",
        )
        self.v = Siglip(config)
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_eps, offset=1)
        self.projection = Linear(config.hidden_size, text_size, Shard.NONE)

    def __call__(self, batch: Batch) -> Array:
        return self.projection(self.norm(self.v(self, batch).mean(axis=1)))

    def rules(self) -> Rules:
        return {
            **SIGLIP_RULES,
            r"^multi_modal_projector\.mm_soft_emb_norm": "norm",
            r"^multi_modal_projector\.mm_input_.*": {"projection.weight": np.transpose},
        }

    def gguf_rules(self) -> Rules:
        return {
            **PATCH_RULE,
            r"^mm\.soft_emb_norm": "norm",
            r"^norm\.": less_one,
            r"^mm\.input_projection": {"projection": np.transpose},
        }


def gguf_settings(file: Metadata, usual: Settings) -> Settings:
    side = file["image_size"] // file["patch_size"] // file.get("projector.scale_factor", 4)
    # Most files' vocabularies end just before the token of images. Its id plays no part.
    processor = {**usual.processor, "image_token": "<pad>"}
    return usual._replace(model={"mm_tokens_per_image": side**2}, processor=processor)


FAMILY = Family(("gemma3",), Gemma3, "gemma3", ("gemma3_text",), gguf_settings)
