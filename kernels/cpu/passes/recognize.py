"""Gives the packed kernels to plain matmuls and table lookups on weights."""

import math

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.rows.lanes import dot_axes
from hloserve.hlo_tools.signature import FLOATS, TensorType
from hloserve.kernels.cpu.passes.calls import emit
from hloserve.kernels.cpu.passes.recipes import Part, Tracer, matrix, reshaped, transposed


def recognize_ops(module: mlir.Module) -> Outcome:
    outcome, tracer = Outcome(), Tracer(module)
    rewrites = {"dot_general": _matmul, "dot": _matmul, "gather": _lookup}
    for op in mlir.body(module):
        kind = op.name.removeprefix("stablehlo.")
        if kind in rewrites and (kind != "gather" or tracer.part(op.operands[0])):
            if reason := rewrites[kind](op, tracer):
                outcome.left[f"{kind}: {reason}"] += 1
            else:
                outcome.changes[f"plain {kind} ops given kernels"] += 1
        elif kind in ("while", "case", "if") and _has_matmul(op):
            outcome.left[
                f"{kind}: matmuls in it stay plain; unroll it if it loops over layers"
            ] += 1
    return outcome


def _has_matmul(op: Operation) -> bool:
    return any(each.name.startswith("stablehlo.dot") for each in mlir.nested(op))


def _call(op: Operation, kernel: Op, x: Value, weight: Part, width: int, **settings: bool) -> Value:
    rows = mlir.type_of(x).shape[0]
    result = TensorType("f32", (rows, width))
    call = emit(op, kernel, [x], [result], {"matrix": matrix([weight]), **settings})
    return mlir.convert(call.op.result, mlir.type_of(op.result).dtype)


def _matmul(op: Operation, tracer: Tracer) -> str | None:
    side = 1 if tracer.part(op.operands[1]) else 0
    weight, x = tracer.part(op.operands[side]), op.operands[1 - side]
    x_type, result = mlir.type_of(x), mlir.type_of(op.result)
    if weight is None:
        return "neither operand is a floating-point weight as it is stored"
    if x_type.dtype not in FLOATS or result.dtype not in FLOATS or 0 in x_type.dims:
        return "its activations are not bf16, f16 or f32"
    batch, summed = dot_axes(op)
    x_batch, x_summed, weight_batch, weight_summed = (
        axes[each] for each in (1 - side, side) for axes in (batch, summed)
    )
    x_kept = [axis for axis in range(len(x_type.dims)) if axis not in x_batch + x_summed]
    weight_kept = [a for a in range(len(weight["shape"])) if a not in weight_batch + weight_summed]
    count, rows, inputs = (
        math.prod(x_type.shape[axis] for axis in axes) for axes in (x_batch, x_kept, x_summed)
    )
    outputs = math.prod(weight["shape"][axis] for axis in weight_kept)
    weight = transposed(weight, [*weight_batch, *weight_kept, *weight_summed])
    with ir.InsertionPoint(op):
        x = mlir.transpose(mlir.convert(x, "f32"), [*x_kept, *x_batch, *x_summed])
        if count == 1:
            x, weight = mlir.reshape(x, (rows, inputs)), reshaped(weight, (outputs, inputs))
            product = _call(op, Op.LINEAR, x, weight, outputs)
        else:
            x = mlir.reshape(x, (rows, count, inputs))
            heads = {"heads": matrix([reshaped(weight, (count, outputs, inputs))])}
            call = emit(op, Op.HEAD_LINEAR, [x], [TensorType("f32", (rows, count, outputs))], heads)
            product = mlir.transpose(mlir.convert(call.op.result, result.dtype), (1, 0, 2))
        if side == 0:
            product = mlir.transpose(mlir.reshape(product, (count, rows, outputs)), (0, 2, 1))
        product = mlir.reshape(product, result.shape)
    mlir.replace(op, [product])
    return None


def _lookup(op: Operation, tracer: Tracer) -> str | None:
    table, ids = tracer.part(op.operands[0]), op.operands[1]
    assert table is not None
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    (count, *row), result = table["shape"], mlir.type_of(op.result).shape
    takes_whole_rows = (
        numbers.start_index_map == numbers.collapsed_slice_dims == [0]
        and list(op.attributes["slice_sizes"]) == [1, *row]
        and numbers.offset_dims == list(range(len(result) - len(row), len(result)))
    )
    if not takes_whole_rows or mlir.type_of(ids).dtype != "i32" or 0 in result:
        return "it does not take whole rows by an i32 index"
    with ir.InsertionPoint(op):
        ids = mlir.reshape(ids, [math.prod(mlir.type_of(ids).shape)])
        table = reshaped(table, (count, math.prod(row)))
        rows = mlir.reshape(_call(op, Op.EMBEDDING, ids, table, math.prod(row), clamp=True), result)
    mlir.replace(op, [rows])
    return None
