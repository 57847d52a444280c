import jax
import numpy as np
import pytest

from tests.kernels.attention_cases import (
    NUM_BLOCKS,
    SHAPES,
    TOKENS,
    Case,
    check_attention,
    check_saturation,
)
from tests.kernels.harness import Kernel


def kernel_for(case, build, threads=2):
    return Kernel(case.mark, case.operands([(0, 0, 1)], case.pool), build, threads)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_its_reference_in_any_batch(build, shape):
    check_attention(shape, lambda case: kernel_for(case, build), tolerance=2e-5)


@pytest.mark.parametrize("shape", [SHAPES[1], SHAPES[4]], ids=str)
def test_thread_count_changes_no_bit(build, shape):
    case = Case.make(*shape)
    alone, *shared = (case.run(kernel_for(case, build, n), seed=1) for n in (1, 5, 32))
    np.testing.assert_array_equal(shared, [alone, alone])


def test_kv_saturates_instead_of_overflowing(build):
    case = Case.make(*SHAPES[1])
    check_saturation(case, kernel_for(case, build))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_reaches_the_queries_that_see_it_and_no_other(build, operand, bad):
    case = Case.make(*SHAPES[0])
    kernel = kernel_for(case, build)
    clean, _ = kernel(*case.operands([(3, 0, 20)], case.pool.copy()))
    case.sequences[3][operand][15, 0, 0] = bad
    mixed, _ = kernel(*case.operands([(3, 0, 20)], case.pool.copy()))
    np.testing.assert_array_equal(mixed[:15], clean[:15])
    assert np.isnan(mixed[15:20, 0, 0]).all()


def test_values_round_to_f16_as_numpy_rounds_them(build):
    case = Case.make(1, 1, 4096, 16, 0)
    random = np.random.default_rng(0)
    values = (random.normal(size=4096) * 2.0 ** random.integers(-28, 13, 4096)).astype(np.float32)
    values[:3] = 1 + 2.0**-11, 1 + 3 * 2.0**-11, 3 * 2.0**-25  # ties
    case.sequences[0][2] = values.reshape(1, 1, -1)
    mixed, _ = kernel_for(case, build)(*case.operands([(0, 0, 1)], case.pool.copy()))
    np.testing.assert_array_equal(mixed[0, 0], values.astype(np.float16))


def test_a_step_writes_only_its_own_blocks(build):
    case = Case.make(*SHAPES[1])
    _, pool = kernel_for(case, build)(*case.operands([(3, 0, 20)], case.pool.copy()))
    written = np.flatnonzero(~np.isnan(pool).all(axis=(1, 2, 3, 4)))
    assert written.tolist() == sorted(case.tables[3, :2])
    assert np.isfinite(pool).sum() == 20 * pool[0, 0].size


@pytest.mark.parametrize(
    ("operand", "index", "value", "message"),
    [
        (6, (0, 1), NUM_BLOCKS, "block id out of range"),
        (6, (0, 0), -1, "block id out of range"),
        (5, 0, 2**31 - 1, "seq_lens is out of range"),
        (5, 0, 19, "seq_lens is out of range"),
        (4, 1, TOKENS + 1, "query_start_loc is out of range"),
        (4, 1, -(2**31), "query_start_loc is out of range"),
        (4, 0, -5, "disagree"),
        (7, 2, 5, "disagree"),
        (7, 2, -1, "disagree"),
    ],
)
def test_a_bad_batch_is_an_error(build, operand, index, value, message):
    case = Case.make(*SHAPES[0])
    operands = case.operands([(3, 0, 20)], case.pool.copy())
    operands[operand][index] = value
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        kernel_for(case, build)(*operands)
