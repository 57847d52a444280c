"""A grouped matmul. A block takes some rows of one expert's run, and some of its columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.experimental.pallas.triton as triton
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from hloserve.kernels.accelerator.gpu.launch import launch, side_for
from hloserve.kernels.accelerator.matmuls import dot_rows
from hloserve.kernels.accelerator.tiles import cut_tiles


def grouped_matmul(
    x: Array,
    rows: Array | None,
    weights: Sequence[Array],
    starts: Array,
    *,
    interpret: bool = False,
) -> Sequence[Array]:
    rows = jnp.arange(len(x)) if rows is None else rows
    count, outputs, _ = weights[0].shape
    height = min(side_for(pl.cdiv(len(rows), count)), 64)
    # Short runs are bound by memory, so they take narrow tiles, for more blocks, and long reads.
    width, depth_bytes = (64, 256) if height <= 16 else (128, 128)
    width //= len(weights)
    plan = jnp.stack(cut_tiles(starts, len(rows), height))
    return launch(
        partial(_grouped_matmul, tile=(height, width, depth_bytes // x.dtype.itemsize)),
        [jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32) for _ in weights],
        # Neighbouring blocks share their rows, and then their expert, so both stay in the cache.
        (plan.shape[1] * pl.cdiv(outputs, width),),
        interpret,
        num_stages=3,
    )(x, rows, plan, list(weights))


def _grouped_matmul(
    x_ref: Any,
    rows_ref: Any,
    plan_ref: Any,
    weight_refs: Sequence[Any],
    *out_refs: Any,
    tile: tuple[int, int, int],
) -> None:
    (height, width, depth), (_, outputs, inputs) = tile, weight_refs[0].shape
    index, part = divmod(pl.program_id(0), pl.cdiv(outputs, width))
    expert, first, count = (plan_ref[field, index] for field in range(3))
    places, columns = first + jnp.arange(height)[:, None], part * width + jnp.arange(width)
    is_row, is_column = places < first + count, columns < outputs

    @pl.when(count > 0)
    def multiply() -> None:
        rows = triton.load(rows_ref.at[places], mask=is_row, other=0)

        def add(turn: Array, sums: list[Array]) -> list[Array]:
            features = turn * depth + jnp.arange(depth)[None, :]
            x = triton.load(x_ref.at[rows, features], mask=is_row & (features < inputs), other=0.0)
            place, mask = (expert, columns[:, None], features), is_column[:, None]
            return [
                total
                + dot_rows(
                    x, triton.load(ref.at[place], mask=mask & (features < inputs), other=0.0)
                )
                for total, ref in zip(sums, weight_refs, strict=True)
            ]

        zeros = [jnp.zeros((height, width), jnp.float32) for _ in weight_refs]
        sums = lax.fori_loop(0, pl.cdiv(inputs, depth), add, zeros)
        for ref, total in zip(out_refs, sums, strict=True):
            triton.store(ref.at[places, columns[None, :]], total, mask=is_row & is_column[None, :])
