"""Refuses steps that would give wrong answers."""

import linecache

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.entry import marked_calls, read_signature
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.rows.analysis import BY_SLOT, RowAnalysis, describe
from hloserve.hlo_tools.rows.indices import evaluate
from hloserve.hlo_tools.rows.states import Fixed, PlainOp, Reach, Whole
from hloserve.hlo_tools.scan import scan

_INSTEAD = (
    "Tokens may meet only in ops.paged_attention and ops.recurrent; choose rows with "
    "ops.select_rows, and route them with ops.experts"
)


def refuse_mixing(module: mlir.Module, quotes_source: bool = False) -> Outcome:
    """A pass that changes nothing. Only a step that was just traced may have its source quoted."""
    found = scan(read_signature(module))
    whole = [mark.op for _, mark in marked_calls(module) if mark.op.needs_whole_requests]
    if whole and found.kv_caches:
        raise HloserveError(
            f"ops.{whole[0]} needs each request whole, but a step with caches gets it in parts; "
            "use ops.paged_attention and ops.select_rows, or export an encoder with no kv_shapes"
        )
    if found.violations or 1 in (found.sizes["R"], found.sizes["T"]):  # a step has one request
        return Outcome()
    for state in RowAnalysis(module, found).results:
        if isinstance(state, Whole) and state.reach is Reach.MIXED and state.cause:
            instead = "Use batch.input_positions" if state.cause.reason == BY_SLOT else _INSTEAD
            raise HloserveError(
                "the step lets one request change another's answer, in "
                f"{_place(state.cause, quotes_source)}: {state.cause.reason}, and a step holds the "
                f"tokens of many requests. {instead}"
            )
    return Outcome()


def refuse_short_tables(module: mlir.Module, max_model_len: int) -> None:
    """Past its end, a lookup gives the last row, or NaN."""
    analysis = RowAnalysis(module, scan(read_signature(module)))
    positions = analysis.roles[Role.INPUT_POSITIONS]
    last = {positions: np.full(mlir.type_of(positions).shape, max_model_len - 1)}
    for op in mlir.body(module):
        if op.name == "stablehlo.gather":
            numbers = mlir.stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
            axis = numbers.start_index_map[0] if len(numbers.start_index_map) == 1 else None
        else:
            axis = 0 if (known := analysis.known(op)) and known[0] is Op.EMBEDDING else None
        if axis is None or not isinstance(analysis.states[op.operands[0]], Fixed):
            continue
        size, reached = mlir.type_of(op.operands[0]).shape[axis], evaluate(op.operands[1], last)
        if reached is not None and evaluate(op.operands[1]) is None and reached.max() >= size:
            raise HloserveError(
                f"max_model_len is {max_model_len:,}, so positions reach row {reached.max():,} of "
                f"a table that has {size:,}, in {_place(describe(op, ''), True)}; lower "
                "max_model_len, or lengthen the table"
            )


def _place(cause: PlainOp, quotes_source: bool) -> str:
    if cause.source is None:
        return f"the op {cause.op}"
    file, _, number = cause.source.rpartition(":")
    text = linecache.getline(file, int(number)).strip() if quotes_source else ""
    return f"the op {cause.op} at {cause.source}" + (f" (`{text}`)" if text else "")
