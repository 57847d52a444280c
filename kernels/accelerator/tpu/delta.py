"""The gated delta rule. The grid walks the real tokens, with one request's state in VMEM."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator.delta import Step
from hloserve.kernels.accelerator.tpu.limits import LANES, VMEM_BYTES, VMEM_LIMIT_BYTES

_GOES_ON = -2  # in place of a slot to read, for a token that is not its request's first


def pool_type(contract: TensorType, key_heads: int) -> TensorType:
    """Narrow heads that share their keys lie side by side, and act as one."""
    slots, heads, key_dim, value_dim = contract.shape
    count = math.gcd(heads // key_heads, LANES // math.gcd(LANES, value_dim))
    return TensorType(contract.dtype, (slots, heads // count, key_dim, count * value_dim))


def obstacle(pool: TensorType) -> str | None:
    *_, key_dim, value_dim = pool.shape
    if key_dim % 8 or value_dim % LANES:  # XLA would copy the pool into a padded layout
        return f"the TPU kernel needs keys in multiples of 8, and values that fill {LANES} lanes"
    if 4 * math.prod(pool.shape[1:]) > VMEM_BYTES // 2:
        return f"the TPU kernel needs a state of at most {VMEM_BYTES >> 21} MiB on each device"
    return None


def walk(
    step: Step,
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    rate: Array,
    pool: Array,
    starts: Array,
    reads: Array,
    writes: Array,
    *,
    interpret: Any = False,
) -> tuple[Array, Array]:
    def by_token(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda token, *_: (token, *[0] * (x.ndim - 1)))

    firsts = jnp.where(jnp.diff(starts) > 0, starts[:-1], len(v))
    sources = jnp.full(len(v), _GOES_ON).at[firsts].set(jnp.maximum(reads, -1), mode="drop")
    # Each operand is laid out along the axis of the state that it meets, so the kernel turns none.
    columns = jnp.concatenate([q, k], axis=1).mT
    rows = jnp.stack(jnp.broadcast_arrays(v, decay[..., None], rate[..., None]), axis=1)
    rows = rows.reshape(*rows.shape[:2], -1, pool.shape[-1])
    in_place = pl.BlockSpec(memory_space=pl.ANY)
    read, pool = pl.pallas_call(
        partial(_gated_delta, step),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (rows[:, 0], pool)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(starts[-1],),
            in_specs=[by_token(columns), by_token(rows), in_place],
            out_specs=[by_token(rows[:, 0]), in_place],
            scratch_shapes=[pltpu.VMEM(pool.shape[1:], pool.dtype), pltpu.SemaphoreType.DMA],
        ),
        input_output_aliases={4: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary"], vmem_limit_bytes=VMEM_LIMIT_BYTES
        ),
        interpret=interpret,
        name="hloserve_gated_delta",
    )(sources, writes, columns, rows, pool)
    return read.reshape(v.shape), pool


def _gated_delta(step: Step, *refs: Any) -> None:
    sources_ref, writes_ref, columns_ref, rows_ref, _, out_ref, pool_ref, state_ref, done = refs
    source, target = sources_ref[pl.program_id(0)], writes_ref[pl.program_id(0)]
    heads, key_heads = state_ref.shape[0], columns_ref.shape[1] // 2

    def copy(origin: Any, destination: Any) -> None:
        transfer = pltpu.make_async_copy(origin, destination, done)
        transfer.start()
        transfer.wait()

    @pl.when(source == -1)
    def clear() -> None:
        state_ref[...] = jnp.zeros(state_ref.shape, state_ref.dtype)

    pl.when(source >= 0)(lambda: copy(pool_ref.at[source], state_ref))
    for head in range(heads):
        key_head, row = head * key_heads // heads, pl.ds(head, 1)
        q, k = (columns_ref[:, pl.ds(column, 1)] for column in (key_head, key_heads + key_head))
        token = (rows_ref[field, row, :] for field in range(3))
        state_ref[head], out_ref[row, :] = step(state_ref[head], q, k, *token)
    pl.when(target >= 0)(lambda: copy(state_ref, pool_ref.at[target]))
