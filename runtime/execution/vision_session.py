"""A bundle's vision program made ready to run. It turns one tile at a time into features."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import VISION_FILE, Result, Role
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import Program, load_program
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.executor import Executor
from hloserve.runtime.execution.steps import Steps
from hloserve.runtime.requests.tiles import Tile

_LEAST_TOKENS = 64
_ROLES = (Role.INPUT_EMBEDS, Role.IMAGE_PLACES, Role.PATCH_START_LOC)

logger = logging.getLogger(__name__)


def tower_bytes(step: Program) -> int:
    """The most that the vision program's weights take, found without reading it."""
    assert step.weights is not None
    others = step.weights.keys() - {p.name for p in step.signature.parameters}
    return sum(step.weights.type(name).size_bytes for name in others)


class VisionSession:
    """It runs on the first of the model's devices, and in 8 bits if the model is quantised."""

    def __init__(self, bundle: Path, model: SessionOptions, feature_size: int) -> None:
        self._program = program = load_program(bundle, VISION_FILE)
        is_quantized = model.quantization and not program.signature.stored_bits
        self._options = SessionOptions(
            max_num_seqs=1,
            platform=model.platform,
            quantization="int8" if is_quantized else None,
            threads=model.threads,
            disable_passes=model.disable_passes,
        )
        self._config = config = SessionConfig.from_program(program, self._options)
        if config.embedding_size != feature_size or not config.role_indices.keys() >= {*_ROLES}:
            raise HloserveError(
                f"{program.path} must take {', '.join(_ROLES)}, and give an embedding of the "
                f"{feature_size} values that the step takes; export the model again"
            )
        self._devices = pjrt.Devices(model.platform or "cpu", 1)
        self._steps: dict[int, Steps] = {}  # by their tokens

    def run(self, tile: Tile) -> np.ndarray:
        """Returns a row of f32 for each of its tokens."""
        pixels, size = tile.pixels(), tile.size
        row = BatchRow(
            [0] * size,
            0,
            (),
            size,
            input_embeds=pixels.reshape(size, -1),
            tiles=[tile],
            patches_per_token=pixels.shape[1],
        )
        _, outputs = self._executor(size).run([row], None, [])
        return np.asarray(outputs[Result.EMBEDDING], np.float32)[:size].copy()

    def _executor(self, size: int) -> Executor:
        tokens = _LEAST_TOKENS
        while tokens < size:
            tokens *= 4 if self._options.platform == "cpu" else 2  # where padding costs nothing
        if tokens not in self._steps:
            config = replace(self._config, max_num_batched_tokens=tokens, max_num_logits=tokens)
            steps = Steps(Compiler(self._program, self._options, config), self._devices)
            if earlier := next(iter(self._steps.values()), None):
                steps.weights = earlier.weights
            else:
                steps.load()
                for warning in steps.verdict.warnings:
                    logger.warning("In the vision program, %s", warning)
            steps.bind()
            self._steps[tokens] = steps
        return self._steps[tokens].executors[-1]
