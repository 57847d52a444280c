"""Adds LoRA adapters to the marked linears of a program, with a choice for each token."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.adapters import Adapter, Term
from hloserve.hlo_tools.contract import OP_ATTRIBUTE, Role
from hloserve.hlo_tools.entry import (
    marked_calls,
    parameters_by_value,
    read_signature,
    write_parameters,
)
from hloserve.hlo_tools.mlir import Operation, Value, ir
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.rows.analysis import RowAnalysis
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import Parameter, TensorType


def add_adapters(module: mlir.Module, adapters: Sequence[Adapter]) -> Outcome:
    """The id of an adapter is its place in `adapters`, from 1 on. The base model's is 0."""
    outcome, linears, signature = Outcome(), _token_linears(module), read_signature(module)
    for adapter in adapters:
        _check(adapter, linears)
    parameters, functions = list(signature.parameters), mlir.Functions(module, "cpu")

    def add_parameter(name: str, type: TensorType) -> Value:
        parameters.append(Parameter(len(parameters), name, type))
        block = mlir.function(module).entry_block
        return block.add_argument(mlir.to_ir(type), ir.Location.unknown())

    def add_stack(name: str, parts: list[np.ndarray]) -> Value:
        outcome.weights[name] = partial(lambda parts, *_: np.concatenate(parts), parts)
        return add_parameter(name, TensorType("f32", (sum(map(len, parts)), parts[0].shape[1])))

    ids = add_parameter(str(Role.ADAPTER_IDS), scan(signature).roles[Role.INPUT_IDS].type)
    marking = {OP_ATTRIBUTE: mlir.to_attribute(Mark(Op.LOW_RANK).to_json())}
    for weight, ops in linears.items():
        terms = [adapter.terms.get(weight) for adapter in adapters]
        if not any(terms):
            continue
        sides = zip(Term._fields, zip(*filter(None, terms), strict=True), strict=True)
        stacks = [add_stack(f"{weight}.lora_{name}", list(parts)) for name, parts in sides]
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


def _token_linears(module: mlir.Module) -> dict[str, list[Operation]]:
    """The marked linears that have a row for each token, by the name of their weight."""
    analysis = RowAnalysis(module, scan(read_signature(module)))
    tokens, parameters = analysis.roles[Role.INPUT_IDS], parameters_by_value(module)
    found: dict[str, list[Operation]] = {}
    for op, mark in marked_calls(module):
        if mark.op is Op.LATENT_ATTENTION:  # whose matrices an export rearranges
            raise HloserveError("adapters are not implemented for latent attention; merge them")
        if mark.op is Op.LINEAR and (weight := parameters.get(op.operands[1])):
            has_tokens = analysis.states[op.result] == analysis.states[tokens]
            if has_tokens and op.result.type.shape[0] == tokens.type.shape[0]:
                found.setdefault(weight.name or "", []).append(op)
    return found


def _check(adapter: Adapter, linears: dict[str, list[Operation]]) -> None:
    for weight, term in adapter.terms.items():
        shapes = {
            (op.result.type.shape[1], op.operands[0].type.shape[1])
            for op in linears.get(weight, ())
        }
        if shapes != {shape := (term.up.shape[1], term.down.shape[1])}:
            raise HloserveError(
                f"the adapter {adapter.name} changes {weight}, of {list(shape)}, but the model's "
                "layers have no linear of that name and shape; check that it is for this model, or "
                "merge it into its base model"
            )
