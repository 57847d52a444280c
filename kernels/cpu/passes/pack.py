"""Gathers all weights in one parameter, and binds the calls."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.entry import parameters_by_value, read_signature, write_parameters
from hloserve.hlo_tools.formats import Format, format_named
from hloserve.hlo_tools.mlir import Value, ir, stablehlo
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Fetch, Outcome
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import Parameter, TensorType
from hloserve.kernels.cpu import stored
from hloserve.kernels.cpu.library import Codec, Library
from hloserve.kernels.cpu.memory import huge_page_bytes
from hloserve.kernels.cpu.passes import recipes
from hloserve.kernels.cpu.passes.calls import ACTIVATIONS, MATRICES, Call, calls
from hloserve.kernels.cpu.passes.recipes import FittedRows, Matrix, Tracer

PACKED_WEIGHTS = "hloserve.packed_weights"
# The settings that hold recipes. A stack has one entry for each expert or head, in a row.
_VECTORS = (
    "norm",
    "q_norm",
    "k_norm",
    "bias",
    "sinks",
    "taps",
    "biases",
    "down_biases",
)
_STACKS = ("experts", "heads", "biases", "down_biases")
_LINE = 64


class Layout:
    """The entries of the packed buffer. Equal recipes, such as a tied head's, share one."""

    def __init__(self, library: Library, threads: int, fitted: FittedRows | None) -> None:
        self._library, self._threads, self._fitted = library, threads, fitted
        self.entries: list[Matrix] = []
        self._indices: dict[str, int] = {}

    def add(self, group: Sequence[Matrix]) -> int:
        """Returns the index of the first; the others follow it."""
        key = json.dumps(group, sort_keys=True)
        if key not in self._indices:
            self._indices[key] = len(self.entries)
            self.entries += group
        return self._indices[key]

    @property
    def capacity(self) -> int:
        """Enough for any values. What compression saves is never touched, and so costs nothing."""
        return self._directory_bytes + sum(map(self._bound, self.entries))

    def __call__(self, fetch: Fetch, rank: int) -> np.ndarray:
        """Makes the buffer."""
        buffer = huge_page_bytes(self.capacity)
        directory, offset = [len(self.entries)], self._directory_bytes
        fetch = functools.lru_cache(3)(fetch)  # each expert asks for the same three stacks
        for entry in self.entries:
            directory.append(offset)
            offset += self._write(entry, fetch, buffer[offset:])
        directory.append(offset)
        buffer[: 8 * len(directory)].view(np.int64)[:] = directory
        return buffer[:offset]

    def entries_by_offset(self, buffer: np.ndarray) -> dict[int, Matrix]:
        offsets = buffer[8 : 8 * (len(self.entries) + 1)].view(np.int64).tolist()
        return dict(zip(offsets, self.entries, strict=True))

    def write_fitted(self, entry: Matrix, parts: Sequence[np.ndarray], to: np.ndarray) -> int:
        """The entry takes as many bytes as it does when it is rounded."""
        rows, inputs = recipes.join(entry, parts, self._library.lanes, "ui8"), self._form(entry)[2]
        return stored.pack(self._library, format_named("int4"), rows, inputs, self._threads, to)

    @property
    def _directory_bytes(self) -> int:
        return (8 * (len(self.entries) + 1) // _LINE + 1) * _LINE

    def _bound(self, entry: Matrix) -> int:
        codec, *shape = self._form(entry)
        if "half" in entry:
            return self._library.call("packed_bound", Codec.INT4, *shape)
        if format := self._kept_format(entry):
            return stored.packed_bytes(self._library, format, *shape)
        return self._library.call("packed_bound", codec, *shape)

    def _write(self, entry: Matrix, fetch: Fetch, to: np.ndarray) -> int:
        library, threads, (codec, outputs, inputs) = self._library, self._threads, self._form(entry)
        if "half" in entry:
            return self._write_halves(entry, fetch, to)
        if self._fitted and codec == Codec.INT4:
            parts = [rows for part in entry["parts"] if (rows := self._fitted(part)) is not None]
            if len(parts) == len(entry["parts"]):
                return self.write_fitted(entry, parts, to)
        if format := self._kept_format(entry):
            rows = recipes.make_stored(entry, fetch, library.lanes, format)
            return stored.pack(library, format, rows, inputs, threads, to)
        dtype = "f32" if codec == Codec.VECTOR else recipes.dtype_of(entry)
        values = recipes.make(entry, fetch, library.lanes, dtype)
        return library.call(
            "pack", values, Codec[dtype.upper()], outputs, inputs, codec, threads, to
        )

    def _write_halves(self, entry: Matrix, fetch: Fetch, to: np.ndarray) -> int:
        """The high one's turn writes the low one too, which follows it."""
        if entry["half"] == "high":
            whole = {key: value for key, value in entry.items() if key != "half"}
            self._write(whole, fetch, packed := huge_page_bytes(self._bound(whole)))
            self._library.call("split", packed, self._threads, to, self._bound(entry))
        return self._bound(entry)

    def _kept_format(self, entry: Matrix) -> Format | None:
        return recipes.format_of(entry) if self._form(entry)[0] == Codec.F32 else None

    def _form(self, entry: Matrix) -> tuple[int, int, int]:
        *outputs, inputs = recipes.shape_of(entry, self._library.lanes)
        codec = entry.get("codec", Codec[recipes.dtype_of(entry).upper()])
        return (codec, outputs[0], inputs) if outputs else (Codec.VECTOR, 1, inputs)


def pack_weights(
    module: mlir.Module, library: Library, threads: int, fitted: FittedRows | None
) -> Outcome:
    outcome, layout = Outcome(), Layout(library, threads, fitted)
    is_tower = Role.IMAGE_PLACES in scan(read_signature(module)).roles
    running = {"threads": threads} | ({"background": True} if is_tower else {})
    bound = [(call, _bind(call, layout) | running) for call in calls(module)]
    if not bound:
        return outcome
    linears = [attributes for call, attributes in bound if call.kernel is Op.LINEAR]
    for attributes, following in zip(linears, linears[1:] + linears[:1], strict=True):
        attributes["next"] = following["matrix"]  # idle threads read it ahead
    entry, parameters = mlir.function(module), parameters_by_value(module)
    weights = Tracer(module).weights
    type = TensorType("ui8", (layout.capacity,))
    packed = entry.entry_block.add_argument(mlir.to_ir(type), ir.Location.unknown())
    for call, _ in takewhile(lambda each: not each[0].kernel.selects, bound):
        outcome.flops_per_token += _flops_per_token(call)  # a prompt's tokens skip the rest
    for call, attributes in bound:
        _emit_ffi(call, library.target(call.kernel), packed, attributes)

    kept: list[Parameter] = []
    for value, parameter in reversed(parameters.items()):
        if value in weights and not mlir.users(value):
            entry.entry_block.erase_argument(parameter.index)
            outcome.changes["weight parameters packed into one"] += 1
        else:
            kept.insert(0, parameter)
    write_parameters(module, (*kept, Parameter(len(kept), PACKED_WEIGHTS, type)))
    outcome.changes[f"calls bound to the {library.build} kernels"] = len(bound)
    outcome.weights[PACKED_WEIGHTS] = layout
    return outcome


def _bind(call: Call, layout: Layout) -> dict[str, Any]:
    """The call's FFI attributes, with each recipe turned into an index."""
    attributes: dict[str, Any] = {"label": str(call.kernel)}
    for name, value in call.settings.items():
        if name in ("activation", "ungated"):
            value = ACTIVATIONS[value]
        elif name in (*_VECTORS, *MATRICES, "terms") and value is None:
            value = -1
        elif name == "terms":
            num_ids = len(next(filter(None, value))["ends"])
            attributes |= {"num_parts": len(value), "num_ids": num_ids}
            value = layout.add([recipes.matrix([part]) for part in _term_vectors(call, num_ids)])
        elif name == "matrix" and call.settings["split"]:
            value = layout.add([value | {"half": half} for half in ("high", "low")])
        elif name in (*_VECTORS, *MATRICES):
            is_apart = call.settings.get("apart", False)
            value = layout.add(list(_unstacked(value, is_apart)) if name in _STACKS else [value])
        attributes[name] = value
    if call.kernel is Op.LINEAR:
        attributes["label"] += " {}x{}".format(*recipes.shape_of(call.settings["matrix"], 1))
    return attributes


def _term_vectors(call: Call, num_ids: int) -> Iterator[recipes.Part]:
    """As native/low_rank.h reads them."""
    absent: dict[str, Any] = {"ends": [0] * num_ids} | dict.fromkeys(
        ("down", "up"), recipes.zeros(0)
    )
    for part, given in zip(call.settings["matrix"]["parts"], call.settings["terms"], strict=True):
        term = given or absent
        yield recipes.literal([part["shape"][0], *term["ends"]])
        yield from (recipes.halved(term[side]) for side in ("down", "up"))


def _flops_per_token(call: Call) -> int:
    if experts := call.settings.get("experts"):
        top_k = call.settings.get("top_k") or call.operands[1].type.shape[1]
        return 2 * top_k * sum(math.prod(part["shape"][1:]) for part in experts["parts"])
    if call.kernel in (Op.LINEAR, Op.HEAD_LINEAR):
        recipe = call.settings.get("matrix") or call.settings["heads"]
        return 2 * math.prod(recipes.shape_of(recipe, 1))
    return 0


def _unstacked(stack: Matrix, is_apart: bool) -> Iterator[Matrix]:
    """Of two parts or more, the first two are a gate and its values, unless they are apart."""
    for index in range(stack["parts"][0]["shape"][0]):
        parts = [recipes.one_of(part, index) for part in stack["parts"]]
        for group in [[p] for p in parts] if is_apart else filter(None, (parts[:2], parts[2:])):
            yield stack | recipes.matrix(group, gated=len(group) == 2)


def _emit_ffi(call: Call, target: str, packed: Value, attributes: dict[str, Any]) -> None:
    def row_major(values: Sequence[Value]) -> Any:
        orders = (np.arange(len(value.type.shape))[::-1].copy() for value in values)
        return ir.ArrayAttr.get(
            [ir.DenseElementsAttr.get(o, type=ir.IndexType.get()) for o in orders]
        )

    operands, aliases = [packed, *call.op.operands], []
    if call.kernel.pool is not None:
        aliases.append(stablehlo.OutputOperandAlias.get([1], 2 + call.kernel.pool, []))
    with ir.InsertionPoint(call.op):
        bound = stablehlo.CustomCallOp(
            [result.type for result in call.op.results],
            operands,
            target,
            api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
            backend_config=ir.DictAttr.get(
                {k: mlir.to_attribute(v) for k, v in attributes.items()}
            ),
            operand_layouts=row_major(operands),
            result_layouts=row_major(list(call.op.results)),
            output_operand_aliases=ir.ArrayAttr.get(aliases),
        )
    mlir.replace(call.op, bound.results)
