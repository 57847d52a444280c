"""Passes that merge neighbouring kernel calls. None changes a bit of any result."""

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Value
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.passes.calls import Call, as_call, calls, emit
from hloserve.kernels.cpu.passes.recipes import format_of, matrix


def fuse_gating(module: mlir.Module) -> Outcome:
    """act(x @ gate) * (x @ up) becomes one matmul."""
    outcome = Outcome()
    for call in calls(module, Op.GATED_ACTIVATION):
        if sources := _sibling_linears(call.operands):
            type = mlir.type_of(call.op.result)
            merged = _merge(sources, call, type, call.settings["activation"])
            mlir.replace(call.op, [merged])
            outcome.changes["gate, up and activation in one matmul"] += 1
    return outcome


def fuse_rotary(module: mlir.Module) -> Outcome:
    """Attention takes over the norms and the rotation of its queries and keys."""
    outcome = Outcome()
    for call in calls(module, Op.PAGED_ATTENTION):
        q, k, *rest = call.operands
        turn_q, turn_k = _only_feeds(q, Op.ROTARY), _only_feeds(k, Op.ROTARY)
        if not (turn_q and turn_k and turn_q.operands[1] == turn_k.operands[1]):
            continue
        (q, table), k = turn_q.operands, turn_k.operands[0]
        norm_q, norm_k, norms = _only_feeds(q, Op.RMS_NORM), _only_feeds(k, Op.RMS_NORM), {}
        if norm_q and norm_k and norm_q.settings["epsilon"] == norm_k.settings["epsilon"]:
            (q,), (k,) = norm_q.operands, norm_k.operands
            norms = {"q_norm": norm_q.settings["norm"], "k_norm": norm_k.settings["norm"]}
            norms["epsilon"] = norm_q.settings["epsilon"]
        call.update([q, k, *rest, table], **norms)
        outcome.changes["rotary and head norms inside attention"] += 1
    return outcome


def fuse_qkv(module: mlir.Module) -> Outcome:
    """The three projections become one matmul, whose result attention reads in place."""
    outcome = Outcome()
    for call in calls(module, Op.PAGED_ATTENTION, Op.SELF_ATTENTION):
        if sources := _sibling_linears([_before_reshapes(value) for value in call.operands[:3]]):
            (rows, q), (_, k), (_, v) = (mlir.type_of(s.op.result).shape for s in sources)
            if rows != mlir.type_of(call.op.results[0]).shape[0]:
                continue
            merged = _merge(sources, call, TensorType("f32", (rows, q + k + v)), None)
            call.update([merged] * 3 + call.operands[3:], k_offset=q, v_offset=q + k)
            outcome.changes["q, k and v in one matmul"] += 1
    return outcome


def fold_activations(module: mlir.Module) -> Outcome:
    """A matmul applies an activation that has no gate as it writes its result."""
    outcome = Outcome()
    for call in calls(module, Op.ACTIVATE):
        source = _only_feeds(call.operands[0], Op.LINEAR)
        if source and not (source.settings["activation"] or source.settings["ungated"]):
            mlir.replace(call.op, source.update(ungated=call.settings["activation"]).op.results)
            outcome.changes["activations inside the matmul before"] += 1
    return outcome


def fold_slices(module: mlir.Module) -> Outcome:
    """The delta rule reads its queries, keys and values where they lie in wider rows."""
    outcome = Outcome()
    for call in calls(module, Op.GATED_DELTA):
        operands, offsets = call.operands, {}
        for index, name in enumerate(("q_offset", "k_offset", "v_offset")):
            op, rows = (
                mlir.producer(_before_reshapes(operands[index])),
                operands[index].type.shape[0],
            )
            if op and op.name == "stablehlo.slice" and list(op.attributes["strides"]) == [1, 1]:
                (whole,) = op.operands
                if whole.type.shape[0] == op.result.type.shape[0] == rows:
                    operands[index], offsets[name] = whole, list(op.attributes["start_indices"])[1]
        if offsets:
            call.update(operands, **offsets)
            outcome.changes["slices read in place"] += len(offsets)
    return outcome


def fold_norms(module: mlir.Module) -> Outcome:
    """A matmul normalises its rows as it copies them in."""
    outcome = Outcome()
    for call in calls(module, Op.LINEAR):
        if norm := _only_feeds(call.operands[0], Op.RMS_NORM):
            call.update([*norm.operands, *call.operands[1:]], **norm.settings)
            outcome.changes["norms inside the next matmul"] += 1
    return outcome


def fold_residuals(module: mlir.Module) -> Outcome:
    """A matmul or a norm adds the residual stream as it writes its result."""
    outcome = Outcome()
    for op in mlir.body(module):
        if op.name != "stablehlo.add":
            continue
        for product, residual in (list(op.operands)[::-1], list(op.operands)):
            call = _only_feeds(product, Op.LINEAR, Op.RMS_NORM)
            if call and not call.has_residual:
                call.op.move_before(op)
                mlir.replace(op, call.update([*call.operands, residual]).op.results)
                outcome.changes["residual additions inside the kernel before"] += 1
                break
    return outcome


def _only_feeds(value: Value, *kernels: Op) -> Call | None:
    """The call that makes `value`, if it is of such a kind and nothing else needs its result."""
    return as_call(mlir.producer(value), *kernels) if len(mlir.users(value)) == 1 else None


def _before_reshapes(value: Value) -> Value:
    while (op := mlir.producer(value)) and op.name == "stablehlo.reshape":
        if len(mlir.users(value)) > 1:
            break
        value = op.operands[0]
    return value


def _sibling_linears(values: list[Value]) -> list[Call]:
    """The bare linears of one input and one format that make `values`, or none."""
    found = [call for value in values if (call := _only_feeds(value, Op.LINEAR))]
    kinds = {
        (call.operands[0], call.settings["bias"] is None, format_of(call.settings["matrix"]))
        for call in found
    }
    is_bare = all(call.settings["activation"] is None for call in found)
    return found if len(found) == len(values) and len(kinds) == 1 and is_bare else []


def _merge(sources: list[Call], before: Call, type: TensorType, activation: str | None) -> Value:
    def joined(name: str) -> dict[str, object] | None:
        if sources[0].settings[name] is None:
            return None
        parts = [part for source in sources for part in source.settings[name]["parts"]]
        return matrix(parts, gated=activation is not None)

    settings: dict[str, object] = {name: joined(name) for name in ("matrix", "bias")}
    settings["activation"] = activation
    if any(source.settings["terms"] for source in sources):
        settings["terms"] = [term for s in sources for term in s.settings["terms"] or [None]]
    operands = max((source.operands for source in sources), key=len)
    return emit(before.op, Op.LINEAR, operands, [type], settings).op.result
