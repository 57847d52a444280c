import numpy as np
import pytest

from hloserve.hlo_tools.ops import Mark, Op
from tests.kernels.harness import Kernel, reference_of

CASES = {
    "norm": (Mark(Op.RMS_NORM, attributes={"epsilon": 0.5}), [(300, 77), (77,)]),
    "head_norm": (Mark(Op.RMS_NORM, attributes={"epsilon": 1e-6}), [(5, 3, 2), (2,)]),
    "rotary": (Mark(Op.ROTARY), [(9, 3, 38), (9, 2, 19)]),
    "norm_plus_one": (
        Mark(Op.RMS_NORM, attributes={"epsilon": 0.5, "offset": 1.0}),
        [(3, 77), (77,)],
    ),
    "bare_norm": (Mark(Op.RMS_NORM, attributes={"epsilon": 0.5}), [(3, 2, 21)]),
    "partial_rotary": (Mark(Op.ROTARY), [(9, 3, 38), (9, 2, 5)]),
    "clamped": (
        Mark(Op.GATED_ACTIVATION, attributes={"activation": "clamped_silu"}),
        [(9, 99)] * 2,
    ),
    "layer_norm": (Mark(Op.LAYER_NORM, attributes={"epsilon": 0.5}), [(9, 77), (77,), (77,)]),
    "exact_gelu": (Mark(Op.ACTIVATE, attributes={"activation": "gelu"}), [(9, 99)]),
    "head_linear": (Mark(Op.HEAD_LINEAR), [(17, 3, 5), (3, 37, 5)]),
    "silu": (Mark(Op.GATED_ACTIVATION, attributes={"activation": "silu"}), [(3, 51), (3, 51)]),
    "gelu": (Mark(Op.GATED_ACTIVATION, attributes={"activation": "gelu_tanh"}), [(2, 7), (2, 7)]),
}


@pytest.mark.parametrize("case", CASES)
def test_row_kernels_match_their_references(build, case):
    mark, shapes = CASES[case]
    random = np.random.default_rng(0)
    operands = [3 * random.normal(size=shape).astype(np.float32) for shape in shapes]
    actual = Kernel(mark, operands, build)(*operands)
    np.testing.assert_allclose(actual, reference_of(mark)(*operands), atol=1e-5, rtol=1e-5)


def test_gating_stays_finite_at_extremes(build):
    gate = np.array([[-1e30, -200, -88, 0, 88, 200, 1e30]], np.float32)
    operands = [gate, np.ones_like(gate)]
    actual = Kernel(CASES["silu"][0], operands, build)(*operands)
    np.testing.assert_allclose(actual, np.maximum(gate, 0), atol=1e-6)


def test_rotary_table_is_accurate_at_far_positions(build):
    mark = Mark(Op.ROTARY_TABLE, attributes={"scale": 1.25})
    positions = np.array([0, 1, 4095, 131_071, 1_000_000], np.int32)
    frequencies = (1e6 ** -np.linspace(0, 1, 19)).astype(np.float32)
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(float)
    actual = Kernel(mark, [positions, frequencies], build)(positions, frequencies)
    np.testing.assert_allclose(
        actual, 1.25 * np.stack([np.cos(angles), np.sin(angles)], 1), atol=1e-6
    )
