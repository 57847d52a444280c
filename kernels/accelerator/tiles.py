"""Cuts ragged runs of rows, such as requests' tokens, into the tiles that a kernel walks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Tiles(NamedTuple):
    """A vector of each, for the most tiles that there can be. The empty ones come last."""

    run: Array
    first_row: Array
    num_rows: Array


def cut_tiles(starts: Array, num_rows: int, size: int, aligned: bool = False) -> Tiles:
    """Run `i` is `starts[i]` to `starts[i + 1]`. No `aligned` tile spans a multiple of `size`."""
    origins = starts[:-1] // size * size if aligned else starts[:-1]
    counts = jnp.where(jnp.diff(starts) > 0, -((origins - starts[1:]) // size), 0)
    ends = jnp.cumsum(counts)
    tiles = jnp.arange(min(num_rows, num_rows // size + len(counts)))
    run = jnp.minimum((tiles[:, None] >= ends).sum(axis=-1), len(counts) - 1)
    origin = origins[run] + (tiles - (ends - counts)[run]) * size
    first, end = jnp.maximum(origin, starts[run]), jnp.minimum(origin + size, starts[run + 1])
    return Tiles(run, first, jnp.where(tiles < ends[-1], end - first, 0))


def real_starts(starts: Array, distribution: Array) -> Array:
    """`query_start_loc`, with every row past the last request empty."""
    return jnp.minimum(starts, starts[distribution[2]])


def zero_padding(x: Array, num_real: Array) -> Array:
    """No kernel writes those rows."""
    return jnp.where((jnp.arange(len(x)) < num_real).reshape(-1, *[1] * (x.ndim - 1)), x, 0)
