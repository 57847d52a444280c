"""Traces a step with symbolic shapes, and writes what the contract needs into the module."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import (
    CACHE_NAMES,
    CACHE_ROLES,
    NAME_ATTRIBUTE,
    OP_ATTRIBUTE,
    OPTIONAL_ROLES,
    CacheKind,
    Result,
    Role,
)
from hloserve.hlo_tools.formats import Quantized
from hloserve.hlo_tools.mlir import ir
from hloserve.hlo_tools.passes.specialize import specialize_shapes
from hloserve.hlo_tools.roles import role_dtype, role_shape
from hloserve.hlo_tools.rows.checks import refuse_mixing, refuse_short_tables
from hloserve.hlo_tools.signature import DTYPES, TensorType
from hloserve.models.batch import Batch, Step
from hloserve.models.caches import Cache, Window, kind_of, pool_types
from hloserve.models.checkpoints.tensors import Tensor, numpy_dtype, weight_shape
from hloserve.models.marks import mark_of

_TRIAL_SIZES = {"T": 61, "R": 13, "P": 11, "L": 17, "num_blocks": 19}
_TRIAL_SIZES |= {"num_window_blocks": 23, "num_slots": 29}


def trace_program(
    step: Step,
    weights: Mapping[str, Tensor],
    kv_shapes: Sequence[Cache],
    block_size: int,
    max_model_len: int,
    keeps_lines: bool = False,
    default_model_len: int | None = None,
    embeds_size: int = 0,
    image_roles: Collection[Role] = (),
) -> bytes:
    """Returns portable StableHLO for `step`, which gets its weights as a dictionary by name.

    Saved KV is found by the program's bytes, so with `keeps_lines` a moved line loses it.
    """
    t, r, p, num_logits, *counts = jax.export.symbolic_shape(", ".join(_TRIAL_SIZES))
    sizes = {"T": t, "R": r, "P": p, "L": num_logits, "D": embeds_size}
    kinds = list(map(kind_of, kv_shapes))
    unused = OPTIONAL_ROLES - {role for kind in kinds for role in CACHE_ROLES.get(kind, ())}
    unused -= {Role.INPUT_EMBEDS, *image_roles} if embeds_size else set()
    unused -= set() if kv_shapes else {Role.TOKEN_TYPE_IDS}
    roles = [role for role in Role if role not in unused]
    batch = [ShapeDtypeStruct(role_shape(role, sizes), DTYPES[role_dtype(role)]) for role in roles]
    pools = pool_types(kv_shapes, dict(zip(CacheKind, counts, strict=True)), block_size)
    arrays = [ShapeDtypeStruct(tensor.shape, numpy_dtype(tensor)) for tensor in weights.values()]

    def main(batch: list[Array], pools: list[Any], arrays: list[Array]) -> Any:
        pairs = zip(weights.items(), arrays, strict=True)
        result = step(
            {name: Quantized(a, t.format) if t.format else a for (name, t), a in pairs},
            Batch(**dict(zip(roles, batch, strict=True))),
            list(pools),
        )
        return _checked(result, pools, num_logits)

    jitted = jax.jit(main, donate_argnums=1, keep_unused=True)
    # With one platform there is no platform index, and the marked ops lower alike on all.
    exported = jax.export.export(jitted, platforms=["cpu"])(batch, pools, arrays)
    buffers = (f"{CACHE_NAMES[kind]}[{index}]" for index, kind in enumerate(kinds))
    names = [*map(str, roles), *buffers, *weights]
    window = max((cache.window for cache in kv_shapes if isinstance(cache, Window)), default=0)
    facts: dict[str, Any] = {
        "max_model_len": max_model_len,
        "default_model_len": default_model_len,
        "window": window,
        "stored_bits": _stored_bits(weights),
    }
    outputs, _ = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    facts["outputs"] = " ".join(outputs) if isinstance(outputs, dict) else None
    with mlir.context():
        module = mlir.parse(exported.mlir_module())
        _annotate(module, names, facts)
        _refuse_wrong_answers(module, jax.tree.leaves([batch, pools, arrays]), max_model_len)
        _forget_paths(module, keeps_lines)
        return mlir.to_portable(module)


def _stored_bits(weights: Mapping[str, Tensor]) -> int | None:
    sizes: Counter[int] = Counter()
    for tensor in weights.values():
        if tensor.format:
            sizes[tensor.format.bits] += math.prod(weight_shape(tensor))
    return sizes.most_common(1)[0][0] if sizes else None


def _checked(result: Any, pools: list[Any], num_logits: Any) -> tuple[Any, list[Any]]:
    if not pools:
        return _checked_encoding(result, num_logits), []
    match result:
        case ({Result.LOGITS: logits, **others}, updated):
            logits, updated = _checked((logits, updated), pools, num_logits)
            return {Result.LOGITS: logits, **others}, updated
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


def _checked_encoding(result: Any, num_logits: Any) -> dict[str, Array]:
    match result:
        case ({Result.EMBEDDING: Array(shape=(rows, int())) as x, **rest}, []) if not rest:
            name = Result.EMBEDDING
        case ({Result.SCORE: Array(shape=(rows, 1)) as x, **rest}, []) if not rest:
            name = Result.SCORE
        case _:
            raise HloserveError(
                'kv_shapes is empty, so the step must return ({"embedding": x[L, D]}, []) or '
                '({"score": x[L, 1]}, []); for logits, give (kv_heads, head_dim) for each layer'
            )
    if rows != num_logits:
        raise HloserveError(
            f"the step's {name} is {x.shape}, but must have L rows; get one for each request with "
            "ops.pool_rows(x, batch)"
        )
    return {name: x.astype(jnp.float32)}


def _types(arrays: Sequence[Any]) -> list[Any]:
    def type_of(array: Any) -> Any:
        return (array.shape, array.dtype) if isinstance(array, Array) else None

    return jax.tree.map(type_of, list(arrays))


def _refuse_wrong_answers(
    module: ir.Module, parameters: Sequence[ShapeDtypeStruct], max_model_len: int
) -> None:
    """The checks need static shapes, so they run on a copy that has the trial sizes."""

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


def _annotate(module: ir.Module, names: Sequence[str], facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        if value:
            module.operation.attributes[f"hloserve.{name}"] = mlir.to_attribute(value)
    main = mlir.function(module)
    main.arg_attrs = [
        ir.DictAttr.get(
            {item.name: item.attr for item in old} | {NAME_ATTRIBUTE: ir.StringAttr.get(name)}
        )
        for old, name in zip(main.arg_attrs, names, strict=True)
    ]
    for index, function in enumerate(module.body.operations):
        symbol = mlir.attribute(function, "sym_name")
        if mark := mark_of(symbol):
            function.attributes[OP_ATTRIBUTE] = ir.StringAttr.get(mark.to_json())
            function.attributes["no_inline"] = ir.UnitAttr.get()
            readable = f"hloserve.{mark.op}.{index}"
            ir.SymbolTable.replace_all_symbol_uses(symbol, readable, module.operation)
            ir.SymbolTable.set_symbol_name(function, readable)
