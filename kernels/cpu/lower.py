"""Replaces marked ops with kernel calls."""

from collections.abc import Mapping
from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BLOCK_SIZE_MULTIPLE, Mark, Op, Role
from hloserve.hlo_tools.entry import has_private_pool, marked_calls, read_signature
from hloserve.hlo_tools.mlir import Operation, Value
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.calls import all_rows, emit
from hloserve.kernels.cpu.recipes import Part, Tracer, matrix

EXACT = "programs made only of kernels, which skip padding and give the same bits in any batch"

# Which operands of each op are weights.
_WEIGHTS = {Op.EMBEDDING: (0,), Op.LINEAR: (1, 2), Op.RMS_NORM: (1,), Op.EXPERTS: (2, 3, 4)}
# Plain ops that cost little, and give a row the same bits whatever the other rows hold.
_HARMLESS = {"func.return"} | {
    f"stablehlo.{name}" for name in ("constant", "reshape", "add", "subtract", "negate")
}


def lower_to_kernels(module: mlir.Module) -> Outcome:
    outcome, tracer, lowerable = Outcome(), Tracer(module), {}
    for op, mark in marked_calls(module):
        if reason := _obstacle(op, mark, tracer):
            outcome.left[f"{mark.op}: {reason}"] += 1
        else:
            lowerable[op] = mark
    row_ends = _real_rows(module, lowerable)
    if row_ends is not None:
        outcome.changes[EXACT] = 1
    for op, mark in lowerable.items():
        if mark.op is Op.SELECT_ROWS and row_ends is None:
            continue  # the kernel leaves padding unwritten, and plain ops would read it
        weights = _WEIGHTS.get(mark.op, ())
        parts = [
            part for i, v in enumerate(op.operands) if i in weights and (part := tracer.part(v))
        ]
        operands = [value for i, value in enumerate(op.operands) if i not in weights]
        types = [mlir.type_of(result) for result in op.results]
        rows = (
            all_rows(op, types[0].shape[0]) if row_ends is None else _rows_of(operands[0], row_ends)
        )
        if mark.op is Op.SELECT_ROWS:
            types.append(TensorType("i32", (1,)))
        settings = {**mark.attributes, **_weight_settings(mark.op, parts)}
        results = list(emit(op, mark.op, rows, operands, types, settings).op.results)
        if row_ends is not None:
            row_ends[results[0]] = results.pop() if mark.op is Op.SELECT_ROWS else rows
        mlir.replace(op, results)
        outcome.changes[f"{mark.op} kernels"] += 1
    return outcome


def _obstacle(op: Operation, mark: Mark, tracer: Tracer) -> str | None:
    if any(
        tracer.part(v) is None for i, v in enumerate(op.operands) if i in _WEIGHTS.get(mark.op, ())
    ):
        return "its weight is computed in the step; pass it as a parameter"
    if mark.op is Op.PAGED_ATTENTION:
        if mlir.type_of(op.operands[3]).shape[1] % BLOCK_SIZE_MULTIPLE:
            return f"its block size is not a multiple of {BLOCK_SIZE_MULTIPLE}"
        if not has_private_pool(op):  # the kernel orders a block's bytes in its own way
            return "other ops use its pool"
    return None


def _real_rows(
    module: mlir.Module, lowerable: Mapping[Operation, Mark]
) -> dict[Value, Value] | None:
    """The `row_ends` of the token parameters, if every op keeps each token to its own row."""
    roles, arguments = scan(read_signature(module)).roles, mlir.function(module).arguments
    if Role.QUERY_START_LOC not in roles:
        return None
    starts = arguments[roles[Role.QUERY_START_LOC].index]
    row_ends = {
        arguments[roles[role].index]: starts for role in (Role.INPUT_IDS, Role.INPUT_POSITIONS)
    }
    by_row = set(row_ends)
    for op in mlir.body(module):
        if op.name in ("func.return", "stablehlo.constant"):
            continue
        first = (
            op.operands[int(op in lowerable and lowerable[op].op is Op.EMBEDDING)]
            if op.operands
            else None
        )
        if (op not in lowerable and op.name not in _HARMLESS) or first not in by_row:
            return None
        if op in lowerable and lowerable[op].op is Op.SELECT_ROWS:
            if op.operands[1] != arguments[roles[Role.LOGITS_INDICES].index]:
                return None
        elif mlir.type_of(op.results[0]).shape[:1] != mlir.type_of(first).shape[:1]:
            return None
        by_row.add(op.results[0])
    return row_ends


def _rows_of(value: Value, row_ends: Mapping[Value, Value]) -> Value:
    while value not in row_ends:
        value = value.owner.operands[0]
    return row_ends[value]


def _weight_settings(op: Op, parts: list[Part]) -> dict[str, Any]:
    if op is Op.EXPERTS:
        return {"experts": matrix(parts), "expert_width": parts[0]["shape"][1]}
    names = ("norm",) if op is Op.RMS_NORM else ("matrix", "bias")
    return {name: matrix([part]) for name, part in zip(names, parts, strict=False)}
