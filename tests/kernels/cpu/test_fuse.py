"""That a pass changes no bit proves little unless it also fires."""

from collections import Counter
from contextlib import suppress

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


def test_no_pass_reads_an_op_that_it_has_erased(tiny_bundle, monkeypatch):
    """That would read freed memory, which seldom shows. So each list loses the op here."""
    lists, spoilt, body, replace = [], [], mlir.body, mlir.replace

    def list_ops(module):
        lists.append(body(module))
        return lists[-1]

    def spoil_and_replace(op, values):
        for ops in lists:
            with suppress(RuntimeError):  # the list of a pass that has ended
                ops[:] = [each if each is spoilt or each != op else spoilt for each in ops]
        replace(op, values)

    monkeypatch.setattr(mlir, "body", list_ops)
    monkeypatch.setattr(mlir, "replace", spoil_and_replace)
    assert rewritten(tiny_bundle).outcomes["fuse_qkv"].changes.total() == 2
