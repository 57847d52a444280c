"""Chooses who drafts and how far, from what steps cost and how often guesses were right."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.speculation.proposer import Guess, Proposer
from hloserve.runtime.speculation.step_cost import StepCost

PRIOR_WEIGHT = 3  # a first chance counts as this many checked guesses
KEEP_PER_GUESS = 0.97  # how much of the evidence outlives a newer guess of its kind
KEEP_PER_STEP = 0.995  # and a step, so that a proposer that was given up is tried again
HOPE = 0.8  # a model's chance, before any of its guesses was checked
MIN_CHANCE = 0.15  # a less likely token is not worth even the host's time

# What drafting may lose, in steps. It pauses when that is spent, and wins it back as steps run.
ALLOWANCE_PER_STEP, FIRST_ALLOWANCE, MAX_ALLOWANCE = 0.007, 1.5, 8
PLAIN_STEP_EVERY = 64  # so that the time of a step without drafts stays known


@dataclass(slots=True)
class _Rate:
    right: float = 0.0
    checked: float = 0.0

    def chance(self, prior: float) -> float:
        return (self.right + PRIOR_WEIGHT * prior) / (self.checked + PRIOR_WEIGHT)

    def add(self, right: float, checked: float, keep: float) -> None:
        self.right, self.checked = keep * self.right + right, keep * self.checked + checked


@dataclass(eq=False)
class _Source:
    """A proposer, and its record."""

    proposer: Proposer
    overall: _Rate = field(default_factory=_Rate)
    kinds: dict[Hashable, _Rate] = field(default_factory=lambda: defaultdict(_Rate))
    slowness: float = 1.0  # its rounds' real cost, over the one that it states

    @property
    def round_cost(self) -> float:
        return (self.proposer.round_cost or 0) * self.slowness

    @property
    def chance(self) -> float:
        """Of a guess that is not yet made. One that costs nothing is always worth a look."""
        return self.overall.chance(HOPE) if self.round_cost else 1


@dataclass(slots=True)
class _Draft:
    start: int  # where in the sequence it would go
    guesses: list[Guess] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # the guesses, less a last unlikely one
    chance: float = 1.0  # that all of those are right


class Speculator:
    """Costs and gains are in steps of one token. Each token is drafted only if it is worth more
    than the time that it adds, at the rate that tokens have lately been made.
    """

    def __init__(
        self,
        proposers: Sequence[Proposer],  # the cheapest first
        max_length: int,
        free_tokens: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._sources = [_Source(proposer) for proposer in proposers]
        self.max_length, self._clock, self._cost = max_length, clock, StepCost(free_tokens)
        self._drafts: dict[tuple[ChoiceState, _Source], _Draft] = {}
        self._num_tokens = 0  # in the step, with the drafts so far
        self._num_plain = 0  # and without them
        self._started_s = self._drafted_s = 0.0
        self._speed_up = _Rate()  # the time that steps would have taken, over what they took
        self._allowance, self._num_drafted_steps = FIRST_ALLOWANCE, 0

    def begin(self, num_tokens: int) -> bool:
        """Starts on a step of that many tokens, and returns whether any draft could pay."""
        self._num_tokens = self._num_plain = num_tokens
        self._started_s = self._drafted_s = self._clock()
        is_due_a_plain_step = self._num_drafted_steps >= PLAIN_STEP_EVERY
        may_draft = self._allowance > 0 and self._cost.unit_s and not is_due_a_plain_step
        return bool(may_draft) and self._gain(0.9, 1) > 0

    def draft(self, limits: Mapping[ChoiceState, int]) -> dict[ChoiceState, list[int]]:
        """At most that many tokens for each choice, whose blocks have room for them."""
        sources = [source for source in self._sources if source.proposer.round_cost is not None]
        left = [choice for choice in limits if limits[choice]]
        for index, source in enumerate(sources):
            # A guess much less likely than a later proposer's leaves the choice to that one.
            rivals = (
                each.chance for each in sources[index + 1 :] if self._pays(each, [1] * len(left))
            )
            drafts = {choice: _Draft(len(choice.sequence.token_ids)) for choice in left}
            self._extend(source, drafts, limits, 0.75 * max(rivals, default=0))
            for choice, draft in drafts.items():
                if draft.guesses:
                    self._drafts[choice, source] = draft
            left = [choice for choice in left if not drafts[choice].token_ids]
        self._drafted_s = self._clock()
        return {choice: d.token_ids for (choice, _), d in self._drafts.items() if d.token_ids}

    def observe(self, num_accepted: int, is_decode: bool) -> None:
        """Ends a step whose tokens are final. One with a prompt says little of the costs."""
        for (choice, source), draft in self._drafts.items():
            for guess, token_id in zip(
                draft.guesses, choice.sequence.token_ids[draft.start :], strict=False
            ):
                for rate in (source.overall, source.kinds[guess.kind]):
                    rate.add(guess.token_id == token_id, 1, KEEP_PER_GUESS)
                if guess.token_id != token_id:
                    break
        self._drafts = {}
        if not is_decode:
            return
        plain, has_drafts = self._num_plain, self._num_tokens > self._num_plain
        self._cost.observe(self._num_tokens, self._clock() - self._drafted_s)
        # The step's own time is left out, since the machine's noise is no gain or loss of ours.
        spent = (
            self._cost.of(self._num_tokens)
            + (self._drafted_s - self._started_s) / self._cost.unit_s
        )
        worth = self._cost.of(plain) * (1 + num_accepted / plain)
        self._speed_up.add(worth, spent, keep=0.9)
        self._allowance = min(
            self._allowance + (1 + ALLOWANCE_PER_STEP) * worth - spent, MAX_ALLOWANCE
        )
        self._num_drafted_steps = (self._num_drafted_steps + 1) * has_drafts
        for source in self._sources:
            source.overall.add(0, 0, KEEP_PER_STEP)

    def forget(self, choice: ChoiceState) -> None:
        for source in self._sources:
            source.proposer.forget(choice)

    def close(self) -> None:
        for source in self._sources:
            source.proposer.close()

    def _extend(
        self,
        source: _Source,
        drafts: Mapping[ChoiceState, _Draft],
        limits: Mapping[ChoiceState, int],
        least_first_chance: float,
    ) -> None:
        while drafts and self._pays(source, [draft.chance for draft in drafts.values()]):
            start_s = self._clock()
            guesses = source.proposer.guess({c: draft.token_ids for c, draft in drafts.items()})
            if stated := source.proposer.round_cost:
                slowness = (self._clock() - start_s) / self._cost.unit_s / stated
                source.slowness += 0.1 * (min(slowness, 2 * source.slowness) - source.slowness)
            going_on = {}
            for choice, guess in guesses.items():
                draft = drafts[choice]
                draft.guesses.append(guess)
                chance = draft.chance * source.kinds[guess.kind].chance(guess.chance)
                least = MIN_CHANCE if draft.token_ids else max(least_first_chance, MIN_CHANCE)
                if chance > least and self._gain(chance, 1) > 0:
                    draft.token_ids.append(guess.token_id)
                    draft.chance, self._num_tokens = chance, self._num_tokens + 1
                    if len(draft.token_ids) < limits[choice]:
                        going_on[choice] = draft
            drafts = going_on

    def _pays(self, source: _Source, chances: Sequence[float]) -> bool:
        """Whether to ask for one more token for drafts that have these chances so far."""
        if not source.round_cost:
            return True
        gain = self._gain(source.chance * sum(chances), len(chances))
        return gain > source.round_cost * self._cost.of(len(chances))

    def _gain(self, expected: float, num_tokens: int) -> float:
        """The time saved by more tokens in the step, of which `expected` will be accepted."""
        cost, speed_up = self._cost.of, max(self._speed_up.chance(1), 1)
        added = max(cost(self._num_tokens + num_tokens) - cost(self._num_tokens), 0.02 * num_tokens)
        return expected * cost(self._num_plain) / self._num_plain / speed_up - added
