"""Replaces marked ops with kernel calls."""

from collections.abc import Mapping
from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BLOCK_SIZE_MULTIPLE, Role
from hloserve.hlo_tools.entry import has_private_pool, marked_calls, read_signature
from hloserve.hlo_tools.mlir import Operation, Value
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.passes.calls import all_rows, emit
from hloserve.kernels.cpu.passes.recipes import Part, Tracer, matrix

EXACT = "programs made only of kernels, which skip padding and give the same bits in any batch"

# Plain ops that cost little, and give a row the same bits whatever the other rows hold.
_HARMLESS = {f"stablehlo.{name}" for name in ("reshape", "add", "subtract", "negate")}


def lower_to_kernels(module: mlir.Module) -> Outcome:
    outcome, tracer, lowerable = Outcome(), Tracer(module), {}
    for op, mark in marked_calls(module):
        if reason := _obstacle(op, mark, tracer):
            outcome.left[f"{mark.op}: {reason}"] += 1
        else:
            lowerable[op] = mark
    row_ends = _real_rows(module, lowerable)
    if row_ends:
        outcome.changes[EXACT] = 1
    for op, mark in lowerable.items():
        # This kernel leaves padding unwritten, and plain ops would read it.
        if mark.op is not Op.SELECT_ROWS or row_ends:
            _lower(op, mark, tracer, row_ends)
            outcome.changes[f"{mark.op} kernels"] += 1
    return outcome


def _lower(op: Operation, mark: Mark, tracer: Tracer, row_ends: dict[Value, Value]) -> None:
    operands, weights = _split_operands(op, mark)
    parts = [part for weight in weights if (part := tracer.part(weight))]
    types = [mlir.type_of(result) for result in op.results]
    rows = _rows_of(operands[0], row_ends) if row_ends else all_rows(op, types[0].shape[0])
    if mark.op is Op.SELECT_ROWS:
        types.append(TensorType("i32", (1,)))
    settings = {**mark.attributes, **_weight_settings(mark.op, parts)}
    results = list(emit(op, mark.op, rows, operands, types, settings).op.results)
    if row_ends:
        row_ends[results[0]] = results.pop() if mark.op is Op.SELECT_ROWS else rows
    mlir.replace(op, results)


def _split_operands(op: Operation, mark: Mark | None) -> tuple[list[Value], list[Value]]:
    """The operands that a kernel takes, of which the first has the rows, and the weights."""
    indices = (
        [i for i, form in enumerate(mark.op.operands) if form.kind == "weight"] if mark else []
    )
    others = [value for index, value in enumerate(op.operands) if index not in indices]
    return others, [value for index, value in enumerate(op.operands) if index in indices]


def _obstacle(op: Operation, mark: Mark, tracer: Tracer) -> str | None:
    if not all(map(tracer.part, _split_operands(op, mark)[1])):
        return "its weight is computed in the step; pass it as a parameter"
    if mark.op is Op.PAGED_ATTENTION:
        if mlir.type_of(op.operands[3]).shape[1] % BLOCK_SIZE_MULTIPLE:
            return f"its block size is not a multiple of {BLOCK_SIZE_MULTIPLE}"
        if not has_private_pool(op):  # the kernel orders a block's bytes in its own way
            return "other ops use its pool"
    return None


def _real_rows(module: mlir.Module, lowerable: Mapping[Operation, Mark]) -> dict[Value, Value]:
    """The token parameters' `row_ends` if every op keeps each token to its own row, else none."""
    found, arguments = scan(read_signature(module)), mlir.function(module).arguments
    if found.violations:
        return {}
    roles = {role: arguments[parameter.index] for role, parameter in found.roles.items()}
    tokens = (roles[Role.INPUT_IDS], roles[Role.INPUT_POSITIONS])
    by_row = set(tokens)
    for op in mlir.body(module):
        if op.name in ("func.return", "stablehlo.constant"):
            continue
        if (mark := lowerable.get(op)) is None and op.name not in _HARMLESS:
            return {}
        (first, *rest), result = _split_operands(op, mark)[0], op.results[0]
        if mark and mark.op is Op.SELECT_ROWS:
            keeps_rows = rest == [roles[Role.LOGITS_INDICES]]
        else:
            keeps_rows = mlir.type_of(result).shape[:1] == mlir.type_of(first).shape[:1]
        if first not in by_row or not keeps_rows:
            return {}
        by_row.add(result)
    return dict.fromkeys(tokens, roles[Role.QUERY_START_LOC])


def _rows_of(value: Value, row_ends: Mapping[Value, Value]) -> Value:
    while value not in row_ends:
        value = value.owner.operands[0]
    return row_ends[value]


def _weight_settings(op: Op, parts: list[Part]) -> dict[str, Any]:
    if op is Op.EXPERTS:
        return {"experts": matrix(parts), "expert_width": parts[0]["shape"][1]}
    names = ("norm",) if op is Op.RMS_NORM else ("matrix", "bias")
    return {name: matrix([part]) for name, part in zip(names, parts, strict=False)}
