"""Reads and writes the contract's facts on a StableHLO module: names, donation and marks."""

from collections.abc import Iterator

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import MODULE_FACTS, NAME_ATTRIBUTE, OP_ATTRIBUTE
from hloserve.hlo_tools.mlir import Module, Operation, Value, ir
from hloserve.hlo_tools.ops import Mark
from hloserve.hlo_tools.signature import Parameter, Signature

ALIAS_ATTRIBUTE = "tf.aliasing_output"
SHARD_ATTRIBUTE = "hloserve.shard_axis"


def read_signature(module: Module) -> Signature:
    entry = mlir.function(module)
    parameters = []
    for argument, found in zip(entry.arguments, mlir.parameter_attributes(entry), strict=True):
        name, alias, axis = (
            found[key].value if key in found else None
            for key in (NAME_ATTRIBUTE, ALIAS_ATTRIBUTE, SHARD_ATTRIBUTE)
        )
        name = name or _located_name(module, argument)
        parameters.append(Parameter(argument.arg_number, name, mlir.type_of(argument), alias, axis))
    results = tuple(map(mlir.from_ir, entry.type.results))
    facts = {name: mlir.attribute(module.operation, f"hloserve.{name}") for name in MODULE_FACTS}
    return Signature(tuple(parameters), results, **facts)


def write_parameters(module: Module, parameters: tuple[Parameter, ...]) -> None:
    """Makes attributes the only record of names and donation, since they survive every pass."""
    attributes = []
    for p in parameters:
        facts = {
            NAME_ATTRIBUTE: p.name,
            ALIAS_ATTRIBUTE: p.aliased_output,
            SHARD_ATTRIBUTE: p.shard_axis,
        }
        attributes.append({k: mlir.to_attribute(v) for k, v in facts.items() if v is not None})
    mlir.update_signature(mlir.function(module), attributes)
    if "mhlo.input_output_alias" in module.operation.attributes:
        del module.operation.attributes["mhlo.input_output_alias"]


def parameters_by_value(module: Module) -> dict[Value, Parameter]:
    return dict(
        zip(mlir.function(module).arguments, read_signature(module).parameters, strict=True)
    )


def marks_by_symbol(module: Module) -> dict[str, Mark]:
    marks = {}
    for function in module.body:
        if text := mlir.attribute(function, OP_ATTRIBUTE):
            try:
                marks[mlir.attribute(function, "sym_name")] = Mark.from_json(text)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise HloserveError(
                    f"the program marks a function as {text!r}, which is no known op; "
                    "export it again, or upgrade hloserve"
                ) from error
    return marks


def marked_calls(module: Module) -> Iterator[tuple[Operation, Mark]]:
    """The entry's calls of marked functions, in order."""
    marks = marks_by_symbol(module)
    for op in mlir.body(module):
        if op.name == "func.call" and (mark := marks.get(mlir.attribute(op, "callee"))):
            yield op, mark


def private_pools(module: Module) -> set[Value]:
    """The pools that marked calls return, where only calls of one kind see that pool.

    Its layout is then theirs to change. Layers that share a pool hand it on, one to the next.
    """
    chains: dict[Value, list[tuple[Operation, Mark]]] = {}  # by the pool that they end with
    for op, mark in marked_calls(module):
        if mark.op.pool is None:
            continue
        pool = op.operands[mark.op.pool]
        if len(mlir.users(pool)) == 1 and (mlir.producer(pool) is None or pool in chains):
            chains[op.results[1]] = [*chains.pop(pool, []), (op, mark)]
    return {
        op.results[1]
        for last, chain in chains.items()
        if [user.name for user in mlir.users(last)] == ["func.return"]
        and len({(mark.op, mark.shard, len(op.operands)) for op, mark in chain}) == 1
        for op, _ in chain
    }


def _located_name(module: Module, argument: Value) -> str | None:
    # jax.export wraps a symbolic function in an entry that has lost the names.
    for use in argument.uses:
        if mlir.attribute(use.owner, "callee") == "_wrapped_jax_export_main":
            argument = mlir.function(module, "_wrapped_jax_export_main").arguments[
                use.operand_number
            ]
    location = argument.location
    is_name = isinstance(location, ir.NameLoc) if hasattr(ir, "NameLoc") else location.is_a_name()
    return location.name_str if is_name else None
