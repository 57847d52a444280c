"""Makes a step compute only its real rows, each in the same way whatever the batch."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import OP_ATTRIBUTE, Role
from hloserve.hlo_tools.entry import read_signature
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.ops import Mark
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.rows.analysis import Known, RowAnalysis, describe
from hloserve.hlo_tools.rows.lanes import kind_of
from hloserve.hlo_tools.rows.loops import RowLoops, find_regions
from hloserve.hlo_tools.rows.states import Fixed, PlainOp, Region, RowPlan, Rows, Whole
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.library import Library
from hloserve.kernels.cpu.passes.calls import as_call, calls

# A loop reads a matmul's weight once a row, which pays only while it stays in the cache.
MAX_LOOPED_WEIGHTS = 1 << 18
_BYSTANDER = "it is row-wise, but other ops read its padding"


def compile_rows(module: mlir.Module, library: Library) -> Outcome:
    outcome, found = Outcome(), scan(read_signature(module))
    if found.violations:
        return outcome
    if inlined := mlir.inline(module, keeps=_joins_rows):
        outcome.changes["marked ops with no kernel, as plain ops"] = inlined
    analysis = RowAnalysis(module, found, _kernel)
    if plain_ops := _plain_ops(module, analysis):
        outcome.rows = RowPlan(plain_ops=plain_ops)
        outcome.left["plain ops on the whole batch"] = len(plain_ops)
        return outcome

    regions = find_regions(module, analysis)
    outcome.rows = RowPlan(regions=list(map(_summary, regions)))
    counts = _RealRows(module, analysis)
    for call in calls(module):
        rows = analysis.states[call.op.results[0]]
        if isinstance(rows, Rows) and call.op.results[0].type.shape[0] == rows.period:
            call.op.operands[0] = counts.ends(rows.role, rows.inner)
            outcome.changes["kernel calls that skip padding"] += 1
    loops = RowLoops(analysis, partial(_uninitialized, library.target("uninitialized")))
    for number, region in enumerate(regions):
        states = (analysis.states[value] for value in region[0].results)
        loops.build(region, counts.number(next(s.role for s in states if isinstance(s, Rows))))
        outcome.changes["regions of plain ops compiled for one row"] = number + 1
    return outcome


class _RealRows:
    """How many rows are real, worked out once at the start of the step."""

    def __init__(self, module: mlir.Module, analysis: RowAnalysis) -> None:
        self._functions, self._roles = mlir.Functions(module, "cpu"), analysis.roles
        with ir.InsertionPoint.at_block_begin(mlir.function(module).entry_block):
            self._start = mlir.constant(0).owner  # unlike any other op, it will not move
        self._made: dict[tuple[Role, int], Value] = {}

    def ends(self, role: Role, inner: int) -> Value:
        """A vector whose last element is their number, times `inner`."""
        if (role, inner) == (Role.INPUT_IDS, 1):
            return self._roles[Role.QUERY_START_LOC]
        with ir.InsertionPoint(self._start):
            return mlir.reshape(self.number(role, inner), [1])

    def number(self, role: Role, inner: int = 1) -> Value:
        if (role, inner) not in self._made:
            of_tokens = role is Role.INPUT_IDS
            source = self._roles[Role.QUERY_START_LOC if of_tokens else role]
            with ir.InsertionPoint(self._start):
                count = partial(_count_tokens if of_tokens else _count_logits, inner)
                self._made[role, inner] = self._functions.call("rows", count, [source]).result
        return self._made[role, inner]


def _count_tokens(inner: int, query_start_loc: Array) -> Array:
    return inner * query_start_loc[-1]


def _count_logits(inner: int, indices: Array) -> Array:
    """Real indices ascend, so zeros after the first are padding."""
    return inner * (1 + jnp.count_nonzero(indices[1:]))


def _joins_rows(function: Operation) -> bool:
    op = Mark.from_json(text).op if (text := mlir.attribute(function, OP_ATTRIBUTE)) else None
    return op is not None and (op.pool is not None or op.needs_whole_requests)


def _is_sequential(known: Known | None) -> bool:
    """The reference of such an op walks the real tokens with code that knows no step shape."""
    return known is not None and known[0].has_state


def _kernel(op: Operation) -> Known | None:
    call = as_call(op)
    return (call.kernel, call.operands) if call else None


def _plain_ops(module: mlir.Module, analysis: RowAnalysis) -> list[PlainOp]:
    """Empty if padding can be skipped. Otherwise all of them, with the causes first."""
    causes, others, seen = [], [], set()
    for op in mlir.body(module)[:-1]:
        states = [analysis.states[value] for value in op.results]
        known = analysis.known(op)
        whole = next((s for s in (states[:1] if known else states) if isinstance(s, Whole)), None)
        if whole and whole.cause and whole.cause not in seen:
            seen.add(whole.cause)
            causes.append(whole.cause)
        elif (
            as_call(op)
            or _is_sequential(known)
            or all(isinstance(state, Fixed) for state in states)
        ):
            continue
        elif whole:
            others.append(describe(op, "it follows an op that needs the whole batch"))
        elif reason := _obstacle(op, analysis):
            causes.append(describe(op, reason))
        else:
            others.append(describe(op, _BYSTANDER))
    logits = analysis.results[analysis.logits_output]
    if not causes and isinstance(logits, Rows) and logits.role is Role.INPUT_IDS:
        causes.append(PlainOp("return", None, "its logits are not chosen by logits_indices"))
    return causes and causes + others


def _obstacle(top: Operation, analysis: RowAnalysis) -> str | None:
    """Why a row-wise op cannot go into a loop."""
    if any(isinstance(analysis.states[v], Fixed) and mlir.users(v) for v in top.results):
        return "it also computes a value that has no rows"
    for op in mlir.nested(top):
        weights = [v for v in op.operands if isinstance(analysis.states.get(v), Fixed)]
        is_heavy = kind_of(op) in ("dot", "dot_general", "convolution") and any(
            math.prod(mlir.type_of(value).shape) > MAX_LOOPED_WEIGHTS for value in weights
        )
        if op != top and (is_heavy or op.name == "func.call"):
            return "it holds attention or a large matmul; unroll it if it loops over layers"
        if op.name == "func.call":
            return "it has no kernel"
        if is_heavy:
            return "its large weight gets no kernel; pass it as a parameter, as it is used"
    return None


def _summary(region: Sequence[Operation]) -> Region:
    sources = dict.fromkeys(filter(None, map(mlir.source_line, region)))
    return Region(dict(Counter(map(kind_of, region))), list(sources))


def _uninitialized(target: str, after: Value, types: Sequence[TensorType]) -> Sequence[Value]:
    """XLA would fill a loop's buffers with zeros, padding and all."""
    return stablehlo.CustomCallOp(
        list(map(mlir.to_ir, types)),
        [after],
        target,
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
    ).results
