"""Gives the packed kernels to plain matmuls and table lookups on weights."""

import math

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import FLOATS, TensorType
from hloserve.kernels.cpu.passes.calls import all_rows, emit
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
    nested = (inner for region in op.regions for block in region for inner in block)
    return op.name.startswith("stablehlo.dot") or any(
        _has_matmul(inner.operation) for inner in nested
    )


def _call(op: Operation, kernel: Op, x: Value, weight: Part, width: int, **settings: bool) -> Value:
    rows = mlir.type_of(x).shape[0]
    result = TensorType("f32", (rows, width))
    call = emit(
        op, kernel, all_rows(op, rows), [x], [result], {"matrix": matrix([weight]), **settings}
    )
    return mlir.convert(call.op.result, mlir.type_of(op.result).dtype)


def _matmul(op: Operation, tracer: Tracer) -> str | None:
    side = 1 if tracer.part(op.operands[1]) else 0
    weight, x = tracer.part(op.operands[side]), op.operands[1 - side]
    x_type, result = mlir.type_of(x), mlir.type_of(op.result)
    if weight is None:
        return "neither operand is a floating-point weight as it is stored"
    if x_type.dtype not in FLOATS or result.dtype not in FLOATS or 0 in x_type.dims:
        return "its activations are not bf16, f16 or f32"
    if op.name == "stablehlo.dot":
        summed = [[len(mlir.type_of(op.operands[0]).dims) - 1], [0]]
    else:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        if numbers.lhs_batching_dimensions:
            return "it has batch dimensions"
        summed = [numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions]

    x_kept = [axis for axis in range(len(x_type.dims)) if axis not in summed[1 - side]]
    weight_kept = [axis for axis in range(len(weight["shape"])) if axis not in summed[side]]
    rows = math.prod(x_type.shape[axis] for axis in x_kept)
    outputs = math.prod(weight["shape"][axis] for axis in weight_kept)
    inputs = math.prod(x_type.shape) // rows
    weight = reshaped(transposed(weight, [*weight_kept, *summed[side]]), (outputs, inputs))
    with ir.InsertionPoint(op):
        x = mlir.reshape(mlir.transpose(x, [*x_kept, *summed[1 - side]]), (rows, inputs))
        product = _call(op, Op.LINEAR, mlir.convert(x, "f32"), weight, outputs)
        product = mlir.transpose(product, (0, 1) if side else (1, 0))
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
