"""Finds, for each value of a program with static shapes, which tokens it can depend on."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import CACHE_ROLES, Role
from hloserve.hlo_tools.entry import marks_by_symbol
from hloserve.hlo_tools.mlir import Operation, Value
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.rows.indices import counting_axis, evaluate
from hloserve.hlo_tools.rows.lanes import Lane, kind_of, lanes_of
from hloserve.hlo_tools.rows.states import Fixed, PlainOp, Reach, Rows, State, Whole
from hloserve.hlo_tools.scan import Scan

# A marked op or a kernel's call, with its operands that are not weights.
Known = tuple[Op, Sequence[Value]]

ACROSS = "it works across the token axis"
PAIRS = "it pairs each token with other tokens"
BY_SLOT = "it depends on a token's slot in the batch"
_WALKS = "it takes the tokens one at a time"
_DIRECTING = {Role.QUERY_START_LOC, Role.PATCH_START_LOC, Role.BLOCK_TABLES}
_DIRECTING = _DIRECTING.union(*CACHE_ROLES.values())


class RowAnalysis:
    """It is valid until the module changes. `find_kernel` describes a back end's own calls."""

    def __init__(
        self,
        module: mlir.Module,
        found: Scan,
        find_kernel: Callable[[Operation], Known | None] = lambda op: None,
    ) -> None:
        arguments = list(mlir.function(module).arguments)
        self.roles = {role: arguments[p.index] for role, p in found.roles.items()}
        self.states: dict[Value, State] = dict.fromkeys(arguments, Fixed())
        self.states |= {arguments[p.index]: Whole(Reach.DIRECTED) for p in found.kv_caches}
        for role, value in self.roles.items():
            self.states[value] = _start(role, mlir.type_of(value).shape[0])
        self.logits_output = found.main_output
        self._marks, self._find_kernel = marks_by_symbol(module), find_kernel
        self.results = self._visit(mlir.function(module).entry_block, ())

    def known(self, op: Operation) -> Known | None:
        if op.name == "func.call" and (mark := self._marks.get(mlir.attribute(op, "callee"))):
            count = len(mark.op.activations) + mark.attributes.get("num_inputs", 0)
            weights = [i for i, form in enumerate(mark.op.operands) if form.kind == "weight"]
            return mark.op, [v for i, v in enumerate(op.operands) if i not in weights][:count]
        return self._find_kernel(op)

    def lane(self, op: Operation) -> Lane | None:
        """The one that the rows of a plain op's first operand with rows run along."""
        states = (self.states[value] for value in op.operands)
        index, rows = next((i, s) for i, s in enumerate(states) if isinstance(s, Rows))
        lanes = lanes_of(op, rows.period) or ()
        return next((each for each in lanes if each.operand_axes.get(index) == rows.axis), None)

    def selects(self, op: Operation) -> bool:
        """Whether a plain op is `x[batch.logits_indices]`."""
        wanted = self.roles[Role.LOGITS_INDICES]
        rows = self.states[op.operands[0]] if op.name == "stablehlo.gather" else None
        if not isinstance(rows, Rows) or rows.role is not Role.INPUT_IDS:
            return False
        numbers = mlir.stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
        probe = np.arange(1, 1 + mlir.type_of(wanted).shape[0])
        indices = evaluate(op.operands[1], {wanted: probe})
        return (
            numbers.start_index_map == numbers.collapsed_slice_dims == [rows.axis]
            and mlir.type_of(op.operands[0]).shape[rows.axis] == rows.count
            and evaluate(op.operands[1]) is None
            and indices is not None
            and np.array_equal(indices.ravel(), probe)
        )

    def _visit(self, block: mlir.ir.Block, arguments: Sequence[State]) -> list[State]:
        self.states.update(zip(block.arguments, arguments, strict=False))
        *ops, end = (op.operation for op in block)
        for op in ops:
            if op.results:
                self.states.update(zip(op.results, self._follow(op), strict=True))
        return [self.states[value] for value in end.operands]

    def _follow(self, op: Operation) -> list[State]:
        states = [self.states[value] for value in op.operands]
        if known := self.known(op):
            return self._follow_known(op, *known)
        match kind_of(op):
            case "while":
                return self._follow_loop(op, states)
            case "case" | "if":
                branches = [self._visit(region.blocks[0], ()) for region in op.regions]
                ends = zip(*branches, strict=True)
                return [_chosen_by(op, states[0], _merge(op, each)) for each in ends]
            case "optimization_barrier":
                return states
        return [self._follow_plain(op, states)] * len(op.results)

    def _follow_plain(self, op: Operation, states: list[State]) -> State:
        if whole := _widest(op, states):
            return whole
        if self.selects(op):
            return self._selected(op)
        if op.name == "stablehlo.reshape":
            return _reshaped(op, states[0])
        rows = next((state for state in states if isinstance(state, Rows)), None)
        if rows is None:
            return _fixed(lanes_of(op) or (), states)
        if lanes_of(op) is None:
            return _whole(Reach.UNKNOWN, op, "no rule says how it treats rows")
        if lane := self.lane(op):
            return self._along(op, lane, op.operands, rows)
        is_looped = kind_of(op) == "dynamic_slice" and op.parent.name == "stablehlo.while"
        if is_looped and mlir.type_of(op.result).shape[rows.axis] == 1:
            return _whole(Reach.UNKNOWN, op, _WALKS)
        is_merged = mlir.type_of(op.operands[states.index(rows)]).shape[rows.axis] > rows.count
        if is_merged and rows.inner > 1 and kind_of(op) == "slice":
            return _whole(Reach.UNKNOWN, op, "it slices an axis that holds the tokens and more")
        return _whole(Reach.MIXED, op, ACROSS)

    def _selected(self, op: Operation) -> State:
        rows, shape = self.states[self.roles[Role.LOGITS_INDICES]], mlir.type_of(op.result).shape
        if not isinstance(rows, Rows):
            return Fixed()
        axes = (lane.result_axis for lane in lanes_of(op) or () if 1 in lane.operand_axes)
        return replace(rows, axis=next(axis for axis in axes if shape[axis] == rows.count))

    def _along(self, op: Operation, lane: Lane, operands: Sequence[Value], rows: Rows) -> State:
        """The result of an op whose operands must all have these rows on this lane, or none."""
        for index, value in enumerate(operands):
            state, axis = self.states[value], lane.operand_axes.get(index)
            if isinstance(state, Rows):
                if axis is None or state != replace(rows, axis=axis):
                    return _whole(Reach.MIXED, op, PAIRS)
            elif isinstance(state, Fixed) and axis is not None:
                is_pairing = _joins_indices(op) and counting_axis(value) == axis
                if axis not in state.flat_axes and not is_pairing:
                    return _whole(Reach.MIXED, op, BY_SLOT)
        return replace(rows, axis=lane.result_axis)

    def _follow_known(self, op: Operation, kind: Op, operands: Sequence[Value]) -> list[State]:
        forms = kind.activations  # a kernel may take more, all with rows
        roles = {i: Role(form.name) for i, form in enumerate(forms) if form.name in set(Role)}
        by_row = [
            value
            for i, value in enumerate(operands)
            if i >= len(forms) or (forms[i].has_rows and i not in roles)
        ]
        states = [self.states[value] for value in by_row]
        others = [self.states[value] for value in Counter(op.operands) - Counter(operands)]
        result = _widest(op, states + others)
        if result is None and any(isinstance(state, Rows) for state in others):
            result = _whole(Reach.MIXED, op, PAIRS)
        rows = next((state for state in states if isinstance(state, Rows)), None)
        lane = Lane(0, dict.fromkeys(range(len(by_row)), 0))
        state = result or (self._along(op, lane, by_row, rows) if rows else _fixed([lane], states))
        if not roles:
            return [state]
        is_selection, tokens = kind.selects, self.states[self.roles[Role.INPUT_IDS]]
        directions = [operands[index] for index in roles]
        strangers = [
            role for index, role in roles.items() if not self._plays(operands[index], role)
        ]
        is_of_patches = self._plays(directions[0], Role.PATCH_START_LOC)
        if isinstance(state, Whole):
            pass
        elif is_of_patches and isinstance(state, Rows) and by_row[0].type.shape[0] == state.period:
            pass  # each token has several rows
        elif strangers:
            changed = _widest(op, [self.states[value] for value in directions])
            is_directed = changed is not None and changed.reach is Reach.DIRECTED
            reach = Reach.MIXED if is_selection and not is_directed else Reach.UNKNOWN
            state = _whole(reach, op, f"it is not directed by the batch's own {strangers[0]}")
        elif isinstance(state, Rows) and (
            state != tokens or by_row[0].type.shape[0] != state.count
        ):
            state = _whole(Reach.MIXED, op, "its rows are not the batch's tokens")
        else:
            state = self.states[directions[0]] if is_selection else tokens
        if kind.pool is None:
            return [state]
        is_mixed = isinstance(state, Whole) and state.reach is Reach.MIXED
        return [state, state if is_mixed else Whole(Reach.DIRECTED)]

    def _plays(self, value: Value, role: Role) -> bool:
        others = [Role.WINDOW_BLOCK_TABLES] if role is Role.BLOCK_TABLES else []
        return any(value == self.roles[each] for each in (role, *others) if each in self.roles)

    def _follow_loop(self, op: Operation, carried: list[State]) -> list[State]:
        test, body = (region.blocks[0] for region in op.regions)
        while True:
            (goes_on,), ends = self._visit(test, carried), self._visit(body, carried)
            for index, value in enumerate(list(body)[-1].operands):
                end, writer = ends[index], mlir.producer(value)
                is_stored = writer is not None and kind_of(writer) == "dynamic_update_slice"
                if (
                    isinstance(end, Whole)
                    and end.cause
                    and end.cause.reason == _WALKS
                    and not is_stored
                ):
                    ends[index] = _whole(Reach.MIXED, op, "it carries a value from token to token")
            merged = [_merge(op, pair) for pair in zip(carried, ends, strict=True)]
            if merged == carried:
                return [_chosen_by(op, goes_on, state) for state in carried]
            carried = merged


