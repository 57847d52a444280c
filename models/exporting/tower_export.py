"""Adds a checkpoint's image tower to its bundle."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DEFAULT_BLOCK_SIZE, VISION_FILE, Result, Role
from hloserve.hlo_tools.step_sizes import MAX_STEP_SIZES
from hloserve.models import ops
from hloserve.models.batch import Batch
from hloserve.models.checkpoints.checkpoint import Checkpoint
from hloserve.models.checkpoints.tensors import FileTensor
from hloserve.models.checkpoints.tower_model import TowerModel, folder_tower, gguf_tower
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.layers.decoder import Decoder

_PREFIX = "vision."  # of its weights' names

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TracedTower:
    """What the rest of the bundle gets from it. By default there is none."""

    feature_size: int = 0
    tensors: Mapping[str, FileTensor] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    is_lacking: bool = False


def export_tower(decoder: Decoder, text: Checkpoint, folder: Path) -> TracedTower:
    """Writes its program to `folder`. A tower that cannot be served leaves a model for text."""
    try:
        if text.source.is_file():
            model = gguf_tower(text.source, decoder.config)
        else:
            model = folder_tower(text.source, decoder.config, text.of_tower)
        return _trace(model, decoder.is_mutual, folder) if model else TracedTower()
    except HloserveError as error:
        logger.warning("Leaving the image tower out: %s", error)
        return TracedTower(is_lacking=True)


def _trace(model: TowerModel, is_mutual: bool, folder: Path) -> TracedTower:
    tower, tree = model.tower, WeightTree(model.tower)
    taken = model.checkpoint.take(tree.shapes)
    tensors = {_PREFIX + name: tensor for name, tensor in taken.items()}

    def step(weights: Mapping[str, Any], batch: Batch, _: list[Any]) -> tuple[Any, list[Any]]:
        features = tree.with_leaves({name: weights[_PREFIX + name] for name in taken})(batch)
        return {Result.EMBEDDING: ops.select_rows(features, batch.logits_indices)}, []

    program = trace_program(
        step,
        tensors,
        (),
        DEFAULT_BLOCK_SIZE,
        MAX_STEP_SIZES["T"],
        embeds_size=tower.num_patches * tower.patch_values,
        image_roles=(Role.IMAGE_PLACES, Role.PATCH_START_LOC),
    )
    (folder / VISION_FILE).write_bytes(program)
    layout = tower.layout.model_copy(update={"is_mutual": is_mutual})
    return TracedTower(tower.feature_size, tensors, layout.as_file())
