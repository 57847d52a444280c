import jax
import numpy as np
import pytest

from hloserve.hlo_tools.ops import Mark, Op
from tests.kernels.delta_cases import MARK, SHAPES, SLOTS, TOKENS, Case, check_delta
from tests.kernels.harness import Kernel, reference_of

FIRST = [(1, 0, 5, -1, {5: 0})]


def kernel_for(case, build, threads=2):
    return Kernel(MARK, case.operands(FIRST, case.pool), build, threads)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernel_follows_the_rule_in_any_batch(build, shape):
    check_delta(shape, lambda case: kernel_for(case, build), tolerance=1e-5)


def test_the_reference_follows_the_rule_in_any_batch():
    check_delta(SHAPES[1], lambda case: reference_of(MARK), tolerance=1e-5)


def test_thread_count_changes_no_bit(build):
    case = Case(*SHAPES[1])
    np.testing.assert_array_equal(*(case.run(kernel_for(case, build, n), 1) for n in (1, 7)))


@pytest.mark.parametrize(
    ("operand", "index", "value", "message"),
    [
        (6, 1, TOKENS + 1, "query_start_loc is out of range"),
        (7, 0, SLOTS, "slot is out of range"),
        (8, 2, SLOTS, "slot is out of range"),
        (9, 2, 4, "disagree"),
    ],
)
def test_a_bad_batch_is_an_error(build, operand, index, value, message):
    case = Case(*SHAPES[0])
    operands = case.operands(FIRST, case.pool.copy())
    operands[operand][index] = value
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        kernel_for(case, build)(*operands)


class ConvolutionCase(Case):
    """The values are the input, and there are more channels than one task takes."""

    def __init__(self, taps):
        super().__init__(3, 1, 1, 67)
        self.pool = np.full((SLOTS, taps - 1, 201), np.nan, np.float32)
        self.weights = np.float32(np.random.default_rng(1).normal(size=(taps + 1, 201)))

    def operands(self, chunks, pool):
        _, _, v, _, _, *rest = super().operands(chunks, pool)
        return [v.reshape(TOKENS, -1), *rest, self.weights[1:], self.weights[0]]


@pytest.mark.parametrize(("taps", "silu"), [(2, False), (4, True)])
def test_a_convolution_matches_its_reference_in_any_batch(build, taps, silu):
    case, mark = ConvolutionCase(taps), Mark(Op.CAUSAL_CONVOLUTION, attributes={"silu": silu})
    kernel = Kernel(mark, case.operands(FIRST, case.pool), build)
    actual = case.run(kernel, seed=1)
    np.testing.assert_allclose(actual, case.run(reference_of(mark), 3), atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(actual, case.run(kernel, seed=2))


def test_a_rule_that_only_adds_matches_its_reference(build):
    case, mark = Case(*SHAPES[1]), Mark(Op.GATED_DELTA, attributes={"corrects": False})
    actual = case.run(Kernel(mark, case.operands(FIRST, case.pool), build), seed=1)
    np.testing.assert_allclose(actual, case.run(reference_of(mark), 2), atol=1e-4, equal_nan=False)
