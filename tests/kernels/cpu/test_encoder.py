from itertools import pairwise

import numpy as np
import pytest

from hloserve.hlo_tools.ops import Mark, Op
from tests.kernels.harness import Kernel, reference_of

STARTS = np.array([0, 1, 20, 321, 330, 330], np.int32)
MASKS = [(0, False), (7, False), (100, True)]  # the window, and whether it is causal


def by_hand(q, k, v, window, causal):
    out = np.zeros_like(q)
    for start, end in pairwise(np.unique(STARTS)):
        keys, values = (np.repeat(x[start:end], 2, axis=1) for x in (k, v))
        ahead = np.arange(end - start) - np.arange(end - start)[:, None]
        is_seen = (abs(ahead) < (window or 1000)) & (ahead <= (0 if causal else 1000))
        shares = np.exp(np.einsum("qhd,shd->hqs", q[start:end], keys) * 0.3) * is_seen
        out[start:end] = np.einsum("hqs,shd->qhd", shares / shares.sum(-1, keepdims=True), values)
    return out


def check_self_attention(make_kernel, window, causal, tolerance=1e-5):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(333, heads, 13)).astype(np.float32) for heads in (4, 2, 2))
    k[0] = v[0] = np.nan
    mark = Mark(Op.SELF_ATTENTION, attributes={"scale": 0.3, "window": window, "causal": causal})
    kernel = make_kernel(mark, [q, k, v, STARTS])
    actual = kernel(q, k, v, STARTS)
    np.testing.assert_allclose(actual, by_hand(q, k, v, window, causal), atol=tolerance)
    moved = (np.roll(x, -20, axis=0) for x in (q, k, v))
    alone = kernel(*moved, np.array([0, *[301] * 5], np.int32))
    np.testing.assert_array_equal(alone[:301], actual[20:321])


@pytest.mark.parametrize(("window", "causal"), MASKS)
def test_self_attention_is_right_and_keeps_requests_apart(build, window, causal):
    check_self_attention(lambda mark, operands: Kernel(mark, operands, build), window, causal)


@pytest.mark.parametrize(("window", "causal"), MASKS)
def test_the_reference_is_right_and_keeps_requests_apart(window, causal):
    check_self_attention(lambda mark, _: reference_of(mark), window, causal)


@pytest.mark.parametrize("mean", [True, False])
def test_pooling_reads_only_a_requests_own_rows(build, mean):
    x = np.random.default_rng(0).normal(size=(333, 21)).astype(np.float32)
    x[0] = x[330:] = np.nan
    operands, mark = [x, STARTS[1:5] - 1, STARTS], Mark(Op.POOL_ROWS, attributes={"mean": mean})
    expected = [x[a:b].mean(axis=0) if mean else x[a] for a, b in pairwise(STARTS[:5])]
    for run in (Kernel(mark, operands, build), reference_of(mark)):
        np.testing.assert_allclose(run(*operands), expected, atol=1e-6)
