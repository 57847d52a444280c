"""Samples where the logits are, and brings back only tokens and log-probabilities."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from hloserve.runtime.requests.outputs import TokenLogprobs
from hloserve.runtime.requests.sampling_params import MAX_LOGPROBS
from hloserve.runtime.sampling import device_sampling as stages
from hloserve.runtime.sampling.sampler import Draw, HostSampler, Query, Sampler

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

EDITS_A_CALL = 1 << 14
TOP_COUNTS = (16, MAX_LOGPROBS)  # the numbers of likeliest tokens that are compiled


@dataclass(frozen=True)
class Drawn:
    """Draws that the device may still be working on. Reading one waits for nothing queued later."""

    token_ids: jax.Array  # by row of the logits
    ranked: tuple[jax.Array, jax.Array] | None  # if a draw asked for log-probabilities

    def tokens(self, draws: Sequence[Draw]) -> list[int]:
        return np.asarray(self.token_ids)[[draw.row for draw in draws]].tolist()

    def score(self, queries: Sequence[Query]) -> list[TokenLogprobs]:
        assert self.ranked is not None
        ids, logprobs = jax.device_get(self.ranked)
        results = []
        for query in queries:
            place = query.row, slice(1 + query.num_top)
            own, *top = zip(ids[place].tolist(), logprobs[place].tolist(), strict=True)
            results.append(TokenLogprobs(*own, tuple(top)))
        return results


class DeviceSampler:
    """Works on all rows at once, so no two draws or queries of a call may share a row.

    The only shapes are those of the session's logits, and the constructor compiles them all.
    """

    def __init__(self, session: Session) -> None:
        self._length = session.config.max_num_logits
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._compile, session.blank_logits()))

    def sample(self, logits: Any, draws: Sequence[Draw]) -> list[int]:
        return self._pick(logits, draws).tokens(draws)

    def score(self, logits: Any, queries: Sequence[Query]) -> list[TokenLogprobs]:
        token_ids = np.zeros(self._length, np.int32)
        token_ids[[query.row for query in queries]] = [query.token_id for query in queries]
        num_top = max((query.num_top for query in queries), default=0)
        return _rank(logits, jax.device_put(token_ids, logits.sharding), num_top).score(queries)

    def start(self, logits: jax.Array, draws: Sequence[Draw]) -> Drawn:
        """Queues the draws and their log-probabilities, and returns without waiting."""
        drawn = self._pick(logits, draws)
        tops = [draw.params.logprobs for draw in draws if draw.params.logprobs is not None]
        return _rank(logits, drawn.token_ids, max(tops)) if tops else drawn

    def _compile(self, logits: jax.Array) -> None:
        settings = _settings([], logits.shape)
        stages.edit(logits, stages.as_words(np.zeros(EDITS_A_CALL, stages.EDIT)))
        stages.mask(logits, _masks([], logits.shape))
        token_ids = stages.pick(stages.truncate(logits, settings), settings, self._length)
        jax.block_until_ready([stages.rank(logits, token_ids, count) for count in TOP_COUNTS])

    def _pick(self, logits: jax.Array, draws: Sequence[Draw]) -> Drawn:
        scores, settings = transform(logits, draws), _settings(draws, logits.shape)
        if any(d.params.temperature and (d.params.top_k or d.params.top_p != 1) for d in draws):
            scores = stages.truncate(scores, settings)
        return Drawn(stages.pick(scores, settings, self._length), None)


def default_sampler(session: Session) -> Sampler:
    return HostSampler() if session.platform == "cpu" else DeviceSampler(session)


def transform(logits: jax.Array, draws: Sequence[Draw]) -> jax.Array:
    """Applies the bias, the penalties and the masks, in the host sampler's order."""
    scores, phases = logits, dict[int, list[np.ndarray]]()
    for draw in draws:
        for phase, ids, add, ratio in _edits(draw):
            edits = np.empty(len(ids), stages.EDIT)
            edits["row"], edits["id"], edits["add"], edits["ratio"] = draw.row, ids, add, ratio
            phases.setdefault(phase, []).append(edits)
    for phase in sorted(phases):
        edits = np.concatenate(phases[phase])
        padding = np.zeros(-len(edits) % EDITS_A_CALL, stages.EDIT)
        padding["row"] = len(logits)
        for part in np.concatenate([edits, padding]).reshape(-1, EDITS_A_CALL):
            scores = stages.edit(scores, stages.as_words(part))
    if any(draw.allowed is not None for draw in draws):
        scores = stages.mask(scores, _masks(draws, logits.shape))
    return scores


def _edits(draw: Draw) -> Iterator[tuple[int, Any, Any, float]]:
    """Each phase that changes this draw's scores: its distinct ids, what to add, and a ratio."""
    params = draw.params
    if draw.bias:
        yield 0, *draw.bias, 1
    if (repetition := params.repetition_penalty or 1.0) != 1:
        yield 1, np.unique(draw.token_ids), 0, repetition
    if params.presence_penalty or params.frequency_penalty:
        ids, counts = np.unique(draw.token_ids[draw.num_prompt_tokens :], return_counts=True)
        yield 2, ids, -params.presence_penalty - params.frequency_penalty * counts, 1
    if draw.banned:
        yield 3, np.unique(draw.banned), -np.inf, 1


def _masks(draws: Sequence[Draw], shape: tuple[int, ...]) -> np.ndarray:
    masks = np.full((shape[0], -(-shape[1] // 8)), 0xFF, np.uint8)
    for draw in draws:
        if draw.allowed is not None:
            given = draw.allowed.view(np.uint8)[: masks.shape[1]]
            masks[draw.row] = np.pad(given, (0, masks.shape[1] - len(given)))
    return masks


def _settings(draws: Sequence[Draw], shape: tuple[int, ...]) -> np.ndarray:
    settings = np.zeros(shape[0], stages.SETTINGS)
    for draw in draws:
        p, key = draw.params, divmod(draw.key, 1 << 32)
        top_k = min(max(p.top_k or 0, 0), shape[1])
        settings[draw.row] = *key, len(draw.token_ids), top_k, p.temperature, p.top_p, p.min_p
    return stages.as_words(settings)


def _rank(logits: jax.Array, token_ids: jax.Array, num_top: int) -> Drawn:
    count = next(count for count in TOP_COUNTS if count >= num_top)
    return Drawn(token_ids, stages.rank(logits, token_ids, count))
