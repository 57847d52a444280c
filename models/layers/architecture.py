"""What a file of `architectures/` offers, under the name `ARCHITECTURE`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.decoder import Decoder, Layer

View = Callable[[np.ndarray], np.ndarray]  # only rearranges, or leaves out
# From a pattern in a stored tensor's name to what replaces it there; or to several replacements,
# each with its part of the tensor; or to None, if the tensor is not used. They apply in order.
Rules = Mapping[str, str | Mapping[str, View] | None]
NUMBERED_MATRICES = {r"\bw1\b": "gate_proj", r"\bw2\b": "down_proj", r"\bw3\b": "up_proj"}


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose `text_config` is of this architecture."""

    class_name: str
    text_type: str  # if that names none
    tie_word_embeddings: bool  # if neither config says


@dataclass(frozen=True)
class Architecture:
    names: Mapping[str, str]  # each `model_type` of config.json, with its class in `architectures`
    config: type[DecoderConfig]
    build: Callable[[Any], Decoder]  # takes that config
    rules: Callable[[Any], Rules] = lambda config: {}  # likewise
    wrappers: Mapping[str, Wrapper] = field(default_factory=dict)  # by `model_type`
    head_layer: Callable[[Any], Layer] | None = None  # of a prediction head, saved under `mtp.`


def split_rows(sizes: Mapping[str, int], groups: int = 1) -> dict[str, View]:
    """For a tensor whose rows are that many groups, each with these parts in order."""

    def part(start: int, size: int) -> View:
        def view(a: np.ndarray) -> np.ndarray:
            grouped = a.reshape(groups, sum(sizes.values()), *a.shape[1:])
            return grouped[:, start : start + size].reshape(groups * size, *a.shape[1:])

        return view

    starts = accumulate(sizes.values(), initial=0)
    return {name: part(at, size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
