import ml_dtypes
import numpy as np
import pytest

from hloserve.hlo_tools.ops import Mark, Op
from hloserve.kernels.cpu.library import load_library
from tests.kernels.harness import Kernel, reference_of

BF16 = ml_dtypes.bfloat16
LINEAR, EMBEDDING = Mark(Op.LINEAR), Mark(Op.EMBEDDING)
PLAIN = {"disable_passes": ("compress_weights",)}
# The weights' type, the options, and the most that the RMS error may be of the result's RMS.
FORMS = {
    "f32": (np.float32, {}, 1e-6),
    "f16": (np.float16, {}, 1e-6),
    "bf16": (BF16, PLAIN, 1e-6),
    "lossless": (BF16, {}, 1e-6),
    "int8": (BF16, {"quantization": "int8"}, 0.01),
    "int4": (np.float16, {"quantization": "int4"}, 0.095),
}


def relative_error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2) / np.mean(expected**2))


def normal(random, shape, dtype=np.float32):
    return random.normal(size=shape).astype(dtype)


@pytest.mark.parametrize("form", FORMS)
def test_linear_is_right_and_a_row_has_the_same_bits_in_any_batch(build, form):
    dtype, options, tolerance = FORMS[form]
    random = np.random.default_rng(list(FORMS).index(form))
    outputs, inputs = 2 * random.integers(100, 160) + 1, 2 * random.integers(130, 250) + 1
    x, weight = normal(random, (45, inputs)), normal(random, (outputs, inputs), dtype)
    bias = normal(random, outputs, dtype)
    whole = Kernel(LINEAR, [x, weight, bias], build, **options)(x)
    expected = x.astype(float) @ weight.astype(float).T + bias.astype(float)
    assert relative_error(whole, expected) < tolerance
    few, more = int(random.integers(3, 9)), int(random.integers(9, 14))
    for rows, threads in [(1, 3), (2, 1), (few, 2), (more, 2), (17, 5)]:
        kernel = Kernel(LINEAR, [x[-rows:], weight, bias], build, threads, **options)
        np.testing.assert_array_equal(kernel(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("form", ["f32", "lossless", "int8", "int4"])
def test_a_matmul_that_is_cut_into_blocks_keeps_each_rows_bits(build, form):
    dtype, options, tolerance = FORMS[form]
    random = np.random.default_rng(7)
    x, weight = normal(random, (250, 4300)), normal(random, (290, 4300), dtype)
    whole = Kernel(LINEAR, [x, weight], build, threads=1, **options)(x)
    assert relative_error(whole[:9], x[:9].astype(float) @ weight.astype(float).T) < 2 * tolerance
    few = Kernel(LINEAR, [x[::83], weight], build, **options)(x[::83])
    np.testing.assert_array_equal(few, whole[::83])


@pytest.mark.parametrize("form", ["f32", "int8"])
def test_a_small_matrix_keeps_each_rows_bits_in_blocks_of_rows(build, form):
    dtype, options, _ = FORMS[form]
    random = np.random.default_rng(10)
    x, weight = normal(random, (151, 70)), normal(random, (41, 70), dtype)
    whole = Kernel(LINEAR, [x, weight], build, threads=1, **options)(x)
    np.testing.assert_array_equal(Kernel(LINEAR, [x, weight], build, 3, **options)(x), whole)


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_the_largest_integer_products_do_not_overflow(build, form):
    # The transform turns a single input into 64 of equal size, in the weights and in the rows.
    x, weight = np.eye(64, dtype=np.float32), np.eye(64, dtype=np.float16)
    x, weight = np.concatenate([x, -x]), np.concatenate([weight, -weight])
    actual = Kernel(LINEAR, [x, weight], build, quantization=form)(x)
    np.testing.assert_allclose(actual, x @ weight.T, atol=0.1)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_nan_in_a_row_spoils_that_row_and_no_other(build, quantization):
    random = np.random.default_rng(8)
    x, weight = normal(random, (3, 130)), normal(random, (5, 130), BF16)
    x[1, 70] = np.nan
    actual = Kernel(LINEAR, [x, weight], build, quantization=quantization)(x)
    np.testing.assert_array_equal(np.isnan(actual), [[False] * 5, [True] * 5, [False] * 5])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (3, 64), (32, 3), (17, 65)])
