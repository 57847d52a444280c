"""Along which axes each plain op treats every index by itself.

A lane is such an axis of the results, with the axis of each operand that runs beside it. An op is
row-wise if the token axis is a lane; it mixes tokens if it is none.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.mlir import Operation, stablehlo
from hloserve.hlo_tools.rows.indices import counting_axis, index_columns

Shape = tuple[int, ...]


class Lane(NamedTuple):
    result_axis: int
    operand_axes: dict[int, int]  # by the operand's index; the others are the same for every index


_ELEMENTWISE = """
    abs acos acosh add and asin asinh atan atan2 atanh bessel_i1e bitcast_convert cbrt ceil clamp
    compare complex convert cosh cosine count_leading_zeros digamma divide erf erf_inv erfc
    exponential exponential_minus_one floor imag is_finite lgamma log log_plus_one logistic map
    maximum minimum multiply negate next_after not or polygamma popcnt power real reduce_precision
    remainder round_nearest_afz round_nearest_even rsqrt select Sharding shift_left
    shift_right_arithmetic shift_right_logical sign sine sinh sqrt square subtract tan tanh xor zeta
""".split()  # noqa: SIM905


def kind_of(op: Operation) -> str:
    """Its name without the dialect. XLA's own ops may come as custom calls."""
    return (mlir.attribute(op, "call_target_name") or op.name).rpartition(".")[2]


def lanes_of(op: Operation, period: int = 0) -> list[Lane] | None:
    """None for an unknown op. Cutting and joining at multiples of `period` keep a lane."""
    kind, shapes = kind_of(op), [mlir.type_of(value).shape for value in op.operands]
    result = mlir.type_of(op.results[0]).shape

    def aligned(axes: Iterable[int]) -> list[Lane]:
        return [Lane(a, {i: a for i, s in enumerate(shapes) if a < len(s)}) for a in axes]

    def all_but(changed: Callable[[int], Any]) -> list[Lane]:
        return aligned(axis for axis in range(len(result)) if not changed(axis))

    def listed(name: str) -> list[int]:
        return [int(each) for each in op.attributes[name]] if name in op.attributes else []

    def splits_rows(*bounds: int) -> bool:
        return not period or any(bound % period for bound in bounds)

    match kind:
        case _ if kind in _ELEMENTWISE:
            return all_but(lambda axis: axis >= max(map(len, shapes)))
        case "constant":
            return all_but(lambda _: not op.attributes["value"].is_splat)
        case "iota":
            return all_but(lambda axis: axis == mlir.attribute(op, "iota_dimension"))
        case "broadcast_in_dim":
            places = enumerate(listed("broadcast_dimensions"))
            kept = {to: {0: axis} for axis, to in places if shapes[0][axis] == result[to]}
            return [Lane(axis, kept.get(axis, {})) for axis in range(len(result))]
        case "transpose":
            return [Lane(to, {0: axis}) for to, axis in enumerate(listed("permutation"))]
        case "reverse":
            return all_but(lambda axis: axis in listed("dimensions"))
        case "sort":
            return all_but(lambda axis: axis == mlir.attribute(op, "dimension") % len(result))
        case "concatenate":
            joined = mlir.attribute(op, "dimension")
            return all_but(lambda a: a == joined and splits_rows(*(s[a] for s in shapes)))
        case "slice":
            starts, limits, strides = map(listed, ("start_indices", "limit_indices", "strides"))
            return all_but(
                lambda a: (
                    result[a] != shapes[0][a]
                    and (strides[a] > 1 or splits_rows(starts[a], limits[a]))
                )
            )
        case "pad":
            amounts = map(listed, ("edge_padding_low", "edge_padding_high", "interior_padding"))
            return all_but(np.any(list(amounts), axis=0).__getitem__)
        case "dynamic_slice":
            return all_but(lambda axis: result[axis] != shapes[0][axis])
        case "dynamic_update_slice":
            return all_but(lambda axis: result[axis] != shapes[1][axis])
        case "reduce":
            kept_axes = [axis for axis in range(len(shapes[0])) if axis not in listed("dimensions")]
            return [lane._replace(result_axis=to) for to, lane in enumerate(aligned(kept_axes))]
        case "reduce_window":
            padded = np.zeros(len(result), bool)
            if "padding" in op.attributes:
                padded |= mlir.integers(op, "padding").any(axis=-1)
            sizes = listed("window_dimensions")
            return all_but(lambda a: sizes[a] > 1 or padded[a] or result[a] != shapes[0][a])
        case "top_k" | "topk" | "TopK":
            return aligned(range(len(result) - 1))
        case "cholesky" | "triangular_solve":
            return aligned(range(len(result) - 2))
        case "fft":
            return aligned(range(len(result) - len(listed("fft_length"))))
        case "dot" | "dot_general":
            return _dot(op, *shapes)
        case "convolution":
            return _convolution(op)
        case "gather":
            return _gather(op, shapes, result)
        case "scatter":
            return _scatter(op, shapes)
    return None


