"""Works out integer indices on the host, through the arithmetic that JAX wraps around them."""

import math
import operator
from collections.abc import Mapping

import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Value, stablehlo

_MAX_ELEMENTS, _MAX_DEPTH = 1 << 20, 12
_ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "select": np.where}


def evaluate(
    value: Value, given: Mapping[Value, np.ndarray] = {}, depth: int = _MAX_DEPTH
) -> np.ndarray | None:
    """The value, if it follows from constants and `given` by sums, products and rearranging."""
    if value in given:
        return given[value]
    op, type = mlir.producer(value), mlir.type_of(value)
    if op is None or not depth or "i" not in type.dtype or math.prod(type.shape) > _MAX_ELEMENTS:
        return None
    kind = op.name.removeprefix("stablehlo.")
    if kind == "constant":
        return np.broadcast_to(mlir.integers(op), type.shape)
    if kind == "iota":
        return np.indices(type.shape)[mlir.attribute(op, "iota_dimension")]
    if kind not in (*_ARITHMETIC, "compare", "convert", "reshape", "broadcast_in_dim"):
        return None
    operands = []
    for operand in op.operands:
        if (known := evaluate(operand, given, depth - 1)) is None:
            return None
        operands.append(known)
    if kind in _ARITHMETIC:
        return _ARITHMETIC[kind](*operands)  # type: ignore[operator]
    if kind == "compare":
        direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
        return getattr(operator, direction.lower())(*operands)
    if kind != "broadcast_in_dim":
        return operands[0].reshape(type.shape)
    places = list(op.attributes["broadcast_dimensions"])
    added = [axis for axis in range(len(type.shape)) if axis not in places]
    ordered = operands[0].transpose(np.argsort(places))
    return np.broadcast_to(np.expand_dims(ordered, added), type.shape)


def counting_axis(value: Value) -> int | None:
    """The axis along which the value is 0, 1, 2…, if it is the same along the others."""
    if (known := evaluate(value)) is None:
        return None
    counts = np.indices(known.shape)
    return next(
        (a for a, n in enumerate(known.shape) if n > 1 and (known == counts[a]).all()), None
    )


def index_columns(indices: Value, vector_axis: int) -> list[Value]:
    """What a gather or scatter indexes each axis by, where JAX joined them; else nothing."""
    op, shape = mlir.producer(indices), mlir.type_of(indices).shape
    if shape[vector_axis:][:1] in ((), (1,)):
        return [indices]
    if op is None or op.name != "stablehlo.concatenate":
        return []
    is_joined = mlir.attribute(op, "dimension") == vector_axis
    return list(op.operands) if is_joined and len(op.operands) == shape[vector_axis] else []
