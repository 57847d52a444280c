import random
from array import array

import pytest

from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.scheduling.sequence import Chunk, Plan
from hloserve.runtime.speculation.prompt_lookup import MATCH_LENGTHS, look_up
from hloserve.runtime.speculation.speculator import Speculator, StepCost
from tests.runtime.engines import request


def plain_look_up(tokens, count):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


def test_lookup_continues_the_latest_longest_match():
    rng = random.Random(0)
    for _ in range(2000):
        # These ids' bytes also match one another when shifted.
        tokens = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 40)) * rng.randint(1, 2)
        assert look_up(array("i", tokens), 4) == plain_look_up(tokens, 4)


class Eager:
    def __init__(self, round_cost):
        self.round_cost = round_cost

    def propose(self, lengths):
        return {choice: [0] * length for choice, length in lengths.items()}


def draft_lengths(acceptances, streams=1, round_cost=0.0):
    """The first stream's draft length at each step, when all or none of a draft is accepted."""
    speculator = Speculator(Eager(round_cost), 8, "cpu")
    choices = {}
    for choice in ChoiceGroup(request([1], n=streams), print, 1000, b"").choices:
        sequence = choice.start()
        sequence.token_ids.append(1)
        sequence.num_computed, choices[sequence] = 1, choice
    plan = Plan([Chunk(sequence, 1, 1, 1) for sequence in choices], 0, 100, 100)
    lengths = []
    for accepted in acceptances:
        drafts = speculator.draft(plan, choices)
        for sequence, draft in drafts.items():
            speculator.observe(choices[sequence], len(draft), len(draft) * accepted)
        lengths.append(len(drafts.get(next(iter(choices)), ())))
    return lengths


def test_drafts_lengthen_when_accepted_and_nearly_stop_when_not():
    lengths = draft_lengths([True] * 10 + [False] * 200 + [True] * 60)
    assert lengths[0] < lengths[9]
    assert 0 < sum(lengths[110:210]) <= 10
    assert lengths[-1] == lengths[9]


def test_drafts_shorten_under_load_and_when_drafting_is_costly():
    half = [True, False] * 10
    light = sum(draft_lengths(half))
    assert light > sum(draft_lengths(half, streams=3)) > sum(draft_lengths(half, streams=32)) == 0
    assert light > sum(draft_lengths(half, round_cost=0.4)) > 0


@pytest.mark.parametrize("free_tokens", [3, 40])
def test_step_cost_learns_the_machine_from_its_steps(free_tokens):
    machine, learned = StepCost(free_tokens), StepCost(6)
    for num_tokens in [256, 1, 2, 1] * 30:
        learned.observe(num_tokens, 0.01 * machine.of(num_tokens))
    assert learned.of(24) == pytest.approx(machine.of(24), rel=0.02)
