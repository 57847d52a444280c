"""Qwen3-VL and Qwen3.5: any size of image, with learned positions stretched to it, and rotary ones.

Qwen3-VL also gives features from some inner layers, which are added after the decoder's first.
"""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array
from pydantic import AliasChoices, Field

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.architecture import Rules, View, split_rows
from hloserve.models.layers.basic import Embedding, LayerNorm, Linear
from hloserve.models.layers.fields import Depth, Size, validated
from hloserve.models.layers.gguf_keys import Metadata
from hloserve.models.towers.family import Family, Processor, Settings, Tower, pixels_together
from hloserve.models.towers.vit import PATCH_RULE, Axial, VitConfig, VitLayer, dense


class QwenConfig(VitConfig):
    intermediate_size: Size = 4304
    num_hidden_layers: Depth = Field(
        27, validation_alias=AliasChoices("depth", "num_hidden_layers")
    )
    num_attention_heads: Size = Field(
        16, validation_alias=AliasChoices("num_heads", "num_attention_heads")
    )
    spatial_merge_size: Size = 2
    temporal_patch_size: Literal[2] = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()
    rope_parameters: Axial = Axial(rope_theta=10_000)


class QwenProcessor(Processor):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    size: dict[str, Size] = {}
    min_pixels: Size | None = None
    max_pixels: Size | None = None


class Merger(nnx.Module):
    """Its norm takes a token's patches one by one, or if it is that wide, together."""

    def __init__(self, norm_size: int, size: int, text_size: int) -> None:
        self.norm, self.norm_size, self.size = LayerNorm(norm_size, 1e-6), norm_size, size
        self.fc1, self.fc2 = dense(size, size), dense(size, text_size)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x.reshape(-1, self.norm_size)).reshape(-1, self.size)
        return self.fc2(ops.activate(self.fc1(x), activation="gelu"))


class Qwen(Tower):
    def __init__(self, settings: Settings, text_size: int) -> None:
        config = validated(QwenConfig, settings.vision)
        processor = validated(QwenProcessor, settings.processor)
        is_deep = settings.model["model_type"] == "qwen3_vl"
        given = "deepstack_visual_indexes" in settings.vision
        self.taps = (config.deepstack_visual_indexes if given else (8, 16, 24)) if is_deep else ()
        if list(self.taps) != [i for i in range(config.num_hidden_layers) if i in self.taps]:
            raise HloserveError("deepstack_visual_indexes must be layers of the tower, in order")
        area = (config.patch_size * config.spatial_merge_size) ** 2
        least = processor.min_pixels or processor.size.get("shortest_edge", 56 * 56)
        most = processor.max_pixels or processor.size.get("longest_edge", 28 * 28 * 1280)
        super().__init__(
            processor,
            text_size * (1 + len(self.taps)),
            patch_size=config.patch_size,
            merge_size=config.spatial_merge_size,
            fit="bounded",
            min_tokens=least / area,
            max_tokens=most / area,
            slot="<|image_pad|>",
            token="<|image_pad|>",
        )
        self.config, hidden = config, config.hidden_size
        size = self.num_patches * hidden
        # The two frames of a video's patch. An image is both.
        self.patch_embd = dense(self.patch_values, hidden)
        self.second_frame = Linear(self.patch_values, hidden, Shard.NONE)
        self.position_embd = Embedding(hidden, config.num_position_embeddings, Shard.NONE)
        self.blk = nnx.List([VitLayer(config) for _ in range(config.num_hidden_layers)])
        self.merger = Merger(hidden, size, text_size)
        self.deepstack = nnx.List([Merger(size, size, text_size) for _ in self.taps])

    def __call__(self, batch: Batch) -> Array:
        patches, (row, column, rows, columns) = self.patches(batch), self.places(batch)
        side = math.isqrt(self.config.num_position_embeddings)
        x = self.patch_embd(patches) + self.second_frame(patches)
        for above, down in _neighbours(row, rows, side):
            for beside, across in _neighbours(column, columns, side):
                x += self.position_embd.lookup(above * side + beside) * (down * across)[:, None]
        table = self.config.rope_parameters.table(row, column, self.config.head_dim)
        deep: list[Array] = []
        for index, layer in enumerate(self.blk):
            x = layer(x, batch, table)
            if index in self.taps:
                deep.append(self.deepstack[len(deep)](x))
        return jnp.concatenate([self.merger(x), *deep], axis=1)

    def rules(self) -> Rules:
        def frame(index: int) -> View:
            return lambda kernel: pixels_together(kernel[:, :, index])

        return {
            r"^visual\.": "",
            r"^patch_embed\.proj\.weight": {
                "patch_embd.weight": frame(0),
                "second_frame.weight": frame(1),
            },
            r"^patch_embed\.proj": "patch_embd",
            "^pos_embed": "position_embd",
            "^blocks": "blk",
            r"norm(\d)": r"ln\1",
            r"attn\.qkv": self._thirds(),
            r"attn\.proj": "attn_out",
            r"mlp\.linear_fc1": "ffn_up",
            r"mlp\.linear_fc2": "ffn_down",
            "linear_fc": "fc",
            "_merger_list": "",
        }

    def gguf_rules(self) -> Rules:
        return {
            r"^v\.": "",
            r"^patch_embd\.weight\.1": {"second_frame.weight": pixels_together},
            **PATCH_RULE,
            "attn_qkv": self._thirds(),
            "^post_ln": "merger.norm",
            r"^mm\.0": "merger.fc1",
            r"^mm\.2": "merger.fc2",
            **{rf"^deepstack\.{tap}\.": f"deepstack.{i}." for i, tap in enumerate(self.taps)},
        }

    def _thirds(self) -> dict[str, View]:
        return split_rows({f"attn_{name}": self.config.hidden_size for name in "qkv"})


def _neighbours(index: Array, count: Array, side: int) -> list[tuple[Array, Array]]:
    """The two of `side` places that each of `count` lies between, with their shares."""
    low, rest = jnp.divmod(index * (side - 1), gaps := jnp.maximum(count - 1, 1))
    return [(low, 1 - rest / gaps), (jnp.minimum(low + 1, side - 1), rest / gaps)]


def gguf_settings(file: Metadata, usual: Settings) -> Settings:
    vision = {
        **usual.vision,
        "layer_norm_eps": 1e-6,  # the file has the decoder's
        "spatial_merge_size": file.get("spatial_merge_size", 2),
        "num_position_embeddings": file.shapes["v.position_embd.weight"][0],
        "deepstack_visual_indexes": [
            index for index, is_tap in enumerate(file.get("is_deepstack_layers", ())) if is_tap
        ],
    }
    # Few files say, and every published model has these.
    sizes = {"min_pixels": file.get("image_min_pixels", 256**2)}
    sizes["max_pixels"] = file.get("image_max_pixels", 4096**2)
    return Settings({"model_type": "qwen3_vl"}, vision, {**usual.processor, **sizes})


FAMILY = Family(
    ("qwen3_vl", "qwen3_5", "qwen3_5_moe"),
    Qwen,
    "qwen3vl_merger",
    ("qwen3_vl_text", "qwen3_5_text", "qwen3_5_moe_text"),
    gguf_settings,
)
