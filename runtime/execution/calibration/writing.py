"""Has a model write the text that it is calibrated on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hloserve.common.text_files import read_settings
from hloserve.hlo_tools.contract import GENERATION_FILE
from hloserve.hlo_tools.options import NUM_SAMPLES
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.sampling import SamplingKernels
from hloserve.runtime.execution.calibration.subject import Subject

TEMPERATURE, TOP_P = 1.0, 0.98


def write_samples(subject: Subject, count_tokens: Callable[[int], None]) -> np.ndarray:
    """A row for each, drawn with its number as the seed.

    A token that is drawn evenly from the vocabulary sets a sample's topic. Some models need their
    BOS before it, and others only have one, so every other sample starts with that.
    """
    kernels, vocab_size = SamplingKernels(best_library()), subject.config.vocab_size
    bos = read_settings(subject.program.path.parent / GENERATION_FILE).get("bos_token_id")
    opening, flat = (
        [bos] if type(bos) is int and 0 <= bos < vocab_size else [],
        np.zeros(vocab_size),
    )
    samples = [
        [*opening[: seed % 2], kernels.draw(flat, seed, 0, 1.0, 0, 1.0, 0.0)]
        for seed in range(NUM_SAMPLES)
    ]
    for position in range(subject.sample_tokens - 1):
        rows = [
            replace(
                subject.row(place, sample[position : position + 1], position),
                state_read=place if position else None,
                state_writes={position + 1: place},
            )
            for place, sample in enumerate(samples)
        ]
        for seed, (sample, logits) in enumerate(zip(samples, subject.run(rows), strict=False)):
            if len(sample) == position + 1:
                drawn = kernels.draw(logits, seed, len(sample), TEMPERATURE, 0, TOP_P, 0.0)
                sample.append(max(drawn, 0))  # after a NaN, whose rows the fitting leaves out
        count_tokens(len(rows))
    return np.array([sample[: subject.sample_tokens] for sample in samples], np.int32)
