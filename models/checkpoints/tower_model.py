"""Finds the image tower of a checkpoint, or of a GGUF file in the `mmproj` file beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_settings, without_nulls
from hloserve.models.checkpoints.checkpoint import Checkpoint
from hloserve.models.checkpoints.gguf_file import read_gguf
from hloserve.models.checkpoints.gguf_model import explained, metadata_of
from hloserve.models.checkpoints.gguf_names import projector_beside
from hloserve.models.checkpoints.layout import CONFIG_FILE, IMAGES_FILE, PROCESSOR_FILE
from hloserve.models.checkpoints.tensors import FileTensor
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.rope import section_of
from hloserve.models.towers import FAMILIES
from hloserve.models.towers.family import Settings, Tower


class TowerModel(NamedTuple):
    tower: Tower
    checkpoint: Checkpoint


def folder_tower(
    folder: Path, text: DecoderConfig, tensors: Mapping[str, FileTensor]
) -> TowerModel | None:
    """`tensors` are those that the text model set aside."""
    if not tensors:
        return None
    model = read_settings(folder / CONFIG_FILE)
    family = next((each for each in FAMILIES if model["model_type"] in each.model_types), None)
    if family is None:
        raise HloserveError(f"the tower of {model['model_type']} is not implemented")
    processor = section_of(read_settings(folder / PROCESSOR_FILE), "image_processor")
    if not (processor := processor or read_settings(folder / IMAGES_FILE)):
        raise HloserveError(f"{folder} has no {IMAGES_FILE}")
    settings = Settings(
        without_nulls(model), section_of(model, "vision_config"), without_nulls(processor)
    )
    tower = family.build(settings, text.hidden_size)
    return TowerModel(tower, Checkpoint(folder, tensors.items(), [tower.rules()], is_tower=True))


def gguf_tower(model: Path, text: DecoderConfig) -> TowerModel | None:
    families = [family for family in FAMILIES if text.model_type in family.text_types]
    if not families or (path := projector_beside(model)) is None:
        return None
    file = read_gguf(path)
    with explained(path):
        name = file.keys.get("clip.vision.projector_type") or file.keys["clip.projector_type"]
        keys = metadata_of(file, "clip.vision.")
        family = next((each for each in families if each.projector == name), None)
        if family is None or keys["projection_dim"] != text.hidden_size:
            raise HloserveError(f"its {name!r:.40} is not made for {model.name}")
        vision = keys.fields(
            hidden_size="embedding_length",
            intermediate_size="feed_forward_length",
            num_hidden_layers="block_count",
            num_attention_heads="attention.head_count",
            layer_norm_eps="attention.layer_norm_epsilon",
            image_size="image_size",
            patch_size="patch_size",
        )
        usual = Settings({}, vision, keys.fields(image_mean="image_mean", image_std="image_std"))
        tower = family.build(family.gguf_settings(keys, usual), text.hidden_size)
        # Early converters gave these two each other's names, which shows in the size of a bias.
        bias = keys.shapes.get("v.blk.0.ffn_down.bias")
        is_swapped = bias is not None and bias[0] != vision["hidden_size"]
    swap = {"ffn_up": "ffn_first", "ffn_down": "ffn_up", "ffn_first": "ffn_down"}
    rules = {r"^(a|mm\.a)\.": None}, swap if is_swapped else {}, tower.gguf_rules()
    return TowerModel(tower, Checkpoint(path, file.tensors.items(), rules, "metadata"))
