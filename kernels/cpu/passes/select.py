"""Keeps the last layer from computing rows that give no logits."""

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.passes.calls import Call, as_call, calls, emit

_BY_ROW = (Op.LINEAR, Op.EXPERTS, Op.RMS_NORM, Op.GATED_ACTIVATION, Op.LAYER_NORM)


def select_early(module: mlir.Module) -> Outcome:
    """Moves `select_rows` above the ops that feed nothing else, up to the last attention."""
    outcome = Outcome()
    for select in [c for c in calls(module) if c.kernel.selects and not c.settings.get("mean")]:
        if any(map(mlir.producer, select.operands[1:])) or not (tail := _tail(module, select.op)):
            continue
        narrow = {op.results[0]: op.results[0] for op in tail}
        for op in tail:
            _narrow(op, select, narrow)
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


def _narrow(op: Operation, select: Call, narrow: dict[Value, Value]) -> None:
    """Retypes an op for the chosen rows. `narrow` has each value's form with only those."""
    is_call, directions = as_call(op) is not None, select.operands[1:]
    indices = directions[0]
    for at, operand in enumerate(list(op.operands)):
        if is_call and at == 0:  # its count of rows
            with ir.InsertionPoint(op):
                op.operands[0] = mlir.constant(mlir.type_of(indices).shape)
            continue
        if operand not in narrow:
            types = [_narrowed(operand, indices)]
            chosen = emit(op, select.kernel, [operand, *directions], types, select.settings)
            narrow[operand] = chosen.op.result
        op.operands[at] = narrow[operand]
    op.results[0].set_type(mlir.to_ir(_narrowed(op.results[0], indices)))


def _narrowed(value: Value, indices: Value) -> TensorType:
    type = mlir.type_of(value)
    return TensorType(type.dtype, (*mlir.type_of(indices).shape, *type.shape[1:]))
