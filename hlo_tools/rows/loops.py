"""Turns row-wise plain ops into loops over the real rows, whose bodies compute one row.

A body is the same code in every step shape, so a row gets the same bits, and padding costs nothing.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.rows.analysis import RowAnalysis
from hloserve.hlo_tools.rows.lanes import kind_of, lanes_of
from hloserve.hlo_tools.rows.states import Fixed, Rows, State
from hloserve.hlo_tools.signature import TensorType

# Gives buffers of these types that need not be initialised, once the value exists.
Allocate = Callable[[Value, Sequence[TensorType]], Sequence[Value]]

_DEAR = ("dot", "dot_general", "convolution", "gather")


def find_regions(module: mlir.Module, analysis: RowAnalysis) -> list[list[Operation]]:
    """Reorders the entry, and returns the row-wise plain ops that lie between the same kernels."""
    stages: dict[Value, int] = {}  # even in a region, and odd outside
    placed: list[tuple[int, Operation]] = []
    regions: dict[object, list[Operation]] = {}
    *ops, end = mlir.body(module)
    for op in ops:
        stage = max((stages.get(value, -1) for value in mlir.inputs(op)), default=-1)
        rows = next((s for v in op.results if isinstance(s := analysis.states[v], Rows)), None)
        is_view = op.name == "stablehlo.reshape" and stage % 2
        if rows and not (is_view or analysis.known(op) or analysis.selects(op)):
            stage += stage % 2
            regions.setdefault((stage, rows.role), []).append(op)
        else:
            stage |= 1
        stages |= dict.fromkeys(op.results, stage)
        placed.append((stage, op))
    for _, op in sorted(placed, key=lambda item: item[0]):
        op.move_before(end)
    return [regions[key] for key in sorted(regions)]  # type: ignore[type-var]


class RowLoops:
    """Replaces regions with loops, in order. The analysis stays valid for the rest of the entry."""

    def __init__(self, analysis: RowAnalysis, allocate: Allocate) -> None:
        self._analysis, self._states, self._allocate = analysis, analysis.states, allocate
        self._buffers: dict[Value, Value] = {}  # how earlier loops stored their results
        self._local: dict[Value, Value] = {}  # what the body in hand has for a value from outside
        self._row: Value = None

    def build(self, region: Sequence[Operation], num_rows: Value) -> None:
        """`num_rows` is an i32 scalar."""
        made = dict.fromkeys(value for op in region for value in op.results)
        outer = dict.fromkeys(v for op in region for v in mlir.inputs(op) if v not in made)
        uses = {v: [use for use in v.uses if not _lies_in(use.owner.operation, made)] for v in made}
        outputs = [(value, self._stored(value)) for value in made if uses[value]]
        ops = [op for top in region for op in mlir.nested(top)]
        edits = [self._edits(op) for op in ops]  # while the types are as they were analysed

        with ir.InsertionPoint(region[-1]):
            first = next(value for value in outer if isinstance(self._states[value], Rows))
            carried = [mlir.constant(0), *self._allocate(first, [type for _, type in outputs])]
            loop = stablehlo.WhileOp([value.type for value in carried], carried)
            for (value, _), buffer in zip(outputs, loop.results[1:], strict=True):
                result = _as(buffer, mlir.type_of(value))
                self._states[result], self._buffers[result] = self._states[value], buffer
                for use in uses[value]:
                    use.owner.operands[use.operand_number] = result
        test, body = (each.blocks.append(*loop.results.types) for each in loop.regions)
        with ir.InsertionPoint(test):
            less = stablehlo.ComparisonDirectionAttr.get("LT")
            stablehlo.return_([stablehlo.compare(test.arguments[0], num_rows, less)])
        (self._row, *buffers), self._local = body.arguments, {}
        with ir.InsertionPoint(body):
            inside = {value: self._bring(value) for value in outer}
            for op in region:
                body.append(op)
            for op, (fixed, attributes) in zip(ops, edits, strict=True):
                self._narrow(op, inside, fixed, attributes)
            updated = [
                stablehlo.dynamic_update_slice(buffer, _as(value, _one_row(type)), self._starts())
                for (value, type), buffer in zip(outputs, buffers, strict=True)
            ]
            stablehlo.return_([stablehlo.add(self._row, mlir.constant(1)), *updated])

    def _edits(self, op: Operation) -> tuple[dict[int, Rows], dict[str, list[int]]]:
        """The operands that have no rows but run beside some, and the attributes with sizes."""
        states = [self._states.get(value) for value in op.operands]
        beside: dict[int, State | None] = {}
        attributes = {}
        if op.name in ("stablehlo.while", "stablehlo.return"):
            results = op.results or op.parent.results
            pairs = enumerate(zip(op.operands, results, strict=False))
            beside = {i: self._states.get(b) for i, (a, b) in pairs if a.type == b.type}
        elif any(isinstance(state, Rows) for state in states) and (lane := self._analysis.lane(op)):
            rows = self._rows(op.results[0])
            beside = {index: replace(rows, axis=axis) for index, axis in lane.operand_axes.items()}
            for name in ("start_indices", "limit_indices", "slice_sizes"):
                if name in op.attributes and 0 in lane.operand_axes:
                    sizes, axis = list(op.attributes[name]), lane.operand_axes[0]
                    sizes[axis] = -(-sizes[axis] // rows.count)
                    attributes[name] = sizes
        fixed = {
            index: rows
            for index, rows in beside.items()
            if isinstance(rows, Rows) and isinstance(states[index], Fixed)
        }
        return fixed, attributes

    def _narrow(
        self,
        op: Operation,
        inside: Mapping[Value, Value],
        fixed: Mapping[int, Rows],
        attributes: Mapping[str, list[int]],
    ) -> None:
        for name, sizes in attributes.items():
            op.attributes[name] = ir.DenseI64ArrayAttr.get(sizes)
        for index, value in enumerate(list(op.operands)):
            value = inside.get(value, value)
            if rows := fixed.get(index):
                limits = rows.cut(mlir.type_of(value).shape)
                with ir.InsertionPoint(op):
                    value = stablehlo.slice(value, [0] * len(limits), limits, [1] * len(limits))
            op.operands[index] = value
        arguments = (a for region in op.regions for block in region for a in block.arguments)
        for value in (*op.results, *arguments):
            if isinstance(self._states.get(value), Rows):
                value.set_type(mlir.to_ir(self._row_type(value)))

    def _bring(self, value: Value) -> Value:
        """A value's row. One without rows is made again here if that is cheap, so that it fuses."""
        if value in self._local:
            return self._local[value]
        op, local = mlir.producer(value), value
        if isinstance(self._states.get(value), Rows):
            type = self._stored(value)
            stored = self._buffers.get(value) or _as(value, type)
            row = stablehlo.dynamic_slice(stored, self._starts(), _one_row(type).shape)
            local = _as(row, self._row_type(value))
        elif op is not None and _is_cheap(op):
            operands = [self._bring(operand) for operand in op.operands]
            copy = op.clone()
            for index, operand in enumerate(operands):
                copy.operands[index] = operand
            local = copy.result
        self._local[value] = local
        return local

    def _rows(self, value: Value) -> Rows:
        rows = self._states[value]
        assert isinstance(rows, Rows)
        return rows

    def _row_type(self, value: Value) -> TensorType:
        type = mlir.type_of(value)
        return TensorType(type.dtype, self._rows(value).cut(type.shape))

    def _stored(self, value: Value) -> TensorType:
        """Three axes, with the rows in the middle. XLA would widen a whole bf16 buffer each row."""
        rows, type = self._rows(value), mlir.type_of(value)
        after = rows.inner * math.prod(type.shape[rows.axis + 1 :])
        shape = math.prod(type.shape) // (rows.count * after), rows.count, after
        return TensorType({"bf16": "ui16", "f16": "ui16"}.get(type.dtype, type.dtype), shape)

    def _starts(self) -> list[Value]:
        return [mlir.constant(0), self._row, mlir.constant(0)]


def _lies_in(op: Operation, results: Container[Value]) -> bool:
    while op.parent.name != "func.func":
        op = op.parent
    return len(op.results) > 0 and op.results[0] in results


def _is_cheap(op: Operation) -> bool:
    is_known = op.name == "stablehlo.reshape" or lanes_of(op) is not None
    return is_known and len(op.results) == 1 and not op.regions and kind_of(op) not in _DEAR


def _one_row(stored: TensorType) -> TensorType:
    before, _, after = stored.shape
    return TensorType(stored.dtype, (before, 1, after))


def _as(value: Value, type: TensorType) -> Value:
    """The same bits."""
    value = mlir.reshape(value, type.shape)
    return (
        value if mlir.type_of(value) == type else stablehlo.bitcast_convert(mlir.to_ir(type), value)
    )
