"""Calls the handlers directly, with buffers that no pass would give them."""

import jax
import numpy as np
import pytest

from hloserve.kernels.cpu.library import Codec, load_library

LINEAR = {"matrix": 0, "next": 0, "norm": -1, "bias": -1, "activation": 0, "epsilon": np.float32(0)}
LINEAR |= {"ungated": 0, "terms": -1, "split": 0}
ATTENTION = {"q_offset": 0, "k_offset": 0, "v_offset": 0, "q_norm": -1, "k_norm": -1, "window": 0}
ATTENTION |= {"mutual": 0}
ATTENTION |= {
    "epsilon": np.float32(0),
    "scale": np.float32(1),
    "soft_cap": np.float32(0),
    "sinks": -1,
}


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


@pytest.fixture
def call(build):
    """Calls a kernel whose packed weights are one 10 x 20 matrix of ones."""
    library = load_library(build)
    weights = np.zeros(64 + library.call("packed_bound", Codec.F32, 10, 20) + 64, np.uint8)
    weights = weights[-weights.ctypes.data % 64 :]
    size = library.call("pack", floats(10, 20), Codec.F32, 10, 20, Codec.F32, 1, weights[64:])
    weights[:24].view(np.int64)[:] = 1, 64, 64 + size

    def run(kernel, operands, results, rows=2, cut=None, aliases=None, **attributes):
        types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        target = jax.ffi.ffi_call(library.target(kernel), types, input_output_aliases=aliases)
        return jax.block_until_ready(
            target(weights[:cut], ints(rows), *operands, threads=2, **attributes)
        )

    return run


def test_only_real_rows_are_computed(call):
    x = floats(3, 20)
    (out,) = call("linear", [x], [floats(3, 10)], **LINEAR)
    np.testing.assert_array_equal(out[:2], 20)


@pytest.mark.parametrize(
    ("operands", "result", "changes", "message"),
    [
        ([floats(2, 21)], floats(2, 10), {}, "does not match its operand"),
        ([floats(2, 20)], floats(2, 11), {}, "does not match its result"),
        ([floats(2, 20)], floats(1, 10), {}, "more real rows"),
        ([floats(2, 20)], floats(2, 10), {"rows": -1}, "more real rows"),
        ([floats(2, 20), floats(2, 9)], floats(2, 10), {}, "differ in width"),
        ([np.ones((2, 20), np.float16)], floats(2, 10), {}, "wrong element type"),
        ([floats(2, 20)], floats(2, 10), {"matrix": 1}, "no such packed weight"),
        ([floats(2, 20)], floats(2, 10), {"matrix": -1}, "no such packed weight"),
        ([floats(2, 20)], floats(2, 10), {"split": 1}, "no such packed weight"),
        ([floats(2, 20)], floats(2, 10), {"norm": 0}, "not a whole vector"),
        ([floats(2, 20)], floats(2, 10), {"cut": 640}, "outside its buffer"),
    ],
)
def test_linear_refuses_shapes_that_disagree(call, operands, result, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("linear", operands, [result], **LINEAR | changes)


@pytest.mark.parametrize(
    ("kernel", "operands", "results", "attributes", "message"),
    [
        (
            "rotary",
            [floats(2, 2, 6), floats(2, 8)],
            [floats(2, 12)],
            {},
            "does not match its heads",
        ),
        ("select_rows", [floats(3, 4), ints(0, 2)], [floats(2, 3)], {}, "width"),
        (
            "gated_activation",
            [floats(2, 4), floats(2, 3)],
            [floats(2, 4)],
            {"activation": 1},
            "width",
        ),
    ],
)
def test_other_kernels_refuse_bad_operands(call, kernel, operands, results, attributes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(kernel, operands, results, **attributes)


def test_an_id_outside_its_table_spoils_only_its_own_row(call):
    (out,) = call("embedding", [ints(10, 9, -1)], [floats(3, 20)], rows=3, clamp=0, **LINEAR)
    np.testing.assert_array_equal(out[:, 0], [np.nan, 1, np.nan])


@pytest.mark.parametrize(
    ("pool_shape", "changes", "message"),
    [
        ((2, 16, 2, 1, 8), {"v_offset": 1}, "outside their operand"),
        ((2, 16, 2, 1, 4), {}, "wrong shapes"),
        ((2, 8, 2, 1, 8), {}, "block size"),
        ((2, 16, 2, 1, 8), {"aliases": None}, "in place"),
    ],
)
def test_attention_refuses_shapes_that_disagree(call, pool_shape, changes, message):
    heads, pool = floats(2, 1, 8), np.zeros(pool_shape, np.float16)
    batch = [ints(0, 2), ints(2), ints(1), ints(0, 0, 1)]
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        settings = ATTENTION | {"aliases": {5: 1}} | changes
        call("paged_attention", [heads, heads, heads, pool, *batch], [heads, pool], **settings)


@pytest.mark.parametrize(
    ("starts", "changes", "message"),
    [
        ((0, 3), {}, "query_start_loc"),
        ((0, 2, 1), {}, "query_start_loc"),
        ((1, 2), {}, "query_start_loc"),
        ((0, 2), {"kv_heads": 3}, "wrong shapes"),
        ((0, 2), {"k_offset": 1}, "outside their operand"),
    ],
)
def test_self_attention_checks_its_requests_and_heads(call, starts, changes, message):
    x, settings = floats(2, 4, 8), ATTENTION | {"kv_heads": 4, "causal": 0} | changes
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("self_attention", [x, x, x, ints(*starts)], [x], **settings)
