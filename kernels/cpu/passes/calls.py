"""Kernel calls as the CPU passes see them, before their weights are packed.

Until then a call is a custom call whose settings are JSON, and which names its weights there
instead of taking them as operands. Its first operand says how many rows are real: all of them,
until `compile_rows` knows better.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.signature import TensorType

_PREFIX = "hloserve."
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "clamped_silu": 3, "gelu": 4}  # rowwise.h
MATRICES = ("matrix", "experts", "heads")  # the settings that hold their recipes
DEFAULTS: Mapping[Op, Mapping[str, Any]] = {
    Op.LINEAR: {"bias": None, "norm": None, "epsilon": 0.0, "activation": None, "ungated": None}
    | {"terms": None, "split": False},
    Op.LAYER_NORM: {"bias": None},
    Op.SELF_ATTENTION: {"q_offset": 0, "k_offset": 0, "v_offset": 0},
    Op.EMBEDDING: {"clamp": False, "split": False},
    Op.PAGED_ATTENTION: {"q_norm": None, "k_norm": None, "epsilon": 0.0}
    | {"q_offset": 0, "k_offset": 0, "v_offset": 0, "soft_cap": 0.0, "sinks": None}
    | {"mutual": False},
    Op.CAUSAL_CONVOLUTION: {"bias": None},
    Op.GATED_DELTA: {"corrects": True, "q_offset": 0, "k_offset": 0, "v_offset": 0},
    Op.ROUTED_EXPERTS: {"biases": None, "down_biases": None},
}


@dataclass(frozen=True)
class Call:
    op: Operation
    kernel: Op
    settings: Mapping[str, Any]

    @property
    def operands(self) -> list[Value]:
        return list(self.op.operands)[1:]

    @property
    def has_residual(self) -> bool:
        """It comes last, after the op's own operands and the adapters' ids."""
        return len(self.operands) > len(self.kernel.activations) + bool(self.settings.get("terms"))

    def update(self, operands: Sequence[Value] | None = None, **settings: Any) -> Call:
        """Puts a changed call in this one's place."""
        operands = self.operands if operands is None else operands
        types = [mlir.type_of(result) for result in self.op.results]
        call = emit(self.op, self.kernel, operands, types, {**self.settings, **settings})
        call.op.operands[0] = self.op.operands[0]
        mlir.replace(self.op, call.op.results)
        return call


def emit(
    before: Operation,
    kernel: Op,
    operands: Sequence[Value],
    results: Sequence[TensorType],
    settings: Mapping[str, Any],
) -> Call:
    settings = {**DEFAULTS.get(kernel, {}), **settings}
    with ir.InsertionPoint(before):
        row_ends = mlir.constant(results[0].shape[:1])
        op = stablehlo.CustomCallOp(
            [mlir.to_ir(type) for type in results],
            [row_ends, *operands],
            _PREFIX + kernel,
            backend_config=mlir.to_attribute(json.dumps(settings)),
        )
    return Call(op.operation, kernel, settings)


def as_call(op: Operation | None, *kernels: Op) -> Call | None:
    if op is None or op.name != "stablehlo.custom_call":
        return None
    target = mlir.attribute(op, "call_target_name")
    if not target.startswith(_PREFIX) or (kernels and target.removeprefix(_PREFIX) not in kernels):
        return None
    return Call(
        op, Op.named(target.removeprefix(_PREFIX)), json.loads(mlir.attribute(op, "backend_config"))
    )


def calls(module: mlir.Module, *kernels: Op) -> Iterator[Call]:
    """The calls in order. A pass may remove the one that it was handed, and those before it."""
    return filter(None, (as_call(op, *kernels) for op in mlir.body(module)))
