"""The marked ops: building blocks that a pass can replace with a kernel.

Each is an ordinary JAX function, so it also runs eagerly and under `jax.jit`. Activations are
float32. Hand a weight to an op as it is stored: one that was transposed or cast gets no kernel.
"""

from hloserve.models.ops.attention import latent_attention, paged_attention, self_attention
from hloserve.models.ops.basic import (
    activate,
    embedding,
    experts,
    gated_activation,
    head_linear,
    layer_norm,
    linear,
    pool_rows,
    rms_norm,
    rotary,
    rotary_table,
    select_rows,
)
from hloserve.models.ops.state import causal_convolution, gated_delta, recurrent

__all__ = [
    "activate",
    "causal_convolution",
    "embedding",
    "experts",
    "gated_activation",
    "gated_delta",
    "head_linear",
    "latent_attention",
    "layer_norm",
    "linear",
    "paged_attention",
    "pool_rows",
    "recurrent",
    "rms_norm",
    "rotary",
    "rotary_table",
    "select_rows",
    "self_attention",
]
