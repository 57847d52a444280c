"""A grouped matmul, by JAX's Megablox kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox import gmm

from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator.matmuls import precision_for
from hloserve.kernels.accelerator.tpu.limits import LANES, round_up

LONGEST_SIDE = 1024  # two f32 tiles of weights then take half of the default VMEM


def obstacle(weights: Sequence[TensorType]) -> str | None:
    return "TPU kernels cannot read f16" if any(w.dtype == "f16" for w in weights) else None


def grouped_matmul(
    x: Array,
    rows: Array | None,
    weights: Sequence[Array],
    starts: Array,
    *,
    interpret: bool = False,
) -> Sequence[Array]:
    x = x if rows is None else x[rows]
    height, (_, outputs, inputs) = min(round_up(len(x), 16), 128), weights[0].shape
    padded = jnp.pad(x, ((0, -len(x) % height), (0, 0)))
    settings = {"tiling": (height, _side(inputs), _side(outputs)), "transpose_rhs": True}
    sizes = jnp.diff(starts, prepend=0)  # the rows before the first run are a group with no matrix
    settings |= {"group_offset": jnp.int32(1), "interpret": interpret}
    with jax.default_matmul_precision(precision_for(weights[0])):
        return [gmm(padded, weight, sizes, **settings)[: len(x)] for weight in weights]


def _side(size: int) -> int:
    """Of the fewest tiles, as nearly equal as whole lanes allow."""
    count = -(-size // LONGEST_SIDE)
    return size if count == 1 else round_up(-(-size // count), LANES)
