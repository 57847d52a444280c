"""Turns one step's logits into its choices' next tokens and log-probabilities."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hloserve.hlo_tools.contract import CacheKind
from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.requests.outputs import TokenLogprobs
from hloserve.runtime.sampling.sampler import Draw, Query, Sampler
from hloserve.runtime.scheduling.sequence import Chunk


@dataclass(slots=True)
class Work:
    """A choice's chunk, while its step runs."""

    choice: ChoiceState
    chunk: Chunk
    draft: Sequence[int] = ()
    num_accepted: int = 0
    row: int = 0  # the logits that choose its next token

    def to_batch_row(self) -> BatchRow:
        chunk = self.chunk
        token_ids = chunk.sequence.token_ids[chunk.start : chunk.end]
        token_ids.extend(self.draft or chunk.sequence.unread)
        num_logits = chunk.num_logits + len(self.draft)
        return row_of(self.choice, token_ids, chunk.start, num_logits)


def row_of(choice: ChoiceState, token_ids: Sequence[int], start: int, num_logits: int) -> BatchRow:
    """A row over the sequence's caches, as the scheduler laid them out for this step."""
    sequence = choice.sequence
    paged, windowed = sequence.blocks.get(CacheKind.PAGED), sequence.blocks.get(CacheKind.WINDOWED)
    slots = sequence.slots
    return BatchRow(
        token_ids,
        start,
        paged.ids if paged else (),
        num_logits,
        windowed.ids if windowed else None,
        slots.read if slots else None,
        slots.writes if slots else None,
        adapter_id=choice.group.adapter_id,
        tiles=sequence.tiles,
        features=choice.features,
    )


def decode(works: Sequence[Work], logits: Any, sampler: Sampler) -> None:
    """Advances each choice by one token, and by one more for each draft token that it repeats.

    A token is drawn exactly as it would be with no draft, so a draft never changes the output.
    """
    active = open_logits(works, logits, sampler)
    while active:
        drawing = describe_draws(active)
        token_ids = sampler.sample(logits, [draw for _, draw in drawing])
        active = accept_draws(drawing, token_ids, partial(sampler.score, logits))


def open_logits(works: Sequence[Work], logits: Any, sampler: Sampler) -> list[Work]:
    """Finds each work's row and scores prompts. Returns those that are due a token."""
    active = []
    num_rows = 0
    for work in works:
        choice, chunk = work.choice, work.chunk
        work.row = num_rows + chunk.num_logits - 1
        num_rows += chunk.num_logits + len(work.draft)
        if chunk.num_logits and chunk.end - chunk.num_logits < choice.group.num_prompt_tokens - 1:
            _score_prompt(work, logits, sampler)
        if chunk.end == len(chunk.sequence.token_ids) and not choice.finish_reason:
            if choice.group.max_tokens:
                active.append(work)
            else:
                choice.finish_reason = "length"
    return active


def _score_prompt(work: Work, logits: Any, sampler: Sampler) -> None:
    group, chunk = work.choice.group, work.chunk
    prompt, num_top = group.request.prompt_token_ids, group.params.prompt_logprobs or 0
    positions = range(chunk.end - chunk.num_logits, min(chunk.end, len(prompt) - 1))
    offset = work.row - (chunk.end - 1)
    queries = [Query(offset + position, prompt[position + 1], num_top) for position in positions]
    for scored in sampler.score(logits, queries):
        work.choice.record(scored, of_prompt=True)


def describe_draws(works: Sequence[Work]) -> list[tuple[Work, Draw]]:
    drawing = []
    for work in works:
        if draw := _call_hooks(work.choice, work.choice.draw, work.row):
            drawing.append((work, draw))
    return drawing


def accept_draws(
    drawing: Sequence[tuple[Work, Draw]],
    token_ids: Sequence[int],
    score: Callable[[Sequence[Query]], list[TokenLogprobs]],
) -> list[Work]:
    """Gives each its token, and returns those whose draft still holds."""
    scoring: list[tuple[ChoiceState, Query]] = []
    continuing = []
    for (work, draw), token_id in zip(drawing, token_ids, strict=True):
        _call_hooks(work.choice, work.choice.accept, token_id)
        if work.choice.error is not None:
            continue
        if draw.params.logprobs is not None:
            scoring.append((work.choice, Query(work.row, token_id, draw.params.logprobs)))
        if work.num_accepted < len(work.draft) and work.draft[work.num_accepted] == token_id:
            work.num_accepted += 1
            work.row += 1
            continuing.append(work)
    if scoring:
        results = score([query for _, query in scoring])
        for (choice, _), scored in zip(scoring, results, strict=True):
            choice.record(scored, of_prompt=False)
    return [work for work in continuing if not work.choice.finish_reason]


def _call_hooks[T](choice: ChoiceState, call: Callable[[int], T], argument: int) -> T | None:
    """A request's own code fails only that request, and its time is charged to it."""
    start_s = time.perf_counter()
    try:
        return call(argument)
    except Exception as error:
        choice.fail(error)
        return None
    finally:
        choice.hooks_s += time.perf_counter() - start_s