def test_linear_handles_sizes_below_one_vector(build, outputs, inputs):
    random = np.random.default_rng(0)
    operands = [normal(random, (3, inputs)), normal(random, (outputs, inputs), BF16)]
    actual = Kernel(LINEAR, operands, build)(*operands)
    np.testing.assert_allclose(actual, reference_of(LINEAR)(*operands), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_embedding_reads_the_packed_table(build, form):
    dtype, options, tolerance = FORMS[form]
    random = np.random.default_rng(1)
    table, ids = normal(random, (75, 301), dtype), random.permutation(75).astype(np.int32)
    rows = Kernel(EMBEDDING, [table, ids], build, **options)(table, ids)
    assert relative_error(rows, table[ids].astype(float)) <= (tolerance if "int" in form else 0)


def test_lossless_packing_keeps_every_bf16_value(build):
    random = np.random.default_rng(2)
    table = normal(random, (4096, 1024), BF16)
    every = np.arange(1 << 16, dtype=np.uint16)  # subnormals, infinities and NaNs too
    table.reshape(-1).view(np.uint16)[random.choice(table.size, len(every), replace=False)] = every
    ids = np.arange(len(table), dtype=np.int32)
    kernel = Kernel(EMBEDDING, [table, ids], build)
    np.testing.assert_array_equal(kernel(table, ids).view(np.uint32) >> 16, table.view(np.uint16))
    assert 8 * kernel.packed_bytes / table.size < 13  # 12.1, and the escapes of these values


def test_lossless_packing_changes_no_bit_of_a_product(build):
    random = np.random.default_rng(3)
    scales = 2.0 ** random.choice([0, -30, 20], (70, 900), p=[0.99, 0.005, 0.005])
    operands = [normal(random, (2, 900)), (normal(random, scales.shape) * scales).astype(BF16)]
    packed, plain = Kernel(LINEAR, operands, build), Kernel(LINEAR, operands, build, **PLAIN)
    assert packed.packed_bytes < 0.85 * plain.packed_bytes
    np.testing.assert_array_equal(packed(*operands), plain(*operands))


def test_weights_that_do_not_compress_are_stored_plainly(build):
    table = np.random.default_rng(4).integers(0, 0x7F00, (64, 256), np.uint16).view(BF16)
    operands = [table, np.arange(64, dtype=np.int32)]
    packed, plain = Kernel(EMBEDDING, operands, build), Kernel(EMBEDDING, operands, build, **PLAIN)
    assert packed.packed_bytes == plain.packed_bytes
    np.testing.assert_array_equal(packed(*operands), table.astype(np.float32))


def test_an_outlying_activation_costs_int8_little(build):
    random = np.random.default_rng(5)
    x, weight = normal(random, (4, 64)), normal(random, (64, 64), BF16)
    x[:, 7], weight[:, 7] = 100, 0
    actual = Kernel(LINEAR, [x, weight], build, quantization="int8")(x)
    assert relative_error(actual, x @ weight.astype(float).T) < 0.11  # 0.23 with no transform


@pytest.mark.parametrize("normalize", [False, True])
def test_experts_match_their_reference_and_read_only_the_chosen(build, normalize):
    random = np.random.default_rng(6)
    mark = Mark(Op.EXPERTS, attributes={"top_k": 3, "normalize": normalize})
    x, logits = normal(random, (137, 50)), normal(random, (137, 7))
    logits[0], logits[:, 6] = 0, -9  # a tie, and an expert that nobody picks
    weights = [normal(random, shape, BF16) / 4 for shape in [(7, 27, 50), (7, 27, 50), (7, 50, 27)]]
    weights = [weight.astype(BF16) for weight in weights]
    expected = reference_of(mark)(x, logits, *weights)
    for weight in weights:
        weight[6] = np.nan
    whole = Kernel(mark, [x, logits, *weights], build)(x, logits)
    np.testing.assert_allclose(whole, expected, atol=1e-4, equal_nan=False)
    alone = Kernel(mark, [x[5:6], logits[5:6], *weights], build, threads=1)(x[5:6], logits[5:6])
    np.testing.assert_array_equal(alone, whole[5:6])


def test_only_the_chosen_experts_count_as_read(build):
    random, library = np.random.default_rng(9), load_library(build)
    mark = Mark(Op.EXPERTS, attributes={"top_k": 2, "normalize": True})
    operands = [normal(random, shape) for shape in [(1, 64), (1, 16), *[(16, 64, 64)] * 3]]
    kernel, before = Kernel(mark, operands, build), library.call("bytes_read")
    kernel(*operands)
    assert library.call("bytes_read") - before == pytest.approx(kernel.packed_bytes / 8, rel=0.01)
