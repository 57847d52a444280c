"""That a pass changes no bit proves little unless it also fires."""

from collections import Counter

import pytest

from hloserve.hlo_tools import SessionConfig, SessionOptions, load_program, mlir
from hloserve.runtime.execution.compiler import Compiler


def rewritten(bundle, *disabled, **more):
    program = load_program(bundle)
    options = SessionOptions(platform="cpu", threads=1, disable_passes=disabled, **more)
    return Compiler(program, options, SessionConfig.from_program(program, options)).rewrite()


def count_ops(result):
    with mlir.context():
        module = mlir.parse(result.bytecode)
        return Counter(op.name for op in mlir.body(module))


@pytest.fixture(scope="module")
def fused(tiny_bundle):
    return rewritten(tiny_bundle)


def test_both_residual_additions_of_each_layer_move_into_a_matmul(tiny_bundle, fused):
    plain = count_ops(rewritten(tiny_bundle, "fold_residuals", "compile_rows"))
    folded = count_ops(fused)
    assert (plain["stablehlo.add"], folded["stablehlo.add"]) == (4, 0)
    assert plain["stablehlo.custom_call"] == folded["stablehlo.custom_call"]


def test_each_fusion_fires_in_every_layer(fused):
    expected = {"fuse_gating": 2, "fuse_rotary": 2, "fuse_qkv": 2}
    expected |= {"fold_norms": 2 * 2 + 1, "fold_residuals": 2 * 2, "select_early": 3}
    assert {name: fused.outcomes[name].changes.total() for name in expected} == expected


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_every_kernel_is_told_how_many_rows_are_real(tiny_bundle, quantization):
    with mlir.context():
        module = mlir.parse(rewritten(tiny_bundle, quantization=quantization).bytecode)
        calls = [op for op in mlir.body(module) if op.name == "stablehlo.custom_call"]
        sources = (mlir.producer(op.operands[1]) for op in calls)
        assert Counter(op and op.name for op in sources) == {None: 9, "stablehlo.reshape": 6}
