"""The CPU kernels' property tests, in Pallas's interpreter, or on the device if there is one."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator import experts
from hloserve.kernels.accelerator.lower import kernel_for
from hloserve.kernels.accelerator.tpu import attention as tpu_attention
from hloserve.kernels.accelerator.tpu import delta as tpu_delta
from hloserve.kernels.accelerator.tpu import experts as tpu_experts
from hloserve.runtime.execution.pjrt import best_platform
from tests.kernels import attention_cases, delta_cases
from tests.kernels.cpu.test_delta import ConvolutionCase
from tests.kernels.cpu.test_encoder import MASKS, check_self_attention
from tests.kernels.harness import reference_of
from tests.quantized import random_rows

TOLERANCES = {"cuda": 4e-3, "tpu": 4e-2}  # attention's operands are f16, or bf16
# Follows each copy and semaphore, and fills unwritten memory with NaN.
STRICT = pltpu.InterpretParams(dma_execution_mode="on_wait", uninitialized_memory="nan")


def compiled(mark, platform, interpret=True):
    return jax.jit(kernel_for(mark, platform, best_platform() != platform and interpret))


def attention_kernel(case, platform, interpret=True):
    if platform == "tpu":
        shape = tpu_attention.pool_type(TensorType.of(case.pool)).shape
        case.pool = np.full(shape, np.nan, jnp.bfloat16)
    elif best_platform() != platform:  # its grid is too large to run unoptimised
        options = {"xla_backend_optimization_level": 1}
        return jax.jit(kernel_for(case.mark, platform, interpret), compiler_options=options)
    return compiled(case.mark, platform, interpret)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these small problems take several."""
    monkeypatch.setattr(tpu_attention, "MAX_KEYS", 128)
    monkeypatch.setattr(tpu_attention, "MAX_ROWS", 48)
    monkeypatch.setattr(tpu_experts, "LONGEST_SIDE", 128)


def last(count, cases):
    """Each takes seconds to compile, so only ALL_CASES=1 tries the plainer ones too."""
    return cases if os.environ.get("ALL_CASES") else cases[-count:]


@pytest.mark.parametrize("shape", last(3, attention_cases.SHAPES), ids=str)
def test_attention_matches_its_reference_in_any_batch_and_never_overflows(platform, shape):
    case = attention_cases.Case.make(*shape)
    kernel = attention_kernel(case, platform)

    def same_kernel(other):
        other.pool = case.pool
        return kernel

    attention_cases.check_attention(shape, same_kernel, TOLERANCES[platform])
    if platform == "cuda" and not shape[5:]:  # bf16 has the range of f32
        attention_cases.check_saturation(case, kernel)


@pytest.mark.parametrize(
    "shape", [pytest.param((40, 272, None), marks=pytest.mark.slow), (2, 16, 2100)], ids=str
)
def test_long_decodes_match_the_reference_whatever_lies_behind_the_window(platform, shape):
    """With no window, it is a latent of more heads than one block takes."""
    heads, size, window = shape
    random, lengths = np.random.default_rng(0), np.array([2200, 1, 640, 0], np.int32)
    sides = 1 if window is None else 2
    mark = Mark(Op.PAGED_ATTENTION, attributes={"scale": 0.5, "window": window})
    if window is None:
        mark = Mark(Op.LATENT_ATTENTION, attributes={"scale": 0.1, "value_size": 256})
    q, *new = (random.normal(size=(4, n, size)).astype(np.float32) for n in (heads, *[1] * sides))
    new = new if sides == 2 else [new[0][:, 0]]
    pool = random.normal(size=(1 + 4 * 35, 64, sides, 1, size)).astype(np.float16)
    tables = 1 + random.permutation(4 * 35).astype(np.int32).reshape(4, -1)
    behind = 64 * np.arange(1, 36) <= lengths[:, None] - (window or 9999)
    pool[0], tables[behind] = np.nan, 0
    batch = np.array([0, 1, 2, 3, 3], np.int32), lengths, tables, np.array([3, 3, 3], np.int32)
    expected, _ = reference_of(mark)(q, *new, pool, *batch)
    if platform == "tpu":
        pool = pool.reshape(*pool.shape[:2], -1).astype(jnp.bfloat16)
        pool = np.pad(pool, ((0, 0), (0, 0), (0, -pool.shape[2] % 128)))
    actual, _ = compiled(mark, platform)(q, *new, pool, *batch)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCES[platform], equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "causal"), MASKS)
