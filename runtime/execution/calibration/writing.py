"""Has a model write the text that it is calibrated on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hloserve.common.text_files import read_settings
from hloserve.hlo_tools.contract import GENERATION_FILE
from hloserve.hlo_tools.options import NUM_SAMPLES
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.sampling import SamplingKernels
from hloserve.runtime.execution.calibration.subject import WRITERS, Subject

TEMPERATURE, TOP_P = 1.0, 0.98
BOS_EVERY = 1


def write_samples(subject: Subject, first: int, count_tokens: Callable[[int], None]) -> np.ndarray:
    """One batch of them, from number `first` on. Each is drawn with its number as the seed.

    A sample opens with the model's first token, if it has one, and then with one drawn evenly from
    the vocabulary, which sets its subject.
    """
    kernels, vocab_size = SamplingKernels(best_library()), subject.config.vocab_size
    bos = read_settings(subject.program.path.parent / GENERATION_FILE).get("bos_token_id")
    numbers, flat = range(first, min(first + WRITERS, NUM_SAMPLES)), np.zeros(vocab_size)
    opening = [bos] if type(bos) is int and 0 <= bos < vocab_size else []
    samples = [[*(opening if BOS_EVERY else []), kernels.draw(flat, n, 0, 1.0, 0, 1.0, 0.0)] for n in numbers]
    for position in range(subject.sample_tokens - 1):
        rows = [
            replace(
                subject.row(place, sample[position : position + 1], position),
                state_read=place if position else None,
                state_writes={position + 1: place},
            )
            for place, sample in enumerate(samples)
        ]
        for number, sample, logits in zip(numbers, samples, subject.run(rows), strict=False):
            if len(sample) == position + 1:
                drawn = kernels.draw(logits, number, len(sample), TEMPERATURE, 0, TOP_P, 0.0)
                sample.append(max(drawn, 0))  # after a NaN, whose rows the fitting leaves out
        count_tokens(len(rows))
    return np.array(samples, np.int32)[:, : subject.sample_tokens]
