"""The stage from device logits to tokens, and its implementation on the host."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.sampling import SamplingKernels
from hloserve.runtime.requests.outputs import TokenLogprobs
from hloserve.runtime.requests.sampling_params import SamplingParams

NO_TOKEN = -1  # every token was masked, or the logits were not numbers
GREEDY_BELOW = 1e-5  # a lower temperature would overflow
MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to choose. Its randomness comes only from `key` and `len(token_ids)`."""

    row: int  # of the logits
    params: SamplingParams  # with every default filled in
    key: int  # 64 bits, made of the seed and the choice's index
    token_ids: array  # the sequence so far
    num_prompt_tokens: int
    banned: Sequence[int] = ()
    allowed: np.ndarray | None = None  # see `Constraint.allowed_tokens`
    bias: tuple[np.ndarray, np.ndarray] | None = None  # see `bias_arrays`


@dataclass(frozen=True, slots=True)
class Query:
    """One token whose log-probability is wanted."""

    row: int
    token_id: int
    num_top: int


class Sampler(Protocol):
    """`logits` is what `Session.run` returned. Nothing else in the engine reads it."""

    def sample(self, logits: Any, draws: Sequence[Draw]) -> list[int]: ...

    def score(self, logits: Any, queries: Sequence[Query]) -> list[TokenLogprobs]: ...


class HostSampler:
    """Works a row at a time, so a row's result cannot depend on its batch."""

    def __init__(self) -> None:
        self._kernels = SamplingKernels(best_library())

    def sample(self, logits: Any, draws: Sequence[Draw]) -> list[int]:
        rows = np.asarray(logits)
        return [self._choose(transform(rows[draw.row], draw), draw) for draw in draws]

    def score(self, logits: Any, queries: Sequence[Query]) -> list[TokenLogprobs]:
        rows = np.asarray(logits)
        return [self._score(rows[query.row], query) for query in queries]

    def _choose(self, scores: np.ndarray, draw: Draw) -> int:
        params = draw.params
        temperature = params.temperature or 0.0
        if temperature < GREEDY_BELOW:
            token_id = int(scores.argmax())
            return token_id if math.isfinite(scores[token_id]) else NO_TOKEN
        filters = params.top_k or 0, params.top_p or 1.0, params.min_p or 0.0
        return self._kernels.draw(scores, draw.key, len(draw.token_ids), temperature, *filters)

    def _score(self, logits: np.ndarray, query: Query) -> TokenLogprobs:
        log_total, best = self._kernels.rank(logits, query.num_top)

        def logprob(token_id: int) -> float:
            # Rounded to f32, which survives a router's JSON. A NaN stays one.
            return max(float(np.float32(float(logits[token_id]) - log_total)), MIN_LOGPROB)

        top = tuple((token_id, logprob(token_id)) for token_id in best)
        return TokenLogprobs(query.token_id, logprob(query.token_id), top)


def bias_arrays(params: SamplingParams) -> tuple[np.ndarray, np.ndarray] | None:
    """The ids and values of `logit_bias`, made once for all of a request's draws."""
    if not (bias := params.logit_bias):
        return None
    return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)


def transform(logits: np.ndarray, draw: Draw) -> np.ndarray:
    """Applies the bias, the penalties and the masks, in that order, without changing `logits`."""
    params = draw.params
    repetition = params.repetition_penalty or 1.0
    penalized = repetition != 1 or params.presence_penalty or params.frequency_penalty
    if not (draw.bias or penalized or draw.banned or draw.allowed is not None):
        return logits
    scores = logits.copy()
    if draw.bias:
        ids, values = draw.bias
        scores[ids] += values
    if penalized:
        seen = np.array(draw.token_ids)
        if repetition != 1:
            old = scores[seen]
            scores[seen] = np.where(old > 0, old / repetition, old * repetition)
        if params.presence_penalty or params.frequency_penalty:
            generated, counts = np.unique(seen[draw.num_prompt_tokens :], return_counts=True)
            scores[generated] -= params.presence_penalty + params.frequency_penalty * counts
    if draw.banned:
        scores[list(draw.banned)] = -np.inf
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(scores), bitorder="little")
        # Without a branch: 0 becomes the bits of -inf, and 1 those of +inf.
        ceiling = np.left_shift(bits, 31, dtype=np.uint32) ^ np.uint32(0xFF800000)
        np.minimum(scores, ceiling.view(np.float32), out=scores)
    return scores
