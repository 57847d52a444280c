"""Tensor parallelism: rewrites a program into what each of several devices runs.

Marked ops say how they split. Every split result is gathered at once, and ops that can work on a
part look through that gather. The gathers that nobody needs then vanish, and the rest keep plain
ops right. The KV pool is only ever seen in parts.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir, reference
from hloserve.hlo_tools.contract import OP_ATTRIBUTE, Shard
from hloserve.hlo_tools.entry import (
    marked_calls,
    parameters_by_value,
    private_pools,
    write_parameters,
)
from hloserve.hlo_tools.formats import Format
from hloserve.hlo_tools.mlir import Operation, Value, ir, stablehlo
from hloserve.hlo_tools.ops import Form, Mark, Op
from hloserve.hlo_tools.passes.pipeline import Fetch, Outcome
from hloserve.hlo_tools.rows.analysis import Known
from hloserve.hlo_tools.rows.lanes import kind_of, lanes_of
from hloserve.hlo_tools.signature import TensorType

# The plain ops of activations, gates and head layouts. Any other gets its operands gathered.
_SPLITTING = """
    add clamp concatenate convert divide exponential logistic maximum minimum multiply negate slice
    square subtract tanh transpose
""".split()  # noqa: SIM905
_HEAD_NAMES = {Op.PAGED_ATTENTION: "KV heads", Op.GATED_DELTA: "linear-attention heads"}


def shard(module: mlir.Module, count: int) -> Outcome:
    marks, sharder = dict(marked_calls(module)), _Sharder(module, count)
    head_counts = {
        (op.operands[index].type.shape[1], _HEAD_NAMES.get(mark.op, "heads"))
        for op, mark in marks.items()
        if mark.shard is Shard.HEAD
        for index, form in enumerate(mark.op.activations)
        if form.has_rows and {"H", "KH"} & {*form.axes}
    }
    if not head_counts:
        raise HloserveError(
            f"tensor_parallel_size is {count}, but the program has no attention marked to shard by "
            "head; build it from hloserve.models.ops, or leave the option out"
        )
    for heads, name in sorted(head_counts):
        if heads % count:
            common = math.gcd(*(each for each, _ in head_counts))
            sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
            raise HloserveError(
                f"tensor_parallel_size is {count}, which does not divide the model's {heads} "
                f"{name}; choose one of {sizes}"
            )
    for op, mark in [(op, marks.get(op)) for op in mlir.body(module)]:
        with ir.InsertionPoint(op):
            results = sharder.marked(op, mark) if mark else sharder.plain(op)
        if results:
            mlir.replace(op, results)
            sharder.outcome.changes[f"{mark.op if mark else 'plain'} ops split {count} ways"] += 1
    return sharder.finish()


def as_row_wise(op: Operation) -> Known | None:
    """For a `RowAnalysis`: the collectives keep rows apart, as an activation does."""
    is_collective = op.name in ("stablehlo.all_gather", "stablehlo.all_reduce")
    return (Op.GATED_ACTIVATION, list(op.operands)) if is_collective else None


class _Sharder:
    def __init__(self, module: mlir.Module, count: int) -> None:
        self._module, self._count, self.outcome = module, count, Outcome()
        self._parameters = parameters_by_value(module)
        self._private = private_pools(module)
        self._functions = mlir.Functions(module, "cpu")
        self._parts: dict[Value, Value] = {}  # from a gathered value to its part, cut along axis 1
        self._uses: Counter[Value] = Counter()  # of parameters, as parts
        self._groups = ir.DenseElementsAttr.get(np.arange(count, dtype=np.int64)[None])

    def plain(self, op: Operation) -> list[Value]:
        """Runs on parts, if an operand is one and the op treats each index of axis 1 by itself."""
        parts = {i: self._parts[v] for i, v in enumerate(op.operands) if v in self._parts}
        if not parts or len(op.results) != 1 or len(shape := mlir.type_of(op.result).dims) < 2:
            return []
        if op.name == "stablehlo.reshape":
            if shape[0] != parts[0].type.shape[0] or op.result.type.shape[1] % self._count:
                return []
            return [self._gather(mlir.reshape(parts[0], self._cut(op.result, 1).shape))]
        lanes = lanes_of(op) if kind_of(op) in _SPLITTING else None
        axes = next((lane.operand_axes for lane in lanes or () if lane.result_axis == 1), {})
        if set(axes.values()) != {1} or not parts.keys() <= axes.keys():
            return []
        operands = [self._part(v) if i in axes else v for i, v in enumerate(op.operands)]
        copy, type = op.clone(), self._cut(op.result, 1)
        for index, value in enumerate(operands):
            copy.operands[index] = value
        copy.result.set_type(mlir.to_ir(type))
        if op.name == "stablehlo.slice":
            first, _, *rest = op.attributes["limit_indices"]
            limits = [first, type.shape[1], *rest]
            copy.attributes["limit_indices"] = ir.DenseI64ArrayAttr.get(limits)
        return [self._gather(copy.result)]

    def marked(self, op: Operation, mark: Mark) -> list[Value]:
        """The values that replace the call's results, or none if every device runs all of it."""
        names = mark.op.shards.get(mark.shard, "").split()
        forms = dict(zip(range(len(op.operands)), mark.op.operands, strict=False))
        axes = {i: _axis(form, op.operands[i], names) for i, form in forms.items()}
        cuts = {index: axis for index, axis in axes.items() if axis is not None}
        if not cuts or not self._can_cut(op, mark, cuts):
            return []
        operands = list(op.operands)
        for index, axis in cuts.items():
            value = operands[index]
            if forms[index].has_rows:
                operands[index] = self._part(value)
            elif index != mark.op.pool or mlir.producer(value) is None:  # else it is cut already
                operands[index] = self._parameter(value, axis)
        if _axis(mark.op.result, op.results[0], names) is not None:
            part, *pool = self._call(mark, operands)
            return [self._gather(part), *pool]
        if mark.op is Op.EMBEDDING:  # each device looks up the ids that fall in its part
            table, ids = operands
            local_ids = partial(_local_ids, table.type.shape[0])
            local, is_mine = self._trace(local_ids, [ids, stablehlo.replica_id()])
            (found,) = self._call(mark, [table, local])
            return [self._sum(*self._trace(_keep_rows, [found, is_mine]))]
        last = mark.op.operands[len(operands) - 1].name  # a bias is added once, after the sum
        bias = [operands.pop()] if last in ("bias?", "down_bias?") else []
        total = self._sum(*self._call(mark, operands))
        if last == "down_bias?":
            return self._trace(reference.add_expert_biases, [total, *bias, *operands[1:3]])
        return self._trace(jnp.add, [total, *bias]) if bias else [total]

    def _can_cut(self, op: Operation, mark: Mark, cuts: Mapping[int, int]) -> bool:
        if mark.shard is Shard.HEAD:  # a pool exists only in parts, so such an op has no choice
            if mark.op.pool and op.results[1] not in self._private:
                raise HloserveError("tensor_parallel_size needs pools that only attention uses")
            return True
        return all(
            op.operands[index] in self._parts or mark.shard is not Shard.NONE
            if mark.op.operands[index].has_rows
            else self._divides(op.operands[index], axis, mark.format_of(index))
            for index, axis in cuts.items()
        )

    def finish(self) -> Outcome:
        for value, parameter in self._parameters.items():
            if parameter.shard_axis is not None and len(mlir.users(value)) > self._uses[value]:
                raise HloserveError(f"{parameter} is sharded by one op, but used whole by another")
        write_parameters(self._module, tuple(self._parameters.values()))
        self._module.operation.attributes["mhlo.num_replicas"] = ir.Attribute.parse(
            f"{self._count} : i32"
        )
        mlir.inline(self._module)
        return self.outcome

    def _divides(self, weight: Value, axis: int, format: Format | None) -> bool:
        parameter = self._parameters.get(weight)
        unit = format.block_bytes if format and axis == len(weight.type.shape) - 1 else 1
        if parameter and parameter.type.shape[axis] % (self._count * unit) == 0:
            return True
        self.outcome.left[f"weights that are computed, or do not divide by {self._count}"] += 1
        return False

    def _cut(self, value: Value, axis: int) -> TensorType:
        type = mlir.type_of(value)
        return replace(
            type, dims=tuple(n // self._count if i == axis else n for i, n in enumerate(type.shape))
        )

    def _parameter(self, value: Value, axis: int) -> Value:
        parameter = self._parameters.get(value)
        if parameter is None or parameter.shard_axis not in (None, axis):
            raise HloserveError(
                f"{parameter or 'a value computed in the step'} cannot be sharded as its op is "
                "marked; hand each sharded op its own parameters, as they are stored"
            )
        self._uses[value] += 1
        if parameter.shard_axis is None:
            value.set_type(mlir.to_ir(self._cut(value, axis)))
            self._parameters[value] = replace(parameter, shard_axis=axis)
            name = parameter.name or ""
            self.outcome.weights[name] = partial(_slice_weight, name, axis, self._count)
        return value

    def _part(self, value: Value) -> Value:
        if value in self._parts:
            return self._parts[value]
        size = self._cut(value, 1).shape[1]
        return self._trace(partial(_own_part, size), [value, stablehlo.replica_id()])[0]

    def _trace(self, run: object, operands: Sequence[Value]) -> list[Value]:
        return list(self._functions.call("shard", run, operands).results)

    def _call(self, mark: Mark, operands: Sequence[Value]) -> list[Value]:
        attributes = {
            OP_ATTRIBUTE: mlir.to_attribute(mark.to_json()),
            "no_inline": ir.UnitAttr.get(),
        }
        return list(
            self._functions.call(f"hloserve.{mark.op}", mark.run, operands, attributes).results
        )

    def _gather(self, part: Value) -> Value:
        type = mlir.type_of(part)
        rows, width, *rest = type.shape
        whole = mlir.to_ir(replace(type, dims=(rows, width * self._count, *rest)))
        gathered = stablehlo.AllGatherOp([whole], [part], 1, self._groups).result
        self._parts[gathered] = part
        return gathered

    def _sum(self, value: Value) -> Value:
        op = stablehlo.AllReduceOp([value.type], [value], self._groups)
        scalar = mlir.to_ir(TensorType("f32", ()))
        block = op.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(block):
            stablehlo.return_([stablehlo.add(*block.arguments)])
        return op.result


def _axis(form: Form, value: Value, names: Sequence[str]) -> int | None:
    axes = form.axes_of(len(value.type.shape))
    return next((index for index, axis in enumerate(axes) if axis in names), None)


def _slice_weight(name: str, axis: int, count: int, fetch: Fetch, rank: int) -> np.ndarray:
    return np.split(fetch(name), count, axis)[rank]


def _local_ids(rows: int, ids: Array, rank: Array) -> tuple[Array, Array]:
    return ids % rows, ids // rows == rank.astype(jnp.int32)


def _keep_rows(rows: Array, wanted: Array) -> Array:
    return jnp.where(wanted[:, None], rows, 0)


def _own_part(size: int, whole: Array, rank: Array) -> Array:
    return lax.dynamic_slice_in_dim(whole, rank * size, size, axis=1)
