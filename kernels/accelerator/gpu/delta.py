"""The gated delta rule. A warp keeps some columns of one head's state in its registers."""

from functools import partial
from typing import Any

import jax
import jax.experimental.pallas.triton as triton
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from hloserve.kernels.accelerator.delta import Step
from hloserve.kernels.accelerator.gpu.launch import launch

COLUMNS = 16  # 64 registers a thread for keys of 128


def walk(step: Step, *operands: Array, interpret: bool = False) -> tuple[Array, Array]:
    _, _, v, _, _, pool, _, reads, _ = operands
    return launch(
        partial(_gated_delta, step),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, pool)],
        (len(reads), v.shape[1], pl.cdiv(v.shape[2], COLUMNS)),
        interpret,
        num_warps=pl.next_power_of_2(min(pl.cdiv(pool.shape[2], 128), 8)),
        num_stages=1,
        input_output_aliases={5: 1},
    )(*operands)


def _gated_delta(step: Step, *refs: Any) -> None:
    q_ref, k_ref, v_ref, decay_ref, rate_ref, _, starts_ref, reads_ref, writes_ref = refs[:-2]
    out_ref, pool_ref = refs[-2:]
    request, head, (_, heads, key_dim, value_dim) = *map(pl.program_id, (0, 1)), pool_ref.shape
    key_head = head // (heads // k_ref.shape[1])
    rows = jnp.arange(pl.next_power_of_2(key_dim))[:, None]
    columns = pl.program_id(2) * COLUMNS + jnp.arange(COLUMNS)[None, :]
    is_row, is_column = rows < key_dim, columns < value_dim
    first, end = starts_ref[request], starts_ref[request + 1]

    def load(slot: Array) -> tuple[Array, ...]:
        q, k = (
            triton.load(ref.at[slot, key_head, rows], mask=is_row, other=0.0)
            for ref in (q_ref, k_ref)
        )
        v = triton.load(v_ref.at[slot, head, columns], mask=is_column, other=0.0)
        return q, k, v, decay_ref[slot, head], rate_ref[slot, head], writes_ref[slot]

    def run_token(slot: Array, carried: tuple[Array, ...]) -> tuple[Array, ...]:
        state, *token, target = carried
        following = load(jnp.minimum(slot + 1, end - 1))  # arrives while this one is computed
        state, read = step(state, *token)
        triton.store(out_ref.at[slot, head, columns], read, mask=is_column)

        @pl.when(target >= 0)
        def save() -> None:
            triton.store(pool_ref.at[target, head, rows, columns], state, mask=is_row & is_column)

        return state, *following

    @pl.when(first < end)
    def run_request() -> None:
        source = reads_ref[request]
        saved = pool_ref.at[jnp.maximum(source, 0), head, rows, columns]
        state = triton.load(saved, mask=is_row & is_column & (source >= 0), other=0.0)
        lax.fori_loop(first, end, run_token, (state, *load(first)))
