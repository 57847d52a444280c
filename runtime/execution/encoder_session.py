"""An encoder's bundle made ready to run. It has no pool, so a step leaves nothing behind."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import ENCODING_FILE
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.runtime.execution import pjrt, sizing
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.calibration.calibrate import fitted_weights
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.steps import Steps

logger = logging.getLogger(__name__)


class EncoderSession:
    def __init__(self, bundle: Path, options: SessionOptions) -> None:
        program = load_program(bundle)
        self.options = options = sizing.resolve_options(options)
        self.config = config = SessionConfig.from_program(program, options)
        if config.cache_kinds:
            raise HloserveError(f"{bundle} gives logits, so it must have no {ENCODING_FILE}")
        devices = pjrt.Devices(options.platform or "cpu", options.tensor_parallel_size)
        compiler = Compiler(program, options, config, fitted_weights(program, options))
        self._steps = steps = Steps(compiler, devices)
        self.weight_bytes, self.same_bits = steps.load(), steps.verdict.same_bits
        steps.bind()
        for warning in steps.verdict.warnings:
            logger.warning("%s", warning)

    def run(self, rows: Sequence[BatchRow]) -> np.ndarray:
        """Computes one step of whole texts, and returns a row of f32 for each."""
        _, outputs = self._steps.smallest_for(rows).run(rows, None, [])
        return np.asarray(outputs[self.config.result], np.float32)[: len(rows)]

    def close(self) -> None:
        """Frees the weights."""
        self._steps.close()
        pjrt.release_host_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
