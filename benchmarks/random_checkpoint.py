"""Qwen3 checkpoints of real sizes, with random weights that are written a piece at a time."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np

from hloserve.models.architectures import build_model, read_config
from hloserve.models.checkpoints.tensors import PIECE_BYTES, file_layout
from hloserve.models.exporting.weight_tree import WeightTree
from tests.checkpoints import write_json, write_tokenizer

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "qwen3-0.6b": (1024, 3072, 28, 16, 8, 151_936, True),
    "qwen3-8b": (4096, 12288, 36, 32, 8, 151_936, False),
    "tiny": (64, 96, 2, 2, 1, 272, False),
}


@dataclass(frozen=True)
class RandomTensor:
    """A norm's weights are near 1, and a matrix keeps its input's variance."""

    shape: tuple[int, ...]
    seed: int
    dtype: str = "BF16"
    format = None

    @property
    def size_bytes(self) -> int:
        return 2 * math.prod(self.shape)

    def pieces(self) -> Iterator[bytes]:
        random = np.random.default_rng(self.seed)
        mean, width = (1, 1) if len(self.shape) == 1 else (0, math.sqrt(12 / self.shape[-1]))
        for done in range(0, self.size_bytes, PIECE_BYTES):
            uniform = random.random(min(PIECE_BYTES, self.size_bytes - done) // 2, np.float32)
            yield (mean + width * (uniform - 0.5)).astype(ml_dtypes.bfloat16).tobytes()


def write_random_checkpoint(folder: Path, shape: str) -> int:
    """Returns the bytes of weights that one token reads, which leave out an untied embedding."""
    config = dict(zip(_FIELDS, SHAPES[shape], strict=True)) | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "dtype": "bfloat16",
    }
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    leaves = WeightTree(build_model(read_config(folder / "config.json"))).leaves
    tensors = {
        name if name.startswith("lm_head") else f"model.{name}": RandomTensor(leaf.shape, seed)
        for seed, (name, leaf) in enumerate(leaves.items())
    }
    header, names = file_layout(tensors)
    (path := folder / "model.safetensors").write_bytes(header)

    def write(name: str, start: int) -> None:
        with path.open("r+b") as file:
            file.seek(start)
            file.writelines(tensors[name].pieces())

    starts = accumulate((tensors[name].size_bytes for name in names), initial=len(header))
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, names, starts))
    if not config["tie_word_embeddings"]:
        del tensors["model.embed_tokens.weight"]
    return sum(tensor.size_bytes for tensor in tensors.values())
