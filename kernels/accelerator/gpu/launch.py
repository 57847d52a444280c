"""What all Triton kernels share."""

from collections.abc import Callable
from typing import Any

import jax.experimental.pallas.triton as triton
from jax.experimental import pallas as pl

MIN_SIDE = 16  # of a Triton matmul


def side_for(size: int) -> int:
    return max(pl.next_power_of_2(size), MIN_SIDE)


def launch(
    kernel: Callable[..., None],
    results: Any,
    grid: tuple[int, ...],
    interpret: bool,
    *,
    num_warps: int = 4,
    num_stages: int = 2,
    **settings: Any,
) -> Callable[..., Any]:
    return pl.pallas_call(
        kernel,
        results,
        grid=grid,
        interpret=interpret,
        compiler_params=triton.CompilerParams(num_warps=num_warps, num_stages=num_stages),
        name=f"hloserve{getattr(kernel, 'func', kernel).__name__}",
        **settings,
    )
