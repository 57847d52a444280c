"""Checks an op's operands while tracing, since a kernel would misread what JAX would broadcast."""

from typing import Any

from jax import Array

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Op

_DTYPES = {
    "f32": ("float32",),
    "f16": ("float16",),
    "i32": ("int32",),
    "weight": ("bfloat16", "float16", "float32"),
}


def check_operands(op: Op, **operands: tuple[Array | None, str]) -> list[Array]:
    """Returns the operands that are present, if each fits its form, such as "f32 T 2 D"."""
    sizes: dict[str, Any] = {}
    present = []
    for name, (array, form) in operands.items():
        if array is None:
            continue
        kind, *axes = form.split()
        expected = [int(axis) if axis.isdigit() else sizes.get(axis) for axis in axes]
        fits = len(axes) == len(array.shape) and all(
            size is None or size == actual
            for size, actual in zip(expected, array.shape, strict=True)
        )
        if not fits or str(array.dtype) not in _DTYPES[kind]:
            wanted = [
                f"{axis}={sizes[axis]}" if axis in sizes and str(sizes[axis]) != axis else axis
                for axis in axes
            ]
            raise HloserveError(
                f"{op}: {name} is {array.dtype}[{', '.join(map(str, array.shape))}], but it must "
                f"be [{', '.join(wanted)}] of {' or '.join(_DTYPES[kind])}"
            )
        sizes.update(zip(axes, array.shape, strict=True))
        present.append(array)
    return present