def test_self_attention_is_right_and_keeps_requests_apart(platform, window, causal):
    check_self_attention(
        lambda mark, _: compiled(mark, platform), window, causal, TOLERANCES[platform]
    )


@pytest.mark.parametrize("shape", last(1, delta_cases.SHAPES), ids=str)
def test_the_delta_rule_is_followed_in_any_batch(platform, shape):
    delta_cases.check_delta(shape, lambda _: compiled(delta_cases.MARK, platform), 1e-5)


@pytest.mark.slow
def test_a_rule_that_only_adds_matches_its_reference(platform):
    case = delta_cases.Case(*delta_cases.SHAPES[1])
    mark = Mark(Op.GATED_DELTA, attributes={"corrects": False})
    expected = case.run(reference_of(mark), seed=2)
    if platform == "tpu":
        case.pool = case.pool.reshape(tpu_delta.pool_type(TensorType.of(case.pool), 2).shape)
        assert case.pool.shape[-1] == 128
    actual = case.run(compiled(mark, platform), seed=1)
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


def test_a_convolution_matches_its_reference_in_any_batch():
    case, mark = ConvolutionCase(4), Mark(Op.CAUSAL_CONVOLUTION, attributes={"silu": True})
    kernel, reference = compiled(mark, "cuda"), reference_of(mark)
    actual = case.run(kernel, seed=1)
    np.testing.assert_allclose(actual, case.run(reference, seed=3), atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(actual, case.run(kernel, seed=2))
    twice = case.operands([(1, 0, 9, -1, {2: 4, 7: 4})], case.pool)
    np.testing.assert_array_equal(kernel(*twice)[1], reference(*twice)[1])


@pytest.mark.slow
def test_tpu_kernels_wait_for_each_copy_and_use_nothing_unwritten():
    shape = attention_cases.SHAPES[4]
    case = attention_cases.Case.make(*shape)
    kernel = attention_kernel(case, "tpu", STRICT)
    _, pool = kernel(*case.operands([(3, 0, 96)], case.pool))
    mixed, _ = kernel(*case.operands([(0, 0, 1), (3, 96, 150)], pool))
    np.testing.assert_allclose(mixed[1:55], attention_cases.expected(shape)[-54:], atol=4e-2)

    case = delta_cases.Case(*delta_cases.SHAPES[0])
    kernel = compiled(delta_cases.MARK, "tpu", STRICT)
    _, pool = kernel(*case.operands([(1, 0, 2, -1, {1: 3})], case.pool))
    read, _ = kernel(*case.operands([(0, 0, 1, -1, {}), (1, 1, 3, 3, {})], pool))
    np.testing.assert_allclose(read[:3], case.expected()[[0, 2, 3]], atol=1e-5)


def expert_weights(random, dtype, biases=False):
    shapes = [(7, 27, 150), (7, 27, 150), (7, 150, 27)] + [(7, 27), (7, 27), (7, 150)] * biases
    return [(random.normal(size=shape) / 4).astype(dtype) for shape in shapes]


def test_experts_match_their_reference_and_read_only_those_that_real_rows_chose(platform):
    random = np.random.default_rng(6)
    mark = Mark(Op.EXPERTS, attributes={"top_k": 3, "normalize": True})
    x, logits = (random.normal(size=(137, n)).astype(np.float32) for n in (150, 7))
    logits[0], logits[:, 6] = 0, -9  # a tie, and an expert that only padding picks
    logits[130:, 6] = 9
    weights = expert_weights(random, jnp.bfloat16)
    expected = np.array(reference_of(mark)(x, logits, *weights))
    expected[130:] = 0
    for weight in weights:
        weight[6] = np.nan
    kernel = compiled(mark, platform)
    whole = kernel(np.array([130]), x, logits, *weights)
    np.testing.assert_allclose(whole, expected, atol=0.01 * np.abs(expected).max(), equal_nan=False)
    alone = kernel(np.array([1]), *(np.roll(each, -5, axis=0) for each in (x, logits)), *weights)
    np.testing.assert_array_equal(alone[0], whole[5])


def test_given_routes_match_the_reference_and_a_bad_id_fails_only_its_row(platform):
    random = np.random.default_rng(0)
    mark = Mark(Op.ROUTED_EXPERTS, attributes={"activation": "clamped_silu"})
    x, shares = (random.normal(size=(30, n)).astype(np.float32) for n in (150, 3))
    ids = random.integers(0, 7, shares.shape, np.int32)  # some rows name an expert twice
    ids[3, 1], ids[4, 0] = 7, -1
    operands = x, ids, shares, *expert_weights(random, np.float32, biases=True)
    actual = compiled(mark, platform)(np.array([30]), *operands)
    np.testing.assert_allclose(actual, reference_of(mark)(*operands), atol=2e-3)
    assert np.flatnonzero(np.isnan(actual).any(axis=1)).tolist() == [3, 4]


@pytest.mark.slow
def test_quantised_experts_are_widened_in_turns_and_only_if_chosen(platform, monkeypatch):
    monkeypatch.setattr(experts, "WIDENED_BYTES", 2 * 2 * 32 * 160)  # two of them
    random, names = np.random.default_rng(0), {"gate": "Q4_0", "up": "Q8_0", "down": "Q5_0"}
    mark = Mark(Op.ROUTED_EXPERTS, attributes={"activation": "silu"}, formats=names)
    shapes = [(7, 32, 160), (7, 32, 160), (7, 160, 32)]
    weights = [random_rows(*each, random, 0.5) for each in zip(names.values(), shapes, strict=True)]
    x, shares = (random.normal(size=(30, n)).astype(np.float32) for n in (160, 3))
    ids = random.choice(np.int32([1, 2, 4, 5, 6]), shares.shape)
    expected = reference_of(mark)(x, ids, shares, *weights)
    for weight in weights:
        weight[[0, 3]] = 255  # NaN
    kernel = compiled(mark, platform)
    whole = kernel(np.array([30]), x, ids, shares, *weights)
    np.testing.assert_allclose(whole, expected, atol=0.01 * np.abs(expected).max(), equal_nan=False)
    alone = kernel(
        np.array([1]), *(np.roll(each, -5, axis=0) for each in (x, ids, shares)), *weights
    )
    np.testing.assert_array_equal(alone[0], whole[5])


def test_a_quantised_linear_matches_its_reference():
    random, mark = np.random.default_rng(0), Mark(Op.LINEAR, formats={"weight": "Q4_0"})
    x, weight = random.normal(size=(9, 64)).astype(np.float32), random_rows("Q4_0", (7, 64), random)
    np.testing.assert_allclose(
        compiled(mark, "cuda")(x, weight), reference_of(mark)(x, weight), atol=0.03
    )


def test_head_linear_matches_its_reference():
    random, mark = np.random.default_rng(0), Mark(Op.HEAD_LINEAR)
    x, weight = (random.normal(size=shape).astype(np.float32) for shape in [(9, 3, 5), (3, 7, 5)])
    np.testing.assert_allclose(compiled(mark, "cuda")(x, weight), mark.run(x, weight), atol=1e-5)
