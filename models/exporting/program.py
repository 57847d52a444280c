"""Traces a step with symbolic shapes, and writes what the contract needs into the module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager
from jax.interpreters.mlir import make_ir_context

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CONTEXT_ATTRIBUTE, NAME_ATTRIBUTE, OP_ATTRIBUTE
from hloserve.models.batch import Batch
from hloserve.models.checkpoints.tensors import DTYPES, Tensor
from hloserve.models.marks import mark_of

STABLEHLO_VERSION = "1.13.0"  # the oldest supported jaxlib reads it, whichever jaxlib writes

# (weights, batch, one pool a layer) -> (logits, pools)
Step = Callable[[Any, Batch, list[Array]], tuple[Array, Sequence[Array]]]


def trace_program(
    step: Step,
    weights: Mapping[str, Tensor],
    kv_shapes: Sequence[tuple[int, int]],
    block_size: int,
    max_model_len: int,
) -> bytes:
    """Returns portable StableHLO for `step`, which gets its weights as a dictionary by name."""
    t, r, p, num_logits, num_blocks = jax.export.symbolic_shape("T, R, P, L, num_blocks")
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
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(exported.mlir_module())
        _annotate(module, names, max_model_len)
        # Locations hold this machine's paths, and would make equal programs differ.
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        # Only the mixed form can hold a unit attribute, which no_inline is.
        return mlir.serialize_portable_artifact(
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
