"""Replaces marked ops with kernel calls."""

import math
from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BLOCK_SIZE_MULTIPLE
from hloserve.hlo_tools.entry import marked_calls, private_pools
from hloserve.hlo_tools.mlir import Operation, Value
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.kernels.cpu.passes.calls import as_call, emit
from hloserve.kernels.cpu.passes.recipes import Part, Tracer, matrix, plus, reshaped, zeros

STATE_COLUMNS = 32  # as in native/state.cc


def lower_to_kernels(module: mlir.Module) -> Outcome:
    outcome, tracer, private = Outcome(), Tracer(module), private_pools(module)
    for op, mark in list(marked_calls(module)):
        if mark.op is Op.RECURRENT:
            continue
        forms = list(zip(op.operands, mark.op.operands, strict=False))
        parts = [
            tracer.stored(value, kind) if (kind := mark.format_of(i)) else tracer.part(value)
            for i, (value, form) in enumerate(forms)
            if form.kind == "weight"
        ]
        if reason := _obstacle(op, mark, parts, private):
            outcome.left[f"{mark.op}: {reason}"] += 1
            continue
        if mark.op is Op.LOW_RANK:
            _join_linear(op, *filter(None, parts))
            outcome.changes["adapters inside their matmul"] += 1
            continue
        operands = [value for value, form in forms if form.kind != "weight"]
        types = [mlir.type_of(result) for result in op.results]
        settings = _settings(op, mark, list(filter(None, parts)))
        mlir.replace(op, emit(op, mark.op, operands, types, settings).op.results)
        outcome.changes[f"{mark.op} kernels"] += 1
        outcome.kernels.add(mark.op)
    return outcome


def _join_linear(op: Operation, down: Part, up: Part) -> None:
    """A linear's `terms` has one item for each part of its matrix, or None for a part with none."""
    y, x, ids, ends, *_ = op.operands
    linear = as_call(mlir.producer(y))
    assert linear is not None
    term = {"ends": mlir.integers(mlir.producer(ends)).tolist(), "down": down, "up": up}
    mlir.replace(op, linear.update([x, ids], terms=[term]).op.results)


def _obstacle(
    op: Operation, mark: Mark, parts: list[Part | None], private: set[Value]
) -> str | None:
    if not all(parts):
        return "its weight is computed in the step; pass it as a parameter"
    if mark.op is Op.LOW_RANK and not as_call(mlir.producer(op.operands[0]), Op.LINEAR):
        return "its linear has no kernel"
    if mark.op.pool is None:
        return None
    shape = mlir.type_of(op.operands[mark.op.pool]).shape
    if mark.op is Op.GATED_DELTA:
        if shape[-1] % STATE_COLUMNS:
            return f"its values' size is not a multiple of {STATE_COLUMNS}"
    elif not mark.op.has_state and shape[1] % BLOCK_SIZE_MULTIPLE:
        return f"its block size is not a multiple of {BLOCK_SIZE_MULTIPLE}"
    # The kernel orders a block's bytes in its own way.
    return None if op.results[1] in private else "other ops use its pool"


def _settings(op: Operation, mark: Mark, parts: list[Part]) -> dict[str, Any]:
    settings = dict(mark.attributes)
    match mark.op:
        case Op.EXPERTS | Op.ROUTED_EXPERTS:
            count, width, _ = parts[0]["shape"]
            stacks = {"experts": parts[:3], "biases": parts[3:5], "down_biases": parts[5:]}
            settings |= {name: matrix(stack) for name, stack in stacks.items() if stack}
            settings["apart"] = parts[0].get("format") != parts[1].get("format")
            return settings | {"num_experts": count, "expert_width": width}
        case Op.GATED_DELTA:
            return settings | {"key_heads": mlir.type_of(op.operands[0]).shape[1]}
        case Op.SELF_ATTENTION:
            return settings | {"kv_heads": mlir.type_of(op.operands[1]).shape[1]}
        case Op.RMS_NORM:
            offset = settings.pop("offset", 0) if parts else 1
            (weight,) = parts or [zeros(mlir.type_of(op.result).shape[-1])]
            return settings | {"norm": matrix([plus(weight, offset)])}
    names = {Op.PAGED_ATTENTION: ["sinks"], Op.HEAD_LINEAR: ["heads"]}
    names[Op.LAYER_NORM] = ["norm", "bias"]
    if mark.op is Op.CAUSAL_CONVOLUTION:
        names[mark.op], parts[0] = (
            ["taps", "bias"],
            reshaped(parts[0], [math.prod(parts[0]["shape"])]),
        )
    pairs = zip(names.get(mark.op, ["matrix", "bias"]), parts, strict=False)
    return settings | {name: matrix([part]) for name, part in pairs}
