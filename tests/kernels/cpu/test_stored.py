import gguf
import jax
import numpy as np
import pytest

from hloserve.hlo_tools.formats import format_named
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.kernels.cpu.library import supported_builds
from hloserve.kernels.cpu.stored import quantize
from tests.kernels.harness import Kernel
from tests.models.greedy import relative_error
from tests.quantized import GGUF_TYPES, random_rows

OTHERS = ["u4x128_f16_zero", "u4x32_bf16", "u8x64_f32_zero", "e4m3x128_f32", "int4", "int8"]
# The quick tests take these on the best build. The slow ones take every format on all.
QUICK = {"Q4_K", "Q6_K", "Q8_0"}
CASES = [
    pytest.param(
        name,
        build,
        marks=[] if name in QUICK and build == supported_builds()[-1] else [pytest.mark.slow],
    )
    for name in GGUF_TYPES + OTHERS
    for build in supported_builds()
]


def linear(name):
    return Mark(Op.LINEAR, formats={"weight": name})


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_blocks_widen_to_the_values_that_gguf_gives_them(name):
    rows = random_rows(name, (5, 512), np.random.default_rng(0))
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(format_named(name).widen(rows), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_TYPES + OTHERS)
def test_xla_widens_blocks_as_numpy_does(name):
    rows, widen = random_rows(name, (5, 512), np.random.default_rng(0)), format_named(name).widen
    np.testing.assert_allclose(jax.jit(widen)(rows), widen(rows), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "build"), CASES)
def test_a_matrix_keeps_its_values_and_size_and_a_row_its_bits(name, build):
    format, random = format_named(name), np.random.default_rng(1)
    inputs = 2304 + format.block  # several of the kernel's blocks, and maybe some padding
    rows = random_rows(name, (93, inputs), random)
    weight, x = format.widen(rows), random.normal(size=(23, inputs)).astype(np.float32)
    x[:2] = np.sign(weight[:2]) * [[1], [-1]]  # the largest sums
    x[-2, 77] = np.nan

    kernel = Kernel(linear(name), [x, rows], build)
    whole, is_nan = kernel(x), np.isnan(x).any(axis=1)
    assert (np.isnan(whole) == is_nan[:, None]).all()
    for actual, row in zip(whole[~is_nan], x[~is_nan].astype(float), strict=True):
        assert relative_error(actual, weight @ row) < (1e-5 if format.is_float else 0.015)
    assert kernel.packed_bytes < 1.05 * rows.nbytes * 96 / 93
    for count, threads in [(1, 3), (int(random.integers(2, 7)), 1)]:
        few = Kernel(linear(name), [x[-count:], rows], build, threads)(x[-count:])
        np.testing.assert_array_equal(few, whole[-count:])

    ids = np.arange(len(rows), dtype=np.int32)
    table = Kernel(Mark(Op.EMBEDDING, formats={"table": name}), [rows, ids], build)(rows, ids)
    np.testing.assert_allclose(table, weight, rtol=0, atol=1e-6 if format.is_turned else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K", "Q8_0"])
def test_extreme_codes_do_not_overflow(build, name):
    format = format_named(name)
    rows = np.repeat(np.uint8([[0], [255], [127], [128]]), format.block_bytes, axis=1)
    format.unpack(rows).scales[:] = 1
    x = np.repeat(np.float32([[1], [-1]]), format.block, axis=1)
    actual = Kernel(linear(name), [x, rows], build)(x)
    np.testing.assert_allclose(actual, x @ format.widen(rows).T, rtol=1e-5, atol=0.01)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_inputs_that_lie_along_the_longest_runs_of_weights_do_not_overflow(build, name):
    format, random = format_named(name), np.random.default_rng(4)
    rows = random_rows(name, (40, 64), random)
    ends = [0x00, 0x0F, 0xF0, 0xFF] if name == "int4" else [0x80, 0x7F]
    rows[20:, 2:] = random.choice(ends, rows[20:, 2:].shape)
    for some in (rows[:20], rows):
        x = format.widen(some)
        actual = Kernel(linear(name), [x, some], build)(x)
        np.testing.assert_allclose(actual.diagonal(), (x * x).sum(axis=1), rtol=0.03)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_weights_quantised_for_a_bundle_give_the_bits_of_those_quantised_at_load(name):
    random, build = np.random.default_rng(2), supported_builds()[-1]
    x, weight = (random.normal(size=(n, 192)).astype(np.float32) for n in (3, 37))
    stored = Kernel(linear(name), [x, quantize(weight, name)], build)(x)
    at_load = Kernel(Mark(Op.LINEAR), [x, weight], build, quantization=name)(x)
    np.testing.assert_array_equal(stored, at_load)


def test_experts_whose_gates_and_values_differ_in_type_keep_their_size():
    random, formats = np.random.default_rng(3), {"gate": "Q4_0", "up": "Q8_0", "down": "Q5_0"}
    shapes = [(3, 192, 256), (3, 192, 256), (3, 256, 192)]
    stacks = [
        random_rows(name, (count * outputs, inputs), random).reshape(count, outputs, -1)
        for name, (count, outputs, inputs) in zip(formats.values(), shapes, strict=True)
    ]
    x, shares, *biases = (
        random.normal(size=shape).astype(np.float32)
        for shape in [(9, 256), (9, 2), *(shape[:2] for shape in shapes)]
    )
    ids = np.int32([random.permutation(3)[:2] for _ in x])
    mark = Mark(Op.ROUTED_EXPERTS, attributes={"activation": "silu"}, formats=formats)
    operands = x, ids, shares, *stacks, *biases
    kernel = Kernel(mark, operands, supported_builds()[-1])
    assert relative_error(kernel(*operands), jax.jit(mark.run)(*operands)) < 0.02
    assert kernel.packed_bytes < 1.05 * sum(each.nbytes for each in (*stacks, *biases))
