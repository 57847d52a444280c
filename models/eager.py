"""Runs a step without exporting it, to compare it with a reference or to debug it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import BLOCK_SIZE_MULTIPLE, CacheKind
from hloserve.models.batch import Batch, Step
from hloserve.models.caches import Cache, check_caches, pool_types


def run_eagerly(
    step: Step,
    weights: Any,
    prompts: Sequence[Sequence[int]],
    *,
    kv_shapes: Sequence[Cache],
) -> list[np.ndarray]:
    """Returns the logits `[len(prompt), vocab]` after each token of each prompt.

    With no `kv_shapes`, it returns each prompt's embedding or score.

    The prompts share one step, as requests do. Nothing is traced, so `print` and a debugger work.
    `step`, `weights` and `kv_shapes` are as for `export`.
    """
    if not len(prompts) or not all(np.ndim(prompt) == 1 and len(prompt) for prompt in prompts):
        raise HloserveError("prompts must be a list of lists of token ids, such as [[1, 2, 3]]")
    check_caches(kv_shapes)
    lengths = list(map(len, prompts))
    starts, pages = [0, *accumulate(lengths)], -(-max(lengths) // BLOCK_SIZE_MULTIPLE)
    fields = {
        "input_ids": np.concatenate(prompts),
        "input_positions": np.concatenate(list(map(np.arange, lengths))),
        "query_start_loc": starts,
        "seq_lens": lengths,
        "block_tables": np.arange(len(prompts) * pages).reshape(-1, pages),
        "request_distribution": [0, 0, len(prompts)],
        "logits_indices": np.arange(starts[-1]) if kv_shapes else np.subtract(starts[1:], 1),
        "token_type_ids": [0] * starts[-1],
        "state_reads": [-1] * len(prompts),
        "state_writes": [-1] * starts[-1],
    }
    fields["window_block_tables"] = fields["block_tables"]
    batch = Batch(**{name: jnp.asarray(value, jnp.int32) for name, value in fields.items()})
    counts = dict.fromkeys(CacheKind, len(prompts) * pages) | {CacheKind.STATE: 1}
    pools = jax.tree.map(jnp.zeros_like, pool_types(kv_shapes, counts, BLOCK_SIZE_MULTIPLE))
    logits, _ = step(jax.tree.map(jnp.asarray, weights), batch, pools)
    if not kv_shapes:
        (rows,) = logits.values()
        return list(np.asarray(rows, np.float32))
    return [np.asarray(logits[start:end], np.float32) for start, end in pairwise(starts)]
