"""The MLIR adapter: the one place that uses JAX's unstable names to read and edit modules."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend import mlir as jax_mlir
from jax.extend.mlir import ir as _ir
from jax.extend.mlir import passmanager
from jax.extend.mlir.dialects import func as _func
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context
from jaxlib import _hlo  # type: ignore[attr-defined]

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import OP_ATTRIBUTE
from hloserve.hlo_tools.signature import DTYPES, TensorType

# The bindings' own annotations are incomplete, so these name the kinds for the reader.
ir: Any = _ir
func: Any = _func
Module = Any
Operation = Any  # its hash follows its operands, so it is no key once anything is replaced
Value = Any
ParseError = (ir.MLIRError, jax.errors.JaxRuntimeError, ValueError)

STABLEHLO_VERSION = "1.13.0"  # the oldest supported jaxlib reads it, whichever jaxlib writes
MAX_INLINED_CALLS = 100_000  # a 100-layer model makes a few thousand
_LIBRARY = re.compile(r"-packages/(jax|flax)/|/hloserve/(models|hlo_tools)/")

__all__ = ["func", "ir", "stablehlo"]


@contextmanager
def context() -> Iterator[None]:
    """Everything below needs this, and no module outlives it."""
    with make_ir_context(), ir.Location.unknown():
        yield


def parse(text_or_bytecode: str | bytes) -> Module:
    return ir.Module.parse(text_or_bytecode)


def parse_portable(artifact: bytes) -> Module:
    module = jax_mlir.deserialize_portable_artifact(artifact, ir.Context.current)
    return parse(module) if isinstance(module, str) else module


def parse_hlo_text(text: str) -> bytes:
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def convert_hlo(proto: bytes) -> Module:
    return parse(jax_mlir.hlo_to_stablehlo(proto))


def to_bytecode(module: Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(output)
    return output.getvalue()


def to_portable(module: Module) -> bytes:
    # Only the mixed form can hold a unit attribute, which no_inline is.
    return jax_mlir.serialize_portable_artifact(
        module, STABLEHLO_VERSION, use_mixed_serialization=True
    )


def to_text(module: Module) -> str:
    return module.operation.get_asm(large_elements_limit=256)


def run_passes(module: Module, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def is_marked(function: Operation) -> bool:
    return OP_ATTRIBUTE in function.attributes


def inline(module: Module, keeps: Callable[[Operation], bool] = is_marked) -> int:
    """Inlines the entry's calls, but for those of functions that it `keeps`. Returns how many."""
    count, symbols = 0, ir.SymbolTable(module.operation)
    pending = nested(function(module).operation)
    while pending:
        call = pending.pop()
        if call.name != "func.call" or keeps(callee := symbols[attribute(call, "callee")]):
            continue
        if (count := count + 1) > MAX_INLINED_CALLS:
            raise HloserveError(
                f"the program makes over {MAX_INLINED_CALLS:,} calls; is it recursive?"
            )
        copy = callee.operation.clone(ip=False)
        for argument, operand in zip(copy.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *ops, end = (op.operation for op in copy.entry_block)
        for op in ops:
            op.move_before(call)
            op.location = ir.Location.callsite(op.location, [call.location])
            pending += nested(op)
        replace(call, list(end.operands))
        copy.operation.erase()
    return count


def remove_unused(module: Module) -> None:
    """Also verifies the module. MLIR itself would keep unused calls, but none here has effects."""
    for op in reversed(body(module)[:-1]):
        if not any(users(result) for result in op.results):
            op.erase()
    run_passes(module, "cse,symbol-dce")


def refine(module: Module, types: Sequence[TensorType]) -> Module:
    """Gives the entry's parameters static types, and everything else the shapes that follow."""
    stablehlo.register_stablehlo_passes()
    listed = ",".join(str(to_ir(type)) for type in types)
    run_passes(module, f"stablehlo-refine-arguments{{types='{listed}'}}")
    return parse(jax_mlir.refine_polymorphic_shapes(to_bytecode(module)))


def to_ir(type: TensorType) -> Any:
    return ir.RankedTensorType.get(type.shape, ir.Type.parse(type.dtype))


def from_ir(type: Any) -> TensorType:
    if not isinstance(type, ir.RankedTensorType):
        return TensorType(str(type), ())
    dims = tuple(size if size >= 0 else None for size in type.shape)
    return TensorType(str(type.element_type), dims)


def type_of(value: Value) -> TensorType:
    return from_ir(value.type)


def function(module: Module, name: str = "main") -> Any:
    return ir.SymbolTable(module.operation)[name]


def body(module: Module) -> list[Operation]:
    """The entry's own ops, in order, without those nested in loops and branches."""
    return [op.operation for op in function(module).entry_block]


def walk(module: Module) -> list[Operation]:
    return nested(module.operation)


def nested(op: Operation) -> list[Operation]:
    """The op, and then all that are inside it."""
    inner = (each.operation for region in op.regions for block in region for each in block)
    return [op, *(found for each in inner for found in nested(each))]


def inputs(op: Operation) -> list[Value]:
    """The op's operands, and the values from outside that its regions use."""
    ops = nested(op)
    own = {value for each in ops for value in each.results}
    own |= {a for each in ops for region in each.regions for b in region for a in b.arguments}
    return [value for each in ops for value in each.operands if value not in own]


def source_line(op: Operation) -> str | None:
    """FILE:LINE of the innermost frame that is the model's own, and no library's."""
    for file, line in re.findall(r'"([^"]+)":(\d+)', str(op.location)):
        if not _LIBRARY.search(file):
            return f"{file}:{line}"
    return None


def producer(value: Value) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def users(value: Value) -> list[Operation]:
    return [use.owner.operation for use in value.uses]


def attribute(op: Operation, name: str) -> Any:
    """The Python value of a string, integer or symbol attribute, or None."""
    return op.attributes[name].value if name in op.attributes else None


def integers(op: Operation, name: str = "value") -> np.ndarray:
    """A dense attribute of integers or booleans."""
    dense = ir.DenseIntElementsAttr(op.attributes[name])
    if dense.is_splat:
        return np.full(dense.type.shape, int(dense[0]))
    return np.array([int(each) for each in dense]).reshape(dense.type.shape)


def to_attribute(value: str | int | float) -> Any:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f32(value)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))


