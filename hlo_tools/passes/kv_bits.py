"""Keeps a plain update of a bf16 KV buffer from converting the whole pool on every step.

XLA's CPU back end widens the operands of bf16 ops, even of those that only move data. So the pool
becomes 16-bit integers, and only the rows that are written or read change type.
"""

from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import parameters_by_value
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import TensorType

_READS = {f"stablehlo.{name}" for name in ("gather", "slice", "dynamic_slice", "reshape")}


def store_kv_as_bits(module: mlir.Module) -> Outcome:
    outcome = Outcome()
    entry = mlir.function(module)
    end = mlir.body(module)[-1]
    for pool, parameter in parameters_by_value(module).items():
        if parameter.aliased_output is None or parameter.type.dtype != "bf16":
            continue
        if not _comes_from(end.operands[parameter.aliased_output], pool):
            outcome.left[
                "bf16 KV buffers not updated by a top-level `.at[].set` or update slice"
            ] += 1
            continue
        _retype(pool)
        outcome.changes["bf16 KV buffers kept as integers"] += 1
    mlir.update_signature(entry, mlir.parameter_attributes(entry))
    return outcome


def _update_operand(op: Operation) -> int | None:
    """Which operand the op writes over its first, if that is all it does."""
    if op.name == "stablehlo.dynamic_update_slice":
        return 1
    if op.name == "stablehlo.scatter" and len(op.results) == 1:
        block = op.regions[0].blocks[0]
        if len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]:
            return 2
    return None


def _comes_from(value: Value, pool: Value) -> bool:
    while (op := mlir.producer(value)) and (op.name == "stablehlo.reshape" or _update_operand(op)):
        value = op.operands[0]
    return value == pool


def _with_dtype(value: Value, dtype: str) -> Any:
    return mlir.to_ir(TensorType(dtype, mlir.type_of(value).dims))


def _retype(first: Value) -> None:
    pending = [first]
    while pending:
        value = pending.pop()
        value.set_type(_with_dtype(value, "ui16"))
        for op, position in [(use.owner.operation, use.operand_number) for use in value.uses]:
            update = _update_operand(op)
            with ir.InsertionPoint(op):
                if position == 0 and update:
                    rows = op.operands[update]
                    op.operands[update] = stablehlo.bitcast_convert(_with_dtype(rows, "ui16"), rows)
                    for region in op.regions:
                        for argument in region.blocks[0].arguments:
                            argument.set_type(_with_dtype(argument, "ui16"))
                    pending.append(op.result)
                elif position == 0 and op.name in _READS:
                    pending.append(op.result)
                elif op.name != "func.return":
                    op.operands[position] = stablehlo.bitcast_convert(
                        _with_dtype(value, "bf16"), value
                    )
