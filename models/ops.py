"""The marked ops: building blocks that a pass can replace with a kernel.

Each is an ordinary JAX function, so it also runs eagerly and under `jax.jit`. Activations are
float32. Hand a weight to an op as it is stored: one that was transposed or cast gets no kernel.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference
from hloserve.hlo_tools.contract import Mark, Op, Shard
from hloserve.models.batch import Batch
from hloserve.models.marks import marked
from hloserve.models.signature import check_operands


def embedding(table: Array, ids: Array, *, shard: Shard = Shard.NONE) -> Array:
    """Looks up `ids[T]` in `table[V,D]`."""
    operands = check_operands(Op.EMBEDDING, table=(table, "weight V D"), ids=(ids, "i32 T"))
    return marked(Mark(Op.EMBEDDING, shard), reference.embedding)(*operands)


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, shard: Shard = Shard.NONE
) -> Array:
    """Returns `x[T,K] @ weight[N,K].T + bias[N]`."""
    operands = check_operands(
        Op.LINEAR, x=(x, "f32 T K"), weight=(weight, "weight N K"), bias=(bias, "weight N")
    )
    return marked(Mark(Op.LINEAR, shard), reference.linear)(*operands)


def rms_norm(x: Array, weight: Array, *, epsilon: float) -> Array:
    """Normalises the last axis of `x[T,D]` or `x[T,H,D]`, and scales it by `weight[D]`."""
    form = "f32 T H D" if x.ndim == 3 else "f32 T D"
    operands = check_operands(Op.RMS_NORM, x=(x, form), weight=(weight, "weight D"))
    mark = Mark(Op.RMS_NORM, attributes={"epsilon": float(epsilon)})
    return marked(mark, reference.rms_norm)(*operands)


def rotary_table(positions: Array, inverse_frequencies: ArrayLike, *, scale: float = 1.0) -> Array:
    """Returns the cosines and sines `[T,2,D/2]`, times `scale`, that every layer shares."""
    operands = check_operands(
        Op.ROTARY_TABLE,
        positions=(positions, "i32 T"),
        inverse_frequencies=(jnp.asarray(inverse_frequencies, jnp.float32), "f32 F"),
    )
    mark = Mark(Op.ROTARY_TABLE, attributes={"scale": float(scale)})
    return marked(mark, reference.rotary_table)(*operands)


def rotary(x: Array, table: Array) -> Array:
    """Turns element i of each head of `x[T,H,D]` with element i + D/2."""
    operands = check_operands(
        Op.ROTARY, x=(x, f"f32 T H {2 * table.shape[-1]}"), table=(table, "f32 T 2 F")
    )
    return marked(Mark(Op.ROTARY), reference.rotary)(*operands)


def gated_activation(gate: Array, up: Array, *, activation: str = "silu") -> Array:
    """Returns `activation(gate[T,N]) * up[T,N]`."""
    if activation not in reference.ACTIVATIONS:
        known = ", ".join(reference.ACTIVATIONS)
        raise HloserveError(f"activation is {activation!r}; choose one of {known}")
    operands = check_operands(Op.GATED_ACTIVATION, gate=(gate, "f32 T N"), up=(up, "f32 T N"))
    mark = Mark(Op.GATED_ACTIVATION, attributes={"activation": activation})
    return marked(mark, reference.gated_activation)(*operands)


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array,
    batch: Batch,
    *,
    scale: float | None = None,
    window: int = 0,
    shard: Shard = Shard.NONE,
) -> tuple[Array, Array]:
    """Stores `k` and `v` `[T,KH,D]`, attends causally with `q[T,H,D]`, and returns the new pool.

    `scale` defaults to `D ** -0.5`. A query sees the last `window` positions, or all if it is 0.
    """
    operands = check_operands(
        Op.PAGED_ATTENTION,
        q=(q, "f32 T H D"),
        k=(k, "f32 T KH D"),
        v=(v, "f32 T KH D"),
        pool=(pool, "f16 num_blocks block_size 2 KH D"),
        query_start_loc=(batch.query_start_loc, "i32 R+1"),
        seq_lens=(batch.seq_lens, "i32 R"),
        block_tables=(batch.block_tables, "i32 R P"),
        request_distribution=(batch.request_distribution, "i32 3"),
    )
    if q.shape[1] % k.shape[1]:
        raise HloserveError(f"q has {q.shape[1]} heads; it needs a multiple of k's {k.shape[1]}")
    if not 0 <= window < 2**31:
        raise HloserveError(f"window is {window}; give a number of positions, or 0 for all")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mark = Mark(Op.PAGED_ATTENTION, shard, {"scale": float(scale), "window": int(window)})
    return marked(mark, reference.paged_attention)(*operands)


def experts(
    x: Array,
    router_logits: Array,
    gate: Array,
    up: Array,
    down: Array,
    *,
    top_k: int,
    normalize: bool,
    shard: Shard = Shard.NONE,
) -> Array:
    """Mixes each token's `top_k` best SiLU-gated experts; `normalize` makes the shares sum to 1."""
    operands = check_operands(
        Op.EXPERTS,
        x=(x, "f32 T D"),
        router_logits=(router_logits, "f32 T E"),
        gate=(gate, "weight E I D"),
        up=(up, "weight E I D"),
        down=(down, "weight E D I"),
    )
    if not 1 <= top_k <= len(gate):
        raise HloserveError(f"top_k is {top_k}; it must be from 1 to the {len(gate)} experts")
    mark = Mark(Op.EXPERTS, shard, {"top_k": int(top_k), "normalize": bool(normalize)})
    return marked(mark, reference.experts)(*operands)


def select_rows(x: Array, logits_indices: Array) -> Array:
    """Returns the rows of `x[T,D]` whose logits are wanted."""
    operands = check_operands(
        Op.SELECT_ROWS, x=(x, "f32 T D"), logits_indices=(logits_indices, "i32 L")
    )
    return marked(Mark(Op.SELECT_ROWS), reference.select_rows)(*operands)
