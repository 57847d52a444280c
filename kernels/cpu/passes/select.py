"""Keeps the last layer from computing rows that give no logits."""

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.passes.calls import as_call, calls, emit

_BY_ROW = (Op.LINEAR, Op.EXPERTS, Op.RMS_NORM, Op.GATED_ACTIVATION)


def select_early(module: mlir.Module) -> Outcome:
    """Moves `select_rows` above the ops that feed nothing else, up to the last attention."""
    outcome = Outcome()
    for select in list(calls(module, Op.SELECT_ROWS)):
        indices = select.operands[1]
        if mlir.producer(indices) or not (tail := _tail(module, select.op)):
            continue
        inside = {op.results[0] for op in tail}
        selected: dict[Value, Value] = {}
        for op in tail:
            for at, operand in list(enumerate(op.operands))[bool(as_call(op)) :]:
                if operand not in inside and operand not in selected:
                    type = _narrowed(operand, indices)
                    selected[operand] = emit(
                        op, select.kernel, [operand, indices], [type], {}
                    ).op.result
                op.operands[at] = selected.get(operand, operand)
            op.results[0].set_type(mlir.to_ir(_narrowed(op.results[0], indices)))
            if as_call(op):
                with ir.InsertionPoint(op):
                    op.operands[0] = mlir.constant(mlir.type_of(indices).shape)
        mlir.replace(select.op, select.operands[:1])
        outcome.changes["ops that compute only the rows with logits"] += len(tail)
    return outcome


def _tail(module: mlir.Module, select: Operation) -> list[Operation]:
    found = [select]
    for op in reversed(mlir.body(module)):
        call = as_call(op)
        if call.kernel in _BY_ROW if call else op.name == "stablehlo.add":
            users = mlir.users(op.results[0])
            if users and all(user in found for user in users):
                found.append(op)
    return found[:0:-1]


def _narrowed(value: Value, indices: Value) -> TensorType:
    return TensorType("f32", (*mlir.type_of(indices).shape, *mlir.type_of(value).shape[1:]))