def dot_axes(op: Operation) -> tuple[list[list[int]], list[list[int]]]:
    """Each operand's batch axes, and the axes that it is summed over."""
    if op.name == "stablehlo.dot":
        return [[], []], [[len(mlir.type_of(op.operands[0]).dims) - 1], [0]]
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    return (
        [numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions],
        [numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions],
    )


def _dot(op: Operation, *shapes: Shape) -> list[Lane]:
    batch, summed = dot_axes(op)
    members = [dict(enumerate(pair)) for pair in zip(*batch, strict=True)]
    for side, shape in enumerate(shapes):
        members += [{side: a} for a in range(len(shape)) if a not in batch[side] + summed[side]]
    return [Lane(axis, each) for axis, each in enumerate(members)]


def _convolution(op: Operation) -> list[Lane] | None:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    if mlir.attribute(op, "batch_group_count") != 1:
        return None
    lanes = [Lane(numbers.output_batch_dimension, {0: numbers.input_batch_dimension})]
    shapes = [mlir.type_of(value).shape for value in (*op.operands, op.result)]
    is_padded = "padding" in op.attributes and mlir.integers(op, "padding").any()
    for axis, window, to in zip(
        numbers.input_spatial_dimensions,
        numbers.kernel_spatial_dimensions,
        numbers.output_spatial_dimensions,
        strict=True,
    ):
        if shapes[1][window] == 1 and shapes[0][axis] == shapes[2][to] and not is_padded:
            lanes.append(Lane(to, {0: axis}))
    return lanes


def _paired_axes(
    op: Operation, batching: Iterable[tuple[int, int]], indexed: list[int], vector: int
) -> list[tuple[int, int | None]]:
    """Each batch axis of the indices, with the operand's axis that runs beside it, if any.

    `x[arange(T), ids]` pairs them too, though it spells the pairing out as an index.
    """
    shape, operand = (mlir.type_of(op.operands[i]).shape for i in (1, 0))
    pairs: dict[int | None, int] = dict(batching)
    for axis, column in zip(indexed, index_columns(op.operands[1], vector), strict=False):
        if (counted := counting_axis(column)) is not None and shape[counted] == operand[axis]:
            pairs.setdefault(counted, axis)
    return [(axis, pairs.get(axis)) for axis in range(len(shape)) if axis != vector]


def _gather(op: Operation, shapes: list[Shape], result: Shape) -> list[Lane]:
    n = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    sizes, dropped = list(op.attributes["slice_sizes"]), n.collapsed_slice_dims
    batching = zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True)
    pairs = _paired_axes(op, batching, n.start_index_map, n.index_vector_dim)
    places = [axis for axis in range(len(result)) if axis not in n.offset_dims]
    lanes = [
        Lane(to, {1: axis} if other is None else {0: other, 1: axis})
        for to, (axis, other) in zip(places, pairs, strict=True)
        if other is None or sizes[other] == 1
    ]
    sliced = [a for a in range(len(sizes)) if a not in dropped + n.operand_batching_dims]
    windows = zip(n.offset_dims, sliced, strict=True)
    return lanes + [Lane(to, {0: axis}) for to, axis in windows if sizes[axis] == shapes[0][axis]]


def _scatter(op: Operation, shapes: list[Shape]) -> list[Lane] | None:
    if len(shapes) != 3:
        return None
    n = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    indexed, dropped = n.scattered_dims_to_operand_dims, n.inserted_window_dims
    batching = zip(n.scatter_indices_batching_dims, n.input_batching_dims, strict=True)
    pairs = _paired_axes(op, batching, indexed, n.index_vector_dim)
    places = [axis for axis in range(len(shapes[2])) if axis not in n.update_window_dims]
    lanes = [
        Lane(other, {0: other, 1: axis, 2: place})
        for place, (axis, other) in zip(places, pairs, strict=True)
        if other is not None and other in dropped + n.input_batching_dims
    ]
    written = [a for a in range(len(shapes[0])) if a not in dropped + n.input_batching_dims]
    return lanes + [
        Lane(axis, {0: axis, 2: window})
        for axis, window in zip(written, n.update_window_dims, strict=True)
        if shapes[2][window] == shapes[0][axis] and axis not in indexed
    ]
