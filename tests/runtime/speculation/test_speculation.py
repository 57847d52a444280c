import random
from array import array

import pytest

from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.speculation.prompt_lookup import MATCH_LENGTHS, PromptLookup
from hloserve.runtime.speculation.proposer import Guess
from hloserve.runtime.speculation.speculator import Speculator
from hloserve.runtime.speculation.step_cost import StepCost
from tests.runtime.engines import request


def started(tokens=(1,), n=1):
    choices = ChoiceGroup(request(tokens, n=n), print, 10_000, b"").choices
    for choice in choices:
        choice.start()
    return choices


def plain_look_up(tokens, count):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


def test_lookup_continues_the_latest_longest_match():
    rng, lookup, (choice,) = random.Random(0), PromptLookup(), started()
    for _ in range(2000):
        # These ids' bytes also match one another when shifted.
        tokens = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 40)) * rng.randint(1, 2)
        choice.sequence.token_ids, draft = array("i", tokens), []
        while len(draft) < 4 and (guesses := lookup.guess({choice: draft})):
            draft.append(guesses[choice].token_id)
        assert draft == plain_look_up(tokens, 4)


class Machine:
    """A model that always writes 0, on a clock of its own, and a proposer for it."""

    def __init__(self, round_cost=0.35, streams=1, step_cost=None):
        self.round_cost, self.now, self.random = round_cost, 0.0, random.Random(0)
        self.step_cost = step_cost or (lambda tokens: max(0.9 + tokens / 10, 0.3 * tokens))
        self.choices = started(n=streams)
        self.speculator = Speculator([self], 8, free_tokens=4, clock=lambda: self.now)

    def guess(self, drafts):
        self.now += self.round_cost * self.step_cost(len(drafts))
        chances = {choice: self.random.choice(self.chances) for choice in drafts}
        return {c: Guess(int(self.random.random() > p), p, 0.8) for c, p in chances.items()}

    def speed_up(self, *chances, steps=400):
        """Each guess has one of these chances, and its kind tells which."""
        self.chances, start, made, streams = chances, self.now, 0, len(self.choices)
        for _ in range(steps):
            may_draft = self.speculator.begin(streams)
            drafts = self.speculator.draft(dict.fromkeys(self.choices, 8)) if may_draft else {}
            seconds = self.step_cost(streams + sum(map(len, drafts.values())))
            self.now += seconds * self.random.uniform(0.95, 1.05)
            accepted = [[*drafts.get(choice, ()), 1].index(1) for choice in self.choices]
            for choice, count in zip(self.choices, accepted, strict=True):
                choice.sequence.token_ids.extend([0] * (count + 1))
            self.speculator.observe(sum(accepted), is_decode=True)
            made += streams + sum(accepted)
        return made / streams * self.step_cost(streams) / (self.now - start)


def test_good_drafts_come_near_the_best_fixed_length():
    machine = Machine()
    best = max(
        sum(0.89**n for n in range(length + 1)) / (0.35 * length + machine.step_cost(length + 1))
        for length in range(9)
    )
    assert machine.speed_up(0.89) > 0.95 * best > 1.3


def test_knowing_which_guesses_are_doubtful_pays():
    assert Machine().speed_up(1, 1, 1, 0.3) > 1.04 * Machine().speed_up(0.825)


@pytest.mark.parametrize(
    ("settings", "chance"),
    [
        ({}, 0),
        ({}, 0.4),
        ({"round_cost": 0}, 0),
        ({"round_cost": 0.9}, 0.9),
        ({"streams": 16}, 0.9),
        ({"step_cost": lambda tokens: 0.2 + 0.8 * tokens}, 0.85),
    ],
    ids=["wrong", "often wrong", "wrong and free", "dear", "full batch", "experts"],
)
def test_drafts_that_do_not_pay_cost_under_two_percent(settings, chance):
    assert Machine(**settings).speed_up(chance) > 0.98


def test_a_proposer_that_was_given_up_is_tried_again():
    machine = Machine()
    machine.speed_up(0)
    machine.speed_up(0.95, steps=600)
    assert machine.speed_up(0.95) > 1.4


def test_free_guesses_that_are_right_fill_the_step():
    assert Machine(round_cost=0).speed_up(1) > 3


@pytest.mark.parametrize("free_tokens", [2, 12])
def test_step_cost_learns_the_machine_from_its_steps(free_tokens):
    machine, learned = StepCost(free_tokens), StepCost(4)
    for num_tokens in [1, 3, 3, 8, 8] * 30:
        learned.observe(num_tokens, 0.01 * machine.of(num_tokens))
    assert [learned.of(n) for n in (3, 8)] == pytest.approx(
        [machine.of(n) for n in (3, 8)], rel=0.02
    )
