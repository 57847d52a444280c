from collections import Counter

from hloserve.hlo_tools.contract import CacheKind
from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.keepers import make_keepers
from hloserve.runtime.scheduling.prefix_cache import root_hash
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import TokenSequence

BLOCK = 4


def make(num_blocks=16, max_tokens=8, max_rows=4, max_logits=4):
    keepers = make_keepers({CacheKind.PAGED: num_blocks}, BLOCK)
    return Scheduler(StepLimits(BLOCK, max_tokens, max_rows, max_logits), keepers), keepers[0].pool


def add(scheduler, token_ids, salt=None, score=False, priority=0, caller=None):
    sequence = TokenSequence(token_ids, root_hash(salt), score, priority, caller)
    scheduler.add(sequence)
    return sequence


def run(scheduler):
    plan = scheduler.plan()
    for chunk in plan.chunks:
        if chunk.end == len(chunk.sequence.token_ids):
            chunk.sequence.token_ids.append(0)
        scheduler.commit(chunk)
    return plan


def waiting(scheduler):
    return list(scheduler.waiting.in_turn(Counter(), 1000))


def spans(plan):
    return [(chunk.start, chunk.end) for chunk in plan.chunks]


def test_decodes_come_first_and_are_charged_to_the_budget():
    scheduler, _ = make()
    add(scheduler, [1, 2])
    run(scheduler)
    add(scheduler, range(20))
    assert spans(run(scheduler)) == [(2, 3), (0, 7)]


def test_blocks_are_allocated_as_tokens_arrive():
    scheduler, pool = make()
    add(scheduler, [1, 2, 3])
    used = []
    for _ in range(7):
        run(scheduler)
        used.append(pool.num_blocks - pool.num_free)
    assert used == [1, 1, 2, 2, 2, 2, 3]


def test_request_waits_until_all_of_it_fits():
    scheduler, _ = make(num_blocks=6)
    first, second = add(scheduler, range(6)), add(scheduler, range(100, 120))
    run(scheduler)
    assert waiting(scheduler) == [second]
    scheduler.remove(first)
    assert spans(run(scheduler)) == [(0, 8)]


def test_newest_is_preempted_and_recomputed_before_it_decodes_again():
    scheduler, _ = make(num_blocks=4, max_tokens=4)
    old, new = add(scheduler, [1, 2]), add(scheduler, [3, 4])
    while not (plan := run(scheduler)).num_preempted:
        pass
    assert [chunk.sequence for chunk in plan.chunks] == [old]
    assert waiting(scheduler) == [new]
    while len(old.token_ids) < 16:  # which evicts all that the preempted one had cached
        run(scheduler)
    scheduler.remove(old)
    chunks = [run(scheduler).chunks[0] for _ in range(3)]
    assert [(c.start, c.end, c.num_logits) for c in chunks] == [(0, 4, 0), (4, 8, 0), (8, 9, 1)]


def test_step_that_preempts_admits_nobody():
    scheduler, _ = make(num_blocks=5, max_rows=2)
    add(scheduler, [1])
    add(scheduler, [2])
    add(scheduler, [3])
    while not (plan := run(scheduler)).num_preempted:
        pass
    assert len(plan.chunks) == len(scheduler.running) == 1


def test_equal_prompts_that_arrive_together_are_computed_once():
    scheduler, _ = make(max_tokens=64)
    for _ in range(3):
        add(scheduler, range(13))
    assert spans(run(scheduler)) == [(0, 13)]
    assert spans(run(scheduler)) == [(13, 14), (12, 13), (12, 13)]


def test_least_recently_used_prefix_is_evicted_tail_first():
    scheduler, _ = make(num_blocks=6, max_tokens=64)

    def cached_tokens(token_ids):
        sequence = add(scheduler, token_ids)
        start = run(scheduler).chunks[0].start
        scheduler.remove(sequence)
        return start

    older, newer = range(9), range(100, 109)
    assert [cached_tokens(p) for p in (newer, older, newer, range(200, 209))] == [0, 0, 8, 0]
    assert [cached_tokens(newer), cached_tokens(older)] == [8, 4]