def describe(op: Operation, reason: str) -> PlainOp:
    name = mlir.attribute(op, "callee") or ""
    marked = name.split(".")[1] if name.startswith("hloserve.") else None
    return PlainOp(marked or kind_of(op), mlir.source_line(op), reason)


def _start(role: Role, count: int) -> State:
    if role in _DIRECTING:
        return Whole(Reach.DIRECTED)
    if role in (Role.SEQ_LENS, Role.REQUEST_DISTRIBUTION):
        return Whole(Reach.MIXED, PlainOp("", None, f"it reads every request's {role}"))
    rows = Role.LOGITS_INDICES if role is Role.LOGITS_INDICES else Role.INPUT_IDS
    return Rows(rows, count) if count > 1 else Fixed(frozenset([0]))  # one row cannot mix


def _whole(reach: Reach, op: Operation, reason: str) -> Whole:
    return Whole(reach, describe(op, reason))


def _widest(op: Operation, states: Sequence[State]) -> Whole | None:
    """What an op inherits. The first to read a parameter of the batch becomes the cause."""
    wholes = (state for state in states if isinstance(state, Whole))
    widest = max(wholes, key=lambda state: state.reach, default=None)
    if widest is None or (widest.cause and widest.cause.op):
        return widest
    own = "it does its own attention: it reads query_start_loc, block_tables or a KV pool"
    return _whole(widest.reach, op, widest.cause.reason if widest.cause else own)


