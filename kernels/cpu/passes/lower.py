"""Replaces marked ops with kernel calls."""

from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BLOCK_SIZE_MULTIPLE
from hloserve.hlo_tools.entry import has_private_pool, marked_calls
from hloserve.hlo_tools.mlir import Operation
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.kernels.cpu.passes.calls import emit
from hloserve.kernels.cpu.passes.recipes import Part, Tracer, matrix


def lower_to_kernels(module: mlir.Module) -> Outcome:
    outcome, tracer = Outcome(), Tracer(module)
    for op, mark in list(marked_calls(module)):
        forms = list(zip(op.operands, mark.op.operands, strict=False))
        parts = [tracer.part(value) for value, form in forms if form.kind == "weight"]
        if reason := _obstacle(op, mark, parts):
            outcome.left[f"{mark.op}: {reason}"] += 1
            continue
        operands = [value for value, form in forms if form.kind != "weight"]
        types = [mlir.type_of(result) for result in op.results]
        settings = {**mark.attributes, **_weight_settings(mark.op, list(filter(None, parts)))}
        mlir.replace(op, emit(op, mark.op, operands, types, settings).op.results)
        outcome.changes[f"{mark.op} kernels"] += 1
        outcome.kernels.add(mark.op)
    return outcome


def _obstacle(op: Operation, mark: Mark, parts: list[Part | None]) -> str | None:
    if not all(parts):
        return "its weight is computed in the step; pass it as a parameter"
    if mark.op is Op.PAGED_ATTENTION:
        if mlir.type_of(op.operands[3]).shape[1] % BLOCK_SIZE_MULTIPLE:
            return f"its block size is not a multiple of {BLOCK_SIZE_MULTIPLE}"
        if not has_private_pool(op):  # the kernel orders a block's bytes in its own way
            return "other ops use its pool"
    return None


def _weight_settings(op: Op, parts: list[Part]) -> dict[str, Any]:
    if op is Op.EXPERTS:
        return {"experts": matrix(parts), "expert_width": parts[0]["shape"][1]}
    names = ("norm",) if op is Op.RMS_NORM else ("matrix", "bias")
    return {name: matrix([part]) for name, part in zip(names, parts, strict=False)}
