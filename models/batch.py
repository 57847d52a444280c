"""The parameters that describe a step, as a model sees them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax


class Batch(NamedTuple):
    """A flat, ragged batch of T token slots in R request rows. Its indices are int32."""

    input_ids: jax.Array  # [T]
    input_positions: jax.Array  # [T]
    query_start_loc: jax.Array  # [R + 1]
    seq_lens: jax.Array  # [R]
    block_tables: jax.Array  # [R, P]
    request_distribution: jax.Array  # [3]
    logits_indices: jax.Array  # [L]
    # Only a step that has a use for these gets them.
    window_block_tables: jax.Array | None = None  # [R, P]
    state_reads: jax.Array | None = None  # [R]
    state_writes: jax.Array | None = None  # [T]
    input_embeds: jax.Array | None = None  # float32 [T, D]
    token_type_ids: jax.Array | None = None  # [T]; for an encoder, 1 in a pair's second text
    embeds_mask: jax.Array | None = None  # [T]; 1 where `input_embeds` has an image's features
    rope_positions: jax.Array | None = None  # [T, 3]
    image_places: jax.Array | None = None  # [T, 4]; a token's row and column, and its tile's
    patch_start_loc: jax.Array | None = None  # [R + 1]; `query_start_loc`, counted in patches


# (weights, batch, one pool a layer) -> (logits, pools)
Step = Callable[[Any, Batch, list[Any]], tuple[Any, Sequence[Any]]]
