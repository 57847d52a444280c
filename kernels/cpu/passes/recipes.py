"""Recipes for the weights of kernel calls: plain JSON that says how to make each on the host.

A part is a parameter and the steps that the program applied to it. A matrix is parts stacked by
output, or else a gate and its values, and how it is to be stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import read_signature
from hloserve.hlo_tools.formats import Format, format_named
from hloserve.hlo_tools.passes.pipeline import Fetch
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import DTYPES, FLOATS

Part = dict[str, Any]  # name, maybe a format, steps, and the dtype and shape that they end with
Matrix = dict[str, Any]  # parts, gated, and maybe a codec
FittedRows = Callable[[Part], np.ndarray | None]  # in the format `int4`, if it was calibrated


class Tracer:
    """Follows values back to the weight parameters that they merely rearrange."""

    def __init__(self, module: mlir.Module) -> None:
        arguments = list(mlir.function(module).arguments)
        weights = scan(read_signature(module)).weights
        self.weights = {arguments[p.index]: p for p in weights if p.type.dtype in (*FLOATS, "ui8")}

    def stored(self, value: mlir.Value, format: Format) -> Part | None:
        """A quantised weight, which a marked op takes straight from its parameter."""
        if (parameter := self.weights.get(value)) is None or parameter.type.dtype != "ui8":
            return None
        shape = [*format.shape_of(parameter.type.shape)]
        part = {"name": parameter.name, "steps": [], "dtype": "f32", "shape": shape}
        return part | {"format": format.name}

    def part(self, value: mlir.Value) -> Part | None:
        type, op = mlir.type_of(value), mlir.producer(value)
        if type.dtype not in FLOATS or 0 in type.dims:
            return None
        if op is None:
            if parameter := self.weights.get(value):
                return {
                    "name": parameter.name,
                    "steps": [],
                    "dtype": type.dtype,
                    "shape": [*type.shape],
                }
            return None
        kind = op.name.removeprefix("stablehlo.")
        if kind not in ("convert", "transpose", "reshape", "slice"):
            return None
        if (source := self.part(op.operands[0])) is None:
            return None
        match kind:
            case "convert" if type.dtype in ("f32", source["dtype"]):
                return source  # the kernel widens exactly, and the narrow form is the faster
            case "convert":
                return _then(source, ["astype", type.dtype], dtype=type.dtype)
            case "transpose":
                return transposed(source, list(op.attributes["permutation"]))
            case "reshape":
                return reshaped(source, type.shape)
        bounds = zip(
            *(op.attributes[n] for n in ("start_indices", "limit_indices", "strides")), strict=True
        )
        return _then(source, ["slice", [*map(list, bounds)]], shape=[*type.shape])


def _then(part: Part, step: list[Any], **changes: Any) -> Part:
    return part | changes | {"steps": [*part["steps"], step]}


def transposed(part: Part, axes: Sequence[int]) -> Part:
    """Transposes that cancel leave no step, so that a tied head shares its table's entry."""
    shape = [part["shape"][axis] for axis in axes]
    if part["steps"] and part["steps"][-1][0] == "transpose":
        *steps, (_, earlier) = part["steps"]
        part, axes = part | {"steps": steps}, [earlier[axis] for axis in axes]
    part = part | {"shape": shape}
    return part if list(axes) == sorted(axes) else _then(part, ["transpose", [*axes]])


def reshaped(part: Part, shape: Sequence[int]) -> Part:
    return part if part["shape"] == [*shape] else _then(part, ["reshape", [*shape]], shape=[*shape])


def zeros(size: int) -> Part:
    return {"name": None, "steps": [], "dtype": "f32", "shape": [size]}


def plus(part: Part, offset: float) -> Part:
    return _then(part, ["add", offset], dtype="f32") if offset else part


def literal(values: Sequence[int]) -> Part:
    return _then(zeros(len(values)), ["add", [*values]])


def halved(part: Part) -> Part:
    """A vector that holds two of the values in each of its elements, as f16."""
    return _then(part, ["halve", None], dtype="f32", shape=[-(-math.prod(part["shape"]) // 2)])


def one_of(part: Part, index: int) -> Part:
    return _then(part, ["index", index], shape=part["shape"][1:])


def matrix(parts: Sequence[Part], gated: bool = False) -> Matrix:
    return {"parts": [*parts], "gated": gated}


def dtype_of(recipe: Matrix) -> str:
    dtypes = {part["dtype"] for part in recipe["parts"]}
    return dtypes.pop() if len(dtypes) == 1 else "f32"


def format_of(recipe: Matrix) -> Format | None:
    """The format in which all its parts are stored, if there is one."""
    name, *others = {part.get("format") for part in recipe["parts"]}
    return format_named(name) if name and not others else None


def shape_of(recipe: Matrix, lanes: int) -> tuple[int, ...]:
    sizes = [part["shape"][0] for part in recipe["parts"]]
    outputs = 2 * math.ceil(sizes[0] / lanes) * lanes if recipe["gated"] else sum(sizes)
    return (outputs, *recipe["parts"][0]["shape"][1:])


def make(recipe: Matrix, fetch: Fetch, lanes: int, dtype: str) -> np.ndarray:
    """The row-major values."""
    return join(recipe, [make_part(part, fetch) for part in recipe["parts"]], lanes, dtype)


def join(recipe: Matrix, arrays: Sequence[np.ndarray], lanes: int, dtype: str) -> np.ndarray:
    """From an array for each part. A gated matrix has `lanes` gates, their values, and so on."""
    if len(arrays) == 1:
        return np.require(arrays[0], DTYPES[dtype], "C")
    if not recipe["gated"]:
        return np.concatenate(
            [array.astype(DTYPES[dtype], order="C", copy=False) for array in arrays]
        )
    result = np.zeros((shape_of(recipe, lanes)[0], *arrays[0].shape[1:]), DTYPES[dtype])
    outputs = np.arange(len(arrays[0]))
    for side, array in enumerate(arrays):
        result[outputs + (outputs // lanes + side) * lanes] = array
    return result


def make_stored(recipe: Matrix, fetch: Fetch, lanes: int, format: Format) -> np.ndarray:
    """Like `make`, but each row stays in its blocks."""
    parts = [
        part | {"format": None, "shape": format.stored_shape(part["shape"])}
        for part in recipe["parts"]
    ]
    return make(recipe | {"parts": parts}, fetch, lanes, "ui8")


def make_part(part: Part, fetch: Fetch) -> np.ndarray:
    array = np.zeros(part["shape"]) if part["name"] is None else fetch(part["name"])
    steps = part["steps"]
    if format := part.get("format"):
        if steps and steps[0][0] == "index":  # one expert is widened, and not all
            array, steps = array[steps[0][1]], steps[1:]
        array = format_named(format).widen(array)
    for kind, how in steps:
        match kind:
            case "astype":
                array = array.astype(DTYPES[how])
            case "transpose":
                array = array.transpose(how)
            case "reshape":
                array = array.reshape(how)
            case "slice":
                array = array[tuple(slice(*bounds) for bounds in how)]
            case "add":
                array = array.astype(np.float32) + how
            case "halve":
                array = np.pad(array.ravel(), (0, array.size % 2)).astype("f2").view("f4")
            case "index":
                array = array[how]
    return array
