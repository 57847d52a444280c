"""Chooses how many tokens to draft, from each choice's acceptance so far and from the load."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.scheduling.sequence import Plan, TokenSequence

PRIOR_ACCEPTANCE = 0.6  # counts as one observation
KEEP_PER_DRAFT = 0.8  # how much of the evidence outlives a newer draft
KEEP_PER_STEP = 0.99  # and a step, so that a choice that gave up drafting tries again
MIN_ACCEPTANCE = 0.2  # a less likely token is not worth even the host's time
MAX_FREE_TOKENS = 128


class Proposer(Protocol):
    """Guesses next tokens. A wrong guess costs time, and never changes an output."""

    round_cost: float  # of drafting one token deeper, in steps of the model

    def propose(self, lengths: Mapping[ChoiceState, int]) -> Mapping[ChoiceState, Sequence[int]]:
        """At most that many tokens for each choice; it may leave any out."""

    def forget(self, choice: ChoiceState) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class _Evidence:
    accepted: float = 0.0
    rejected: float = 0.0

    @property
    def acceptance(self) -> float:
        return (self.accepted + PRIOR_ACCEPTANCE) / (self.accepted + self.rejected + 1)

    def fade(self, keep: float) -> None:
        self.accepted *= keep
        self.rejected *= keep


class StepCost:
    """A step waits for the weights, whatever its size, until its arithmetic takes longer.

    Where that happens depends on the machine and the weights' format, so real steps measure it.
    """

    def __init__(self, free_tokens: float) -> None:
        self._free_tokens = free_tokens  # a guess, until steps of both kinds have run
        self._small_step_s = self._token_s = 0.0

    def of(self, num_tokens: int) -> float:
        """The time of a step, where one of a single token takes about 1."""
        share = num_tokens / self._free_tokens
        return max(1 + share / 4, 1 / 4 + share)

    def observe(self, num_tokens: int, seconds: float) -> None:
        if num_tokens <= self._free_tokens:
            self._small_step_s = _blend(self._small_step_s, seconds / self.of(num_tokens))
        elif num_tokens >= 3 * self._free_tokens:
            self._token_s = _blend(self._token_s, seconds / (num_tokens + self._free_tokens / 4))
        if self._small_step_s and self._token_s:
            self._free_tokens = min(max(self._small_step_s / self._token_s, 2), MAX_FREE_TOKENS)


def _blend(average: float, sample: float) -> float:
    """A running mean that one stalled step cannot move far."""
    return 0.8 * average + 0.2 * min(sample, 2 * average) if average else sample


class Speculator:
    def __init__(self, proposer: Proposer, max_length: int, platform: str) -> None:
        self._proposer, self._max_length = proposer, max_length
        self.step_cost = StepCost(free_tokens=6 if platform == "cpu" else 64)
        self._evidence: dict[ChoiceState, _Evidence] = {}

    def draft(
        self, plan: Plan, choices: Mapping[TokenSequence, ChoiceState]
    ) -> dict[TokenSequence, Sequence[int]]:
        """Drafts for the plan's decodes."""
        decoding = [
            choices[chunk.sequence]
            for chunk in plan.chunks
            if chunk.sequence.num_pending == 1 and choices[chunk.sequence].num_generated
        ]
        num_tokens = sum(chunk.num_tokens for chunk in plan.chunks)
        lengths = self._lengths(decoding, num_tokens, min(plan.spare_tokens, plan.spare_logits))
        drafts = self._proposer.propose(lengths) if lengths else {}
        return {choice.sequence: draft for choice, draft in drafts.items() if draft}

    def observe(self, choice: ChoiceState, num_drafted: int, num_accepted: int) -> None:
        evidence = self._evidence[choice]
        evidence.fade(KEEP_PER_DRAFT)
        evidence.accepted += num_accepted
        evidence.rejected += num_accepted < num_drafted

    def forget(self, choice: ChoiceState) -> None:
        self._evidence.pop(choice, None)
        self._proposer.forget(choice)

    def close(self) -> None:
        self._proposer.close()

    def _lengths(
        self, choices: list[ChoiceState], num_tokens: int, spare: int
    ) -> dict[ChoiceState, int]:
        """Adds the likeliest draft tokens for as long as each raises the step's expected rate."""
        candidates = []  # minus the chance that a token is accepted, and whose it is
        for index, choice in enumerate(choices):
            evidence = self._evidence.setdefault(choice, _Evidence())
            evidence.fade(KEEP_PER_STEP)
            candidates.append((-evidence.acceptance, index))
        heapq.heapify(candidates)
        lengths: dict[ChoiceState, int] = {}
        expected, depth = float(num_tokens), 0
        rate = expected / self._cost(num_tokens, depth)
        while candidates and spare:
            minus_chance, index = heapq.heappop(candidates)
            choice, chance = choices[index], -minus_chance
            length = lengths.get(choice, 0) + 1
            if length > min(self._max_length, choice.group.max_tokens - choice.num_generated - 1):
                continue
            new_rate = (expected + chance) / self._cost(num_tokens + 1, max(depth, length))
            if chance < MIN_ACCEPTANCE or new_rate <= rate:
                break
            lengths[choice], depth, rate = length, max(depth, length), new_rate
            expected, num_tokens, spare = expected + chance, num_tokens + 1, spare - 1
            heapq.heappush(candidates, (-chance * self._evidence[choice].acceptance, index))
        return lengths

    def _cost(self, num_tokens: int, depth: int) -> float:
        return self.step_cost.of(num_tokens) + depth * self._proposer.round_cost