def _fixed(lanes: Sequence[Lane], states: Sequence[State]) -> Fixed:
    def is_flat(index: int, axis: int) -> bool:
        return axis in getattr(states[index], "flat_axes", ())

    flat = (lane for lane in lanes if all(is_flat(*each) for each in lane.operand_axes.items()))
    return Fixed(frozenset(lane.result_axis for lane in flat))


def _reshaped(op: Operation, state: State) -> State:
    def spans(value: Value) -> list[tuple[int, int]]:
        """Each axis's stride, and that of the axis before it."""
        shape = mlir.type_of(value).shape
        return [(math.prod(shape[a + 1 :]), math.prod(shape[a:])) for a in range(len(shape))]

    old, new = spans(op.operands[0]), list(enumerate(spans(op.result)))
    if isinstance(state, Fixed):
        varying = [span for axis, span in enumerate(old) if axis not in state.flat_axes]
        return Fixed(
            frozenset(
                axis
                for axis, (low, high) in new
                if all(a == b or a % high == 0 or low % b == 0 for a, b in varying)
            )
        )
    assert isinstance(state, Rows)
    stride = state.inner * old[state.axis][0]
    for axis, (low, high) in new:
        if stride % low == 0 and high % (stride * state.count) == 0:
            return replace(state, axis=axis, inner=stride // low)
    return _whole(Reach.MIXED, op, "it cuts the token axis into pieces")


def _merge(op: Operation, states: Sequence[State]) -> State:
    """What is known of a value that may be any of these."""
    if wholes := [state for state in states if isinstance(state, Whole)]:
        return max(wholes, key=lambda state: state.reach)
    flat = [state.flat_axes for state in states if isinstance(state, Fixed)]
    rows = {state for state in states if isinstance(state, Rows)}
    if not rows:
        return Fixed(frozenset.intersection(*flat))
    first, *others = rows
    if others or not all(first.axis in axes for axes in flat):
        return _whole(Reach.MIXED, op, PAIRS if others else BY_SLOT)
    return first


def _chosen_by(op: Operation, condition: State, state: State) -> State:
    """A condition is one value for the whole batch."""
    return _merge(op, [condition, state]) if isinstance(condition, Whole) else state


def _joins_indices(op: Operation) -> bool:
    return op.name == "stablehlo.concatenate" and any(
        kind_of(use.owner.operation) in ("gather", "scatter") and use.operand_number == 1
        for use in op.result.uses
    )