def parameter_attributes(entry: Any) -> list[dict[str, Any]]:
    if "arg_attrs" not in entry.attributes:
        return [{} for _ in entry.arguments]
    return [{item.name: item.attr for item in each} for each in entry.attributes["arg_attrs"]]


def update_signature(entry: Any, attributes: Sequence[Mapping[str, Any]]) -> None:
    """Makes a function's type follow its edited arguments and return."""
    results = [value.type for value in list(entry.entry_block)[-1].operands]
    type = ir.FunctionType.get([argument.type for argument in entry.arguments], results)
    entry.attributes["function_type"] = ir.TypeAttr.get(type)
    entry.arg_attrs = [ir.DictAttr.get(dict(each)) for each in attributes]


def replace(op: Operation, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def constant(integers: int | Sequence[int]) -> Value:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.array(integers, np.int32)))


def reshape(value: Value, shape: Sequence[int]) -> Value:
    type = TensorType(type_of(value).dtype, tuple(shape))
    return value if type == type_of(value) else stablehlo.reshape(to_ir(type), value)


def convert(value: Value, dtype: str) -> Value:
    type = TensorType(dtype, type_of(value).dims)
    return value if type == type_of(value) else stablehlo.convert(to_ir(type), value)


def transpose(value: Value, axes: Sequence[int]) -> Value:
    is_identity = list(axes) == sorted(axes)
    return (
        value if is_identity else stablehlo.transpose(value, ir.DenseI64ArrayAttr.get(list(axes)))
    )


class Functions:
    """Traces JAX functions into a module, once for all the layers that share one."""

    def __init__(self, module: Module, platform: str) -> None:
        self._module, self._platform = module, platform
        self._traced: dict[object, Any] = {}

    def call(
        self, name: str, run: Any, operands: Sequence[Value], attributes: Mapping[str, Any] = {}
    ) -> Operation:
        """Calls `run`, a function or a `partial` of one, at the insertion point."""
        types = tuple(map(type_of, operands))
        key = (repr(run), types, str(attributes))
        if key not in self._traced:
            self._traced[key] = self._add(f"{name}.{len(self._module.body.operations)}", run, types)
            for attribute_name, value in attributes.items():
                self._traced[key].attributes[attribute_name] = value
        return func.CallOp(self._traced[key], list(operands)).operation

    def _add(self, prefix: str, run: Callable[..., Any], types: Sequence[TensorType]) -> Any:
        shapes = [jax.ShapeDtypeStruct(type.shape, DTYPES[type.dtype]) for type in types]
        traced = jax.jit(run, keep_unused=True).trace(*shapes)
        other = parse(traced.lower(lowering_platforms=(self._platform,)).as_text().encode())
        for op in list(other.body):
            old = attribute(op, "sym_name")
            ir.SymbolTable.replace_all_symbol_uses(old, f"{prefix}.{old}", other.operation)
            ir.SymbolTable.set_symbol_name(op, f"{prefix}.{old}")
            op.attributes["sym_visibility"] = to_attribute("private")
        for op in list(other.body):
            self._module.body.append(op)
        return function(self._module, f"{prefix}.main")
