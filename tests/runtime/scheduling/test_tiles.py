"""Prompts with tiles whose tokens see each other, in pools that barely hold one."""

import random

import pytest

from hloserve.hlo_tools.contract import CacheKind, window_blocks
from hloserve.runtime.requests.tiles import Tile, tiles_within
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.keepers import NO_LIMIT, make_keepers
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import TokenSequence

BLOCK, WINDOW, LARGEST = 4, 6, 12


def sequence_of(draw):
    length, tiles = 0, []
    for _ in range(draw.randrange(4)):
        start, size = length + draw.choice([0, 1, 5]), draw.choice([1, 7, LARGEST])
        tiles.append(Tile(start, 1, size, bytes([size, draw.randrange(2)]), list, True))
        length = start + size
    return TokenSequence(
        [1] * (length + draw.randint(1, 6)), b"", caller=draw.random(), tiles=tiles
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_tile_is_never_cut_or_early_and_every_prompt_ends(seed):
    draw, is_ready = random.Random(seed), False
    windowed = window_blocks(WINDOW, BLOCK) + LARGEST // BLOCK + draw.choice([0, 0, 3, 9])
    sizes = {CacheKind.PAGED: draw.choice([16, 60]), CacheKind.WINDOWED: windowed}

    def ready(sequence):
        ahead = tiles_within(sequence.tiles, sequence.num_computed, NO_LIMIT)
        return ahead[0].start if ahead and not is_ready else NO_LIMIT

    limits = StepLimits(BLOCK, draw.choice([LARGEST, 30]), 4, 4)
    scheduler = Scheduler(limits, make_keepers(sizes, BLOCK, WINDOW), ready=ready)
    left = [sequence_of(draw) for _ in range(8)]
    for sequence in left:
        scheduler.add(sequence)
    for _ in range(600):
        is_ready = draw.random() < 0.7
        plan = scheduler.plan()
        assert plan.chunks or plan.num_preempted or not (is_ready and left)
        assert sum(chunk.num_tokens for chunk in plan.chunks) <= limits.max_tokens
        assert (groups := [chunk.group() for chunk in plan.chunks]) == sorted(groups)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            tiles = tiles_within(sequence.tiles, chunk.start, chunk.end)
            assert chunk.is_mutual == bool(tiles)
            assert all(is_ready and t.start <= chunk.start and t.end == chunk.end for t in tiles)
            sequence.token_ids.extend([2] * (chunk.end == sequence.length))
            scheduler.commit(chunk)
            if sequence.length == sequence.num_prompt_tokens + 5:
                scheduler.remove(sequence)
                left.remove(sequence)
    assert not left
