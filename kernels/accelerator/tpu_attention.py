"""Attention for TPUs: a scatter of this step's KV, then JAX's ragged paged attention kernel."""

from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from hloserve.hlo_tools.reference_attention import locate_tokens
from hloserve.hlo_tools.signature import TensorType

HEAD_AXIS = 2


def pool_type(contract: TensorType) -> TensorType:
    """The kernel reads bf16, with each head's key and value side by side on one axis."""
    num_blocks, block_size, _, kv_heads, head_dim = contract.shape
    return TensorType("bf16", (num_blocks, block_size, 2 * kv_heads, head_dim))


def obstacle(contract: TensorType, has_sinks: bool) -> str | None:
    if has_sinks:
        return "the TPU kernel has no sinks"
    *_, kv_heads, head_dim = contract.shape
    if head_dim % 128 or (kv_heads not in (1, 2, 4) and kv_heads % 8):
        return "the TPU kernel needs heads of 128 or 256, and 1, 2, 4 or a multiple of 8 KV heads"
    return None


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pool: Array,
    starts: Array,
    seq_lens: Array,
    tables: Array,
    distribution: Array,
    *,
    scale: float,
    window: int,
    soft_cap: float = 0,
) -> tuple[Array, Array]:
    places = locate_tokens(len(q), pool, starts, seq_lens, tables, distribution[2])
    kv = jnp.stack([k, v], axis=2).reshape(len(q), *pool.shape[2:])
    pool = pool.at[places].set(kv.astype(pool.dtype), mode="drop")
    batch = (seq_lens, tables, starts, distribution[2:])
    # The kernel looks its tuned tiles up by the device, so without one it needs them given.
    tiles = {} if _has_tpu() else {"num_kv_pages_per_block": 1, "num_queries_per_block": 32}
    mixed = ragged_paged_attention(
        q.astype(pool.dtype),
        pool,
        *batch,
        sm_scale=scale,
        sliding_window=window or None,
        soft_cap=soft_cap or None,
        **tiles,
    )
    is_real = jnp.arange(len(mixed)) < starts[distribution[2]]
    return jnp.where(is_real[:, None, None], mixed, 0).astype(q.dtype), pool


def lowering_device() -> AbstractContextManager[object]:
    """Lets `inspect` lower for a TPU on a machine that has none."""
    if _has_tpu():
        return nullcontext()
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def _has_tpu() -> bool:
    return jax.default_backend() == "tpu"
