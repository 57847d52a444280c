import math

import numpy as np
import pytest

from hloserve.kernels.cpu.library import load_library, supported_builds
from hloserve.kernels.cpu.sampling import SamplingKernels


@pytest.fixture(params=supported_builds())
def kernels(request):
    return SamplingKernels(load_library(request.param))


def random_rows():
    """Sizes around a vector and a group, with ties and masked tokens."""
    rng = np.random.default_rng(0)
    for size in (1, 2, 3, 15, 16, 17, 255, 256, 257, 1000, 5003):
        for _ in range(6):
            scores = rng.normal(0, rng.choice([0.01, 3, 100]), size).round(rng.choice([0, 6]))
            scores[1:][rng.random(size - 1) < rng.choice([0, 0.99])] = -np.inf
            yield rng, rng.permutation(scores).astype(np.float32)


def test_rank_agrees_with_a_stable_sort(kernels):
    for rng, scores in random_rows():
        count = int(rng.choice([0, 1, 20, 600]))
        log_total, best = kernels.rank(scores, count)
        assert best == np.argsort(-scores, kind="stable")[:count].tolist()
        assert log_total == pytest.approx(np.logaddexp.reduce(scores.astype(float)), abs=1e-5)


def test_drawn_token_passes_every_filter(kernels):
    for rng, scores in random_rows():
        temperature, top_k = rng.choice([1e-5, 0.7, 1e6]), int(rng.choice([0, 1, 7, 2**62]))
        top_p, min_p = rng.choice([1e-9, 0.5, 1]), rng.choice([0, 0.3, 1])
        weights = np.exp((scores.astype(float) - scores.max()) / temperature)
        weights[scores < np.sort(scores)[-min(top_k, len(scores))]] = 0
        for key in range(10):
            token = kernels.draw(scores, key, 0, temperature, top_k, top_p, min_p)
            assert weights[token] > 0 and weights[token] >= min_p - 1e-6
            assert weights[scores > scores[token]].sum() < (top_p + 1e-6) * weights.sum()


def test_similar_scores_mostly_draw_the_same_token(kernels):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 1, 5000)
    nudged = scores + rng.normal(0, 0.1, 5000)
    draws = [[kernels.draw(s, key, 3, 1, 0, 1, 0) for s in (scores, nudged)] for key in range(200)]
    assert sum(first == second for first, second in draws) > 160


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("index", [0, 299])
def test_scores_that_are_not_finite_give_no_token(kernels, bad, index):
    scores = np.zeros(300, np.float32)
    scores[index] = bad
    assert kernels.draw(scores, 0, 0, 1, 5, 0.9, 0) == -1
    assert math.isnan(kernels.rank(scores, 3)[0])
