"""Adds LoRA adapters to the marked linears of a program, with a choice for each token."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.adapters import Adapter
from hloserve.hlo_tools.contract import OP_ATTRIBUTE, Role
from hloserve.hlo_tools.entry import (
    marked_calls,
    parameters_by_value,
    read_signature,
    write_parameters,
)
from hloserve.hlo_tools.mlir import Operation, Value, ir
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Fetch, Outcome
from hloserve.hlo_tools.passes.shard import as_row_wise
from hloserve.hlo_tools.rows.analysis import RowAnalysis
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import Parameter, TensorType


def add_adapters(module: mlir.Module, adapters: Sequence[Adapter], count: int) -> Outcome:
    """The id of an adapter is its place in `adapters`, from 1 on. The base model's is 0.

    The program is already split `count` ways. A term is cut as its linear's weight is, and so is
    added to a device's own part or sum, with no collective.
    """
    outcome, linears, signature = Outcome(), _token_linears(module), read_signature(module)
    for adapter in adapters:
        _check(adapter, linears, count)
    parameters, functions = list(signature.parameters), mlir.Functions(module, "cpu")

    def add_parameter(name: str, type: TensorType, axis: int | None = None) -> Value:
        parameters.append(Parameter(len(parameters), name, type, shard_axis=axis))
        block = mlir.function(module).entry_block
        return block.add_argument(mlir.to_ir(type), ir.Location.unknown())

    def add_stack(name: str, parts: Sequence[np.ndarray], is_cut: bool) -> Value:
        pieces = count if is_cut else 1
        outcome.weights[name] = partial(_stack, parts, pieces)
        type = TensorType("f32", (sum(map(len, parts)), parts[0].shape[1] // pieces))
        return add_parameter(name, type, 1 if is_cut else None)

    ids = add_parameter(str(Role.ADAPTER_IDS), scan(signature).roles[Role.INPUT_IDS].type)
    marking = {OP_ATTRIBUTE: mlir.to_attribute(Mark(Op.LOW_RANK).to_json())}
    for weight, ops in linears.items():
        terms = [adapter.terms.get(weight.name or "") for adapter in adapters]
        if not any(terms):
            continue
        downs, ups = zip(*filter(None, terms), strict=True)
        stacks = [
            add_stack(f"{weight.name}.lora_down", downs, is_cut=weight.shard_axis == 1),
            add_stack(f"{weight.name}.lora_up", ups, is_cut=weight.shard_axis == 0),
        ]
        ends = list(accumulate((len(term.down) if term else 0 for term in terms), initial=0))
        for op in ops:
            uses = [(use.owner, use.operand_number) for use in op.result.uses]
            with ir.InsertionPoint(op):
                operands = [op.result, op.operands[0], ids, mlir.constant(ends), *stacks]
                call = functions.call(
                    f"hloserve.{Op.LOW_RANK}", Op.LOW_RANK.body, operands, marking
                )
            call.move_after(op)
            for user, index in uses:
                user.operands[index] = call.result
            outcome.changes["linears with adapters"] += 1
    write_parameters(module, tuple(parameters))
    return outcome


def _stack(parts: Sequence[np.ndarray], pieces: int, _: Fetch, rank: int) -> np.ndarray:
    return np.concatenate([np.split(part, pieces, axis=1)[rank % pieces] for part in parts])


def _token_linears(module: mlir.Module) -> dict[Parameter, list[Operation]]:
    """The marked linears that have a row for each token, by their weight."""
    analysis = RowAnalysis(module, scan(read_signature(module)), as_row_wise)
    tokens, parameters = analysis.roles[Role.INPUT_IDS], parameters_by_value(module)
    found: dict[Parameter, list[Operation]] = {}
    for op, mark in marked_calls(module):
        if mark.op is Op.LATENT_ATTENTION:  # whose matrices an export rearranges
            raise HloserveError("adapters are not implemented for latent attention; merge them")
        if mark.op is Op.LINEAR and (weight := parameters.get(op.operands[1])):
            has_tokens = analysis.states[op.result] == analysis.states[tokens]
            if has_tokens and op.result.type.shape[0] == tokens.type.shape[0]:
                found.setdefault(weight, []).append(op)
    return found


def _check(adapter: Adapter, linears: dict[Parameter, list[Operation]], count: int) -> None:
    by_name = {weight.name: (weight.shard_axis, ops) for weight, ops in linears.items()}
    for weight, term in adapter.terms.items():
        axis, ops = by_name.get(weight, (None, []))
        sides = [(op.result.type.shape[1], op.operands[0].type.shape[1]) for op in ops]
        shapes = {tuple(n * count if i == axis else n for i, n in enumerate(s)) for s in sides}
        if shapes != {shape := (term.up.shape[1], term.down.shape[1])}:
            raise HloserveError(
                f"the adapter {adapter.name} changes {weight}, of {list(shape)}, but the model's "
                "layers have no linear of that name and shape; check that it is for this model, or "
                "merge it into its base model"
            )
        if any(map(_has_reordered_inputs, ops)):
            raise HloserveError(
                f"the adapter {adapter.name} changes {weight}, whose inputs are reordered "
                "(desc_act or actorder); use a copy of the model that was quantised without that"
            )


def _has_reordered_inputs(op: Operation) -> bool:
    """An export puts a gather before such a linear. A device may then slice its own part."""
    x, weight = op.operands[0], op.operands[1]
    while (maker := mlir.producer(x)) and maker.name == "stablehlo.dynamic_slice":
        x = maker.operands[0]
    return mlir.type_of(weight).dtype == "ui8" and bool(maker and maker.name == "stablehlo.gather")
