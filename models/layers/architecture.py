"""What a file of `architectures/` offers, under the name `ARCHITECTURE`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer
from hloserve.models.layers.gguf_keys import Metadata

View = Callable[[np.ndarray], np.ndarray]  # only rearranges, or leaves out
# From a pattern in a stored tensor's name to what replaces it there; or to several replacements,
# each with its part of the tensor; or to a function of its values; or to None, if the tensor is
# not used. They apply in order.
Rules = Mapping[str, str | Mapping[str, View] | Callable[[np.ndarray], np.ndarray] | None]
NUMBERED_MATRICES = {r"\bw1\b": "gate_proj", r"\bw2\b": "down_proj", r"\bw3\b": "up_proj"}


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose `text_config` is of this architecture."""

    class_name: str
    text_type: str  # if that names none
    tie_word_embeddings: bool  # if neither config says


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp writes a family, where that differs from what `gguf_keys.py` has for all."""

    name: str  # its `general.architecture`
    model_type: str
    fields: Callable[[Metadata], Mapping[str, Any]] = lambda metadata: {}  # of its config
    rules: Callable[[Any], Rules] = lambda config: {}  # they come before the usual ones
    needs: str | None = None  # a key that tells it from another family of that name
    strips_after_controls: bool = False  # its control tokens swallow the space after them


@dataclass(frozen=True)
class Architecture:
    names: Mapping[str, str]  # each `model_type` of config.json, with its class in `architectures`
    config: type[DecoderConfig]
    build: Callable[[Any], Decoder]  # takes that config
    rules: Callable[[Any], Rules] = lambda config: {}  # likewise
    wrappers: Mapping[str, Wrapper] = field(default_factory=dict)  # by `model_type`
    head_layer: Callable[[Any], Layer] | None = None  # of a prediction head, saved under `mtp.`
    gguf: Sequence[Gguf] = ()


def split_rows(sizes: Mapping[str, int], groups: int = 1) -> dict[str, View]:
    """For a tensor whose rows are that many groups, each with these parts in order."""

    def part(start: int, size: int) -> View:
        def view(a: np.ndarray) -> np.ndarray:
            grouped = a.reshape(groups, sum(sizes.values()), *a.shape[1:])
            return grouped[:, start : start + size].reshape(groups * size, *a.shape[1:])

        return view

    starts = accumulate(sizes.values(), initial=0)
    return {name: part(at, size) for (name, size), at in zip(sizes.items(), starts, strict=False)}


def unpaired_heads(config: DecoderConfig) -> Rules:
    """For a GGUF file in which the two halves of each query and key head are interleaved."""

    def view(a: np.ndarray) -> np.ndarray:
        pairs = a.reshape(-1, config.kv_shape[1] // 2, 2, *a.shape[1:])
        return pairs.swapaxes(1, 2).reshape(a.shape)

    return {r"attn_[qk]\.": {r"\g<0>": view}}
