"""Turns your own step function and weights into a bundle."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.encoding import Encoding
from hloserve.models.batch import Step
from hloserve.models.caches import Cache, check_caches, is_size
from hloserve.models.checkpoints.hub import download_text_files
from hloserve.models.checkpoints.layout import checked_block_size
from hloserve.models.checkpoints.locate import local_folder
from hloserve.models.checkpoints.tensors import DTYPES, PIECE_BYTES
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.models.exporting.bundle import write_bundle
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.staging import staged
from hloserve.models.exporting.weight_tree import WeightTree

_STORED_AS = {name: stored for stored, name in DTYPES.items()}


def export(
    step: Step,
    weights: Any,
    output: str | Path,
    *,
    kv_shapes: Sequence[Cache],
    max_model_len: int,
    tokenizer: str | Path,
    block_size: int | None = None,
    prompts: Mapping[str, str] | None = None,
) -> None:
    """Writes a bundle to the folder `output`, whole or not at all.

    Args:
        step: `step(weights, batch, pools)` returns `(logits[L, vocab], pools)`.
        weights: Any tree of arrays, such as a dictionary or a Flax NNX module.
        output: A new or empty folder, or an earlier export, which is replaced.
        kv_shapes: For each pool, `(kv_heads, head_dim)`, a `Window`, a `Latent` or a `State`.
            With none, the step returns `{"embedding": x}` or `{"score": x}` in place of logits.
        max_model_len: The longest context that the model supports.
        tokenizer: A folder or hub id, for the tokenizer, chat template and EOS ids.
        block_size: The tokens in a KV block.
        prompts: For an encoder, what a request may ask to have put before its texts, by name.
    """
    block_size = checked_block_size(block_size)
    if not is_size(max_model_len):
        raise HloserveError(f"max_model_len is {max_model_len!r}; give a number of tokens")
    check_caches(kv_shapes)
    if prompts and kv_shapes:
        raise HloserveError("prompts are for an encoder, which has no kv_shapes; leave them out")
    encoding = {} if kv_shapes else Encoding(dict(prompts or {})).as_file()
    tree = WeightTree(weights)
    tensors = {name: _as_tensor(name, leaf) for name, leaf in tree.leaves.items()}
    with staged(Path(output)) as folder:
        texts = read_text_files(local_folder(tokenizer) or download_text_files(str(tokenizer)))
        program = trace_program(
            lambda leaves, batch, pools: step(tree.with_leaves(leaves), batch, pools),
            tensors,
            kv_shapes,
            block_size,
            max_model_len,
            keeps_lines=True,
        )
        write_bundle(folder, program, tensors, texts | encoding)


@dataclass(frozen=True)
class _ArrayTensor:
    array: jax.Array | np.ndarray
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int
    format = None

    def pieces(self) -> Iterator[bytes]:
        data = np.ascontiguousarray(self.array).reshape(-1).view(np.uint8)
        for start in range(0, len(data), PIECE_BYTES):
            yield data[start : start + PIECE_BYTES].tobytes()


def _as_tensor(name: str, leaf: Any) -> _ArrayTensor:
    if not isinstance(leaf, jax.Array | np.ndarray) or str(leaf.dtype) not in _STORED_AS:
        raise HloserveError(
            f"the weight {name} is {getattr(leaf, 'dtype', type(leaf).__name__)}; make it an array "
            f"of {', '.join(_STORED_AS)}, or keep it out of the weights"
        )
    if name.rpartition(".")[2] in set(Role):
        raise HloserveError(f"the weight {name} is named like a field of the batch; rename it")
    return _ArrayTensor(leaf, _STORED_AS[str(leaf.dtype)], leaf.shape, leaf.nbytes)
