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
        narrow = {op.results[0]: op.results[0] for op in tail}
        for op in tail:
            _narrow(op, indices, narrow)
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


def _narrow(op: Operation, indices: Value, narrow: dict[Value, Value]) -> None:
    """Retypes an op for the chosen rows. `narrow` has each value's form with only those."""
    is_call = as_call(op) is not None
    for at, operand in enumerate(list(op.operands)):
        if is_call and at == 0:  # its count of rows
            with ir.InsertionPoint(op):
                op.operands[0] = mlir.constant(mlir.type_of(indices).shape)
            continue
        if operand not in narrow:
            types = [_narrowed(operand, indices)]
            narrow[operand] = emit(op, Op.SELECT_ROWS, [operand, indices], types, {}).op.result
        op.operands[at] = narrow[operand]
    op.results[0].set_type(mlir.to_ir(_narrowed(op.results[0], indices)))


def _narrowed(value: Value, indices: Value) -> TensorType:
    return TensorType("f32", (*mlir.type_of(indices).shape, *mlir.type_of(value).shape[1:]))
