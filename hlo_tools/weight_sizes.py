"""The memory that weights take, and what to do if they take too much."""

import math
from collections.abc import Sequence

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.signature import Parameter

_QUANTIZED_BYTES = {"int8": 8.25 / 8, "int4": 5.25 / 8}  # int4 keeps its tables in 8 bits


def weight_bytes(weights: Sequence[Parameter], quantization: str | None) -> int:
    if quantization is None:
        return sum(p.type.size_bytes for p in weights)
    return int(sum(math.prod(p.type.shape) for p in weights) * _QUANTIZED_BYTES[quantization])


def no_room(
    weights: Sequence[Parameter], options: SessionOptions, missing_bytes: int
) -> HloserveError:
    """The error for weights that leave no memory for even one block."""
    size = weight_bytes(weights, options.quantization)
    if options.platform in (None, "cpu"):
        sizes = {name: weight_bytes(weights, name) for name in _QUANTIZED_BYTES}
        ways = [
            f"--quantization={name} ({describe_bytes(n)})"
            for name, n in sizes.items()
            if n < size
            and all(p.type.dtype != "ui8" for p in weights)  # which are quantised already
        ]
    else:
        ways = ["more devices with --tensor_parallel_size", "--platform=cpu with --quantization"]
    return HloserveError(
        f"the weights take {describe_bytes(size)}, and running them needs "
        f"{describe_bytes(missing_bytes)} more memory than is free; free some, or use "
        f"{' or '.join([*ways, 'a smaller model'])}"
    )


def describe_bytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
