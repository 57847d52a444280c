from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.prefix_cache import root_hash
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import TokenSequence

BLOCK = 4


def make(num_blocks=16, max_tokens=8, max_rows=4, max_logits=4):
    pool = BlockPool(num_blocks)
    return Scheduler(StepLimits(BLOCK, max_tokens, max_rows, max_logits), pool), pool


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


class Serving(RuleBasedStateMachine):
    """Stands in for a model: each KV slot records the salt and the tokens that it was made from."""

    @initialize(
        num_blocks=st.integers(4, 12),
        tokens=st.integers(1, 12),
        rows=st.integers(1, 5),
        logits=st.integers(1, 6),
        keep_idle=st.booleans(),
    )
    def start(self, num_blocks, tokens, rows, logits, keep_idle):
        self.limits = StepLimits(BLOCK, tokens, rows, logits)
        self.pool = BlockPool(num_blocks, keep_idle)
        self.scheduler = Scheduler(self.limits, self.pool, self.start_load)
        self.slots, self.salts, self.final_length, self.next_logit = {}, {}, {}, {}
        self.to_load, self.loads, self.leases = set(), [], []

    def contents(self, sequence, token_ids, position):
        return self.salts[sequence], tuple(token_ids[: position + 1])

    def start_load(self, sequence):
        first, stop = sequence.num_computed // BLOCK, sequence.next_logit // BLOCK
        if sequence not in self.to_load or first == stop:
            return False
        self.pool.retain(block_ids := sequence.block_ids[first:stop])
        self.loads.append((sequence, first, block_ids))
        return True

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=4),
        repeat=st.integers(1, 3),
        new=st.integers(1, 20),
        salt=st.sampled_from([None, None, "a"]),
        score=st.booleans(),
        load=st.booleans(),
        priority=st.integers(0, 1),
        caller=st.sampled_from([0, 0, 0, 1, 2]),
    )
    def arrive(self, prompt, repeat, new, salt, score, load, priority, caller):
        sequence = add(self.scheduler, prompt * repeat, salt, score, priority, caller)
        self.salts[sequence], self.next_logit[sequence] = salt, sequence.next_logit
        self.final_length[sequence] = min(len(prompt) * repeat + new, self.pool.num_blocks * BLOCK)
        if load:
            self.to_load.add(sequence)

    @precondition(lambda self: self.final_length)
    @rule(index=st.integers(0, 100), lease=st.booleans())
    def abort(self, index, lease):
        sequence = list(self.final_length)[index % len(self.final_length)]
        if lease:
            self.leases.append(sequence.block_ids[: sequence.num_computed // BLOCK])
            self.pool.retain(self.leases[-1])
        self.scheduler.remove(sequence)
        del self.final_length[sequence]

    @precondition(lambda self: self.leases)
    @rule()
    def end_lease(self):
        self.pool.release(self.leases.pop(0))

    @precondition(lambda self: self.loads)
    @rule(arrived=st.integers(0, 3))
    def end_load(self, arrived):
        sequence, first, block_ids = self.loads.pop(0)
        for index, block_id in enumerate(block_ids):
            for offset in range(BLOCK):
                right = self.contents(
                    sequence, sequence.token_ids, (first + index) * BLOCK + offset
                )
                self.slots[block_id, offset] = right if index < arrived else "damaged"
        self.scheduler.finish_load(sequence, min(arrived, len(block_ids)))
        self.pool.release(block_ids)

    @rule(count=st.integers(1, 6), drafted=st.integers(0, 5), accepted=st.integers(0, 5))
    def steps(self, count, drafted, accepted):
        for _ in range(count):
            self.step(drafted, accepted)

    def step(self, drafted, accepted):
        was_running = set(self.scheduler.running)
        was_foreseen, plan = self.scheduler.must_preempt(), self.scheduler.plan()
        assert (
            was_foreseen
            == bool(plan.num_preempted)
            == bool(was_running - set(self.scheduler.running))
        )
        assert plan.chunks == sorted(plan.chunks, key=lambda chunk: chunk.num_tokens > 1)
        chunks, spare = [], min(plan.spare_tokens, plan.spare_logits)
        for chunk in plan.chunks:
            if chunk.sequence.num_pending == 1:
                left = self.final_length[chunk.sequence] - chunk.end - 1
                chunk = self.scheduler.make_room(chunk, min(drafted, left, spare))
                spare -= chunk.num_drafts
            chunks.append(chunk)
        sizes = [chunk.num_tokens + chunk.num_drafts for chunk in chunks]
        assert sum(sizes) <= self.limits.max_tokens and len(chunks) <= self.limits.max_rows
        assert sum(c.num_logits + c.num_drafts for c in chunks) <= self.limits.max_logits
        for chunk in chunks:
            self.compute(chunk, min(accepted, chunk.num_drafts))

    def compute(self, chunk, accepted):
        sequence, rejected = chunk.sequence, chunk.num_drafts - accepted
        token_ids = [*sequence.token_ids[: chunk.end], *[0] * accepted, *[9] * rejected]
        for position in range(len(token_ids)):
            block_id = sequence.block_ids[position // BLOCK]
            contents = self.contents(sequence, token_ids, position)
            if position < chunk.start:
                assert self.slots[block_id, position % BLOCK] == contents
            else:
                assert self.pool.num_holders(block_id) == 1 and block_id not in self.pool.cache
                self.slots[block_id, position % BLOCK] = contents
        if chunk.num_logits:  # each position's logits come once, in order, despite preemption
            assert chunk.end - chunk.num_logits == self.next_logit[sequence]
            self.next_logit[sequence] = chunk.end + accepted
        if chunk.end == len(sequence.token_ids):
            assert chunk.num_logits
            sequence.token_ids.extend([0] * accepted + [1])
        self.scheduler.commit(chunk, accepted)
        if len(sequence.token_ids) == self.final_length[sequence]:
            self.scheduler.remove(sequence)
            del self.final_length[sequence]

    @invariant()
    def every_block_is_accounted_for(self):
        holders = [sequence.block_ids for sequence in self.final_length]
        holders += self.leases + [block_ids for *_, block_ids in self.loads]
        self.pool.audit(block_id for block_ids in holders for block_id in block_ids)
        queued = Counter([*self.scheduler.running, *waiting(self.scheduler)])
        assert queued == Counter(list(self.final_length))

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        while self.leases:
            self.end_lease()
        for _ in range(100 * len(self.final_length)):
            while self.loads:
                self.end_load(1)
            self.step(0, 0)
            self.every_block_is_accounted_for()
            if not self.final_length:
                break
        while self.loads:
            self.end_load(0)
        assert not self.final_length
        assert self.pool.num_free == self.pool.num_blocks


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=60, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
