"""Idefics3 and SmolVLM: SigLIP on each tile of an image, with a token's patches side by side."""

from typing import Literal

from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models.batch import Batch
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.basic import Linear
from hloserve.models.layers.fields import Size, validated
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.towers.family import Family, Processor, Settings, Tower
from hloserve.models.towers.vit import PATCH_RULE, SIGLIP_RULES, Siglip, VitConfig

_AROUND = "<fake_token_around_image>"


class Idefics3Config(VitConfig):
    patch_size: Size = 32
    scale_factor: Size = 2


class Idefics3Processor(Processor):
    resample: int = 1
    do_image_splitting: bool = True
    size: dict[Literal["longest_edge"], Size] = {"longest_edge": 4 * 364}
    max_image_size: dict[Literal["longest_edge"], Size] = {"longest_edge": 364}


class Idefics3(Tower):
    def __init__(self, settings: Settings, text_size: int) -> None:
        scale = {"scale_factor": settings.model.get("scale_factor", 2)}
        config = validated(Idefics3Config, {**settings.vision, **scale})
        processor = validated(Idefics3Processor, settings.processor)
        if processor.max_image_size != {"longest_edge": config.image_size}:
            raise HloserveError(f"max_image_size must be the tower's size, {config.image_size}")
        super().__init__(
            processor,
            text_size,
            patch_size=config.patch_size,
            merge_size=config.scale_factor,
            fit="tiles" if processor.do_image_splitting else "square",
            tile_size=config.image_size,
            longest_edge=processor.size.get("longest_edge", 0),
            slot="<image>",
            token="<image>",
            text=f"{_AROUND}<global-img>{{tile}}{_AROUND}",
            tile_text=f"{_AROUND}<row_{{row}}_col_{{column}}>{{tile}}",
            row_end="\n",
            grid_end="\n",
        )
        self.v = Siglip(config)
        self.projection = Linear(self.num_patches * config.hidden_size, text_size, Shard.NONE)

    def __call__(self, batch: Batch) -> Array:
        x = self.v(self, batch)
        return self.projection(x.reshape(x.shape[0], -1))

    def rules(self) -> Rules:
        return {**SIGLIP_RULES, r"^connector\.modality_projection\.proj": "projection"}

    def gguf_rules(self) -> Rules:
        return {**PATCH_RULE, r"^mm\.model\.fc": "projection"}


def gguf_settings(file: Metadata, usual: Settings) -> Settings:
    side = file["image_size"]
    sizes = {"max_image_size": side, "size": file.get("preproc_image_size", 4 * side)}
    return usual._replace(
        model={"scale_factor": file["projector.scale_factor"]},
        processor={**usual.processor, **{k: {"longest_edge": v} for k, v in sizes.items()}},
    )


FAMILY = Family(("idefics3", "smolvlm"), Idefics3, "idefics3", ("llama",), gguf_settings)