def test_scoring_skips_prefix_hits_and_keeps_to_the_logits_budget():
    scheduler, _ = make(max_tokens=64)
    add(scheduler, range(9))
    scheduler.remove(run(scheduler).chunks[0].sequence)
    add(scheduler, range(9), score=True)
    assert [spans(run(scheduler)) for _ in range(3)] == [[(0, 4)], [(4, 8)], [(8, 9)]]


def make_large():
    return make(num_blocks=10_000, max_tokens=512, max_rows=8, max_logits=64)[0]


def sizes(plan):
    return {chunk.sequence: chunk.num_tokens for chunk in plan.chunks}


def test_a_short_request_and_its_stream_get_short_steps_beside_a_long_prompt():
    scheduler = make_large()
    long = add(scheduler, range(6000), caller=1)
    assert sizes(run(scheduler)) == {long: 512}
    short = add(scheduler, [7] * 16, caller=2)
    plans = [sizes(run(scheduler)) for _ in range(3)]
    assert [plan[short] for plan in plans] == [16, 1, 1]
    assert all(64 < plan[long] < 128 for plan in plans)
    scheduler.remove(short)
    assert sizes(run(scheduler))[long] > 400


def test_prompts_of_one_caller_keep_whole_steps():
    scheduler = make_large()
    short, long = add(scheduler, [7] * 16), add(scheduler, range(6000))
    assert sizes(run(scheduler)) == {short: 16, long: 496}


def test_a_deep_prompt_takes_smaller_chunks():
    scheduler = make_large()
    long = add(scheduler, range(6000))
    while long.num_computed < 4096:
        run(scheduler)
    assert sizes(run(scheduler)) == {long: 256}


def test_a_flood_of_short_and_urgent_prompts_does_not_starve_a_long_one():
    scheduler = make_large()
    long = add(scheduler, range(2000), caller=1)
    run(scheduler)
    for step in range(40):
        for index in range(4):
            add(scheduler, [step] * 60, salt=str(index), priority=-1, caller=2)
        for chunk in run(scheduler).chunks:
            if chunk.num_logits and chunk.sequence is not long:
                scheduler.remove(chunk.sequence)
    assert long.num_computed >= 2000


def test_a_twin_that_waits_to_share_a_prompt_holds_up_nobody():
    scheduler = make_large()
    long, _ = add(scheduler, range(6000)), add(scheduler, range(6000))
    run(scheduler)
    short = add(scheduler, [7] * 16)
    assert sizes(run(scheduler)).keys() == {long, short}


def test_a_lower_priority_starts_first():
    scheduler, _ = make(max_rows=1)
    late, first, second = (add(scheduler, [1], priority=p) for p in (1, -5, -5))
    for sequence in (first, second, late):
        assert sizes(run(scheduler)) == {sequence: 1}
        scheduler.remove(sequence)


def test_a_higher_priority_is_preempted_first_however_old():
    scheduler, _ = make(num_blocks=4)
    old = add(scheduler, [1, 2], priority=1)
    run(scheduler)
    add(scheduler, [3, 4])
    while not run(scheduler).num_preempted:
        pass
    assert waiting(scheduler) == [old]


def test_a_caller_with_every_row_gives_up_a_fair_share_and_no_more():
    scheduler = make_large()
    for index in range(100):
        add(scheduler, [index], caller="many")
    run(scheduler)
    one = add(scheduler, range(20), caller="one")
    assert scheduler.must_preempt() and one in sizes(run(scheduler))
    for index in range(50):
        add(scheduler, [index], caller="more")
    assert sum(run(scheduler).num_preempted for _ in range(30)) == 3
    assert Counter(each.caller for each in scheduler.running) == {"many": 4, "one": 1, "more": 3}


def test_a_row_is_not_given_up_to_a_less_urgent_caller():
    scheduler, _ = make(max_rows=2)
    urgent = [add(scheduler, [index], priority=-1, caller=1) for index in range(2)]
    run(scheduler)
    add(scheduler, [5], caller=2)
    assert list(sizes(run(scheduler))) == urgent


def test_freed_blocks_are_reused_before_untouched_ones():
    pool = BlockPool(1_000_000)
    first = pool.allocate(3)
    pool.release(first)
    assert sorted(pool.allocate(4)) == [0, 1, 2, 3]
