"""Traces a step with symbolic shapes, and writes what the contract needs into the module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.extend import mlir as jax_mlir

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import CONTEXT_ATTRIBUTE, NAME_ATTRIBUTE, OP_ATTRIBUTE
from hloserve.hlo_tools.mlir import ir
from hloserve.hlo_tools.passes.specialize import specialize_shapes
from hloserve.hlo_tools.rows.checks import refuse_mixing, refuse_short_tables
from hloserve.hlo_tools.signature import TensorType
from hloserve.models.batch import Batch, Step
from hloserve.models.checkpoints.tensors import DTYPES, Tensor
from hloserve.models.marks import mark_of

STABLEHLO_VERSION = "1.13.0"  # the oldest supported jaxlib reads it, whichever jaxlib writes
_TRIAL_SIZES = {"T": 61, "R": 13, "P": 11, "L": 17, "num_blocks": 19}  # for the checks


def trace_program(
    step: Step,
    weights: Mapping[str, Tensor],
    kv_shapes: Sequence[tuple[int, int]],
    block_size: int,
    max_model_len: int,
    keeps_lines: bool = False,
) -> bytes:
    """Returns portable StableHLO for `step`, which gets its weights as a dictionary by name.

    Saved KV is found by the program's bytes, so with `keeps_lines` a moved line loses it.
    """
    t, r, p, num_logits, num_blocks = jax.export.symbolic_shape(", ".join(_TRIAL_SIZES))
    shapes = [(t,), (t,), (r + 1,), (r,), (r, p), (3,), (num_logits,)]
    batch = [ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    pools = [ShapeDtypeStruct((num_blocks, block_size, 2, *kv), jnp.float16) for kv in kv_shapes]
    arrays = [ShapeDtypeStruct(tensor.shape, DTYPES[tensor.dtype]) for tensor in weights.values()]

    def main(batch: list[Array], pools: list[Array], arrays: list[Array]) -> Any:
        result = step(dict(zip(weights, arrays, strict=True)), Batch(*batch), list(pools))
        return _checked(result, pools, num_logits)

    jitted = jax.jit(main, donate_argnums=1, keep_unused=True)
    # With one platform there is no platform index, and the marked ops lower alike on all.
    exported = jax.export.export(jitted, platforms=["cpu"])(batch, pools, arrays)
    names = [*Batch._fields, *(f"kv_caches[{index}]" for index in range(len(pools))), *weights]
    with mlir.context():
        module = mlir.parse(exported.mlir_module())
        _annotate(module, names, max_model_len)
        _check(module, [*batch, *pools, *arrays], max_model_len)
        _forget_paths(module, keeps_lines)
        # Only the mixed form can hold a unit attribute, which no_inline is.
        return jax_mlir.serialize_portable_artifact(
            module, STABLEHLO_VERSION, use_mixed_serialization=True
        )


def _checked(result: Any, pools: list[Array], num_logits: Any) -> tuple[Array, list[Array]]:
    match result:
        case (Array() as logits, [*updated]) if _types(updated) == _types(pools):
            if logits.ndim != 2 or logits.shape[0] != num_logits:
                raise HloserveError(
                    f"the step's logits are {logits.shape}, but must be (L, vocab); keep only "
                    "the wanted rows with ops.select_rows(x, batch.logits_indices)"
                )
            return logits.astype(jnp.float32), updated
    raise HloserveError(
        f"the step must return (logits, pools), with all {len(pools)} pools in the order, shape "
        "and dtype that they came in"
    )


def _types(arrays: Sequence[Any]) -> list[Any]:
    return [(array.shape, array.dtype) if isinstance(array, Array) else None for array in arrays]


def _check(module: ir.Module, parameters: Sequence[ShapeDtypeStruct], max_model_len: int) -> None:
    def size(dim: Any) -> int:
        name, _, more = str(dim).partition(" + ")
        return _TRIAL_SIZES[name] + int(more or 0) if name in _TRIAL_SIZES else dim

    types = [TensorType(TensorType.of(p).dtype, tuple(map(size, p.shape))) for p in parameters]
    trial = specialize_shapes(mlir.parse(mlir.to_bytecode(module)), types).replacement
    mlir.remove_unused(trial)
    refuse_mixing(trial, quotes_source=True)
    refuse_short_tables(trial, max_model_len)


def _forget_paths(module: ir.Module, keeps_lines: bool) -> None:
    """Locations hold this machine's paths, which would also make equal programs differ."""
    ops = mlir.walk(module) if keeps_lines else []
    sources = list(map(mlir.source_line, ops))
    mlir.run_passes(module, "strip-debuginfo")
    for op, source in zip(ops, sources, strict=True):
        if source:
            file, _, line = source.rpartition(":")
            op.location = ir.Location.file(Path(file).name, int(line), 0)


def _annotate(module: ir.Module, names: Sequence[str], max_model_len: int) -> None:
    context = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), max_model_len)
    module.operation.attributes[CONTEXT_ATTRIBUTE] = context
    main: Any = ir.SymbolTable(module.operation)["main"]
    main.arg_attrs = [
        ir.DictAttr.get(
            {item.name: item.attr for item in old} | {NAME_ATTRIBUTE: ir.StringAttr.get(name)}
        )
        for old, name in zip(main.arg_attrs, names, strict=True)
    ]
    for index, function in enumerate(module.body.operations):
        symbol = ir.StringAttr(function.attributes["sym_name"]).value
        if mark := mark_of(symbol):
            function.attributes[OP_ATTRIBUTE] = ir.StringAttr.get(mark.to_json())
            function.attributes["no_inline"] = ir.UnitAttr.get()
            readable = f"hloserve.{mark.op}.{index}"
            ir.SymbolTable.replace_all_symbol_uses(symbol, readable, module.operation)
            ir.SymbolTable.set_symbol_name(function, readable)
