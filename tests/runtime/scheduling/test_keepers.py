"""The scheduler over every mix of cache kinds."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hloserve.hlo_tools.contract import CacheKind, window_blocks
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.keepers import furthest_boundary, make_keepers
from hloserve.runtime.scheduling.scheduler import Scheduler
from tests.runtime.scheduling.test_scheduler import BLOCK, add, run, waiting

PAGED, WINDOWED, STATE = CacheKind


def make(sizes, block_size=32, window=100):
    keepers = make_keepers(sizes, block_size, window)
    return Scheduler(StepLimits(block_size, 512, 8, 8), keepers), keepers


def serve(scheduler, token_ids, new_tokens=1):
    """Returns how many tokens were cached, and all of the tokens."""
    sequence = add(scheduler, token_ids)
    cached = run(scheduler).chunks[0].start
    while len(sequence.token_ids) < len(token_ids) + new_tokens:
        run(scheduler)
    scheduler.remove(sequence)
    return cached, list(sequence.token_ids)


MIXES = [{PAGED: 999, WINDOWED: 30}, {PAGED: 999, STATE: 6}, {PAGED: 999, WINDOWED: 30, STATE: 6}]


@pytest.mark.parametrize("sizes", MIXES, ids=str)
@pytest.mark.parametrize("dropped", [0, 4, 16])
def test_a_next_turn_recomputes_at_most_two_blocks_of_what_it_shares(sizes, dropped):
    scheduler, history = make(sizes)[0], list(range(2000))
    for turn in range(12):
        prompt = history + [turn] * (37 + turn)
        cached, whole = serve(scheduler, prompt, new_tokens=150)
        assert not turn or len(history) - 40 * bool(dropped) - cached <= 64
        # A template that drops the thinking leaves the last prompt a few tokens before its end.
        history = prompt[:-dropped] + [99] * 40 if dropped else whole


@pytest.mark.parametrize("sizes", MIXES, ids=str)
def test_a_shared_system_prompt_is_a_hit_from_the_third_request_on(sizes):
    scheduler, system = make(sizes)[0], list(range(1000))
    cached = [serve(scheduler, system + [user] * 300)[0] for user in range(5)]
    assert cached[2:] == [992] * 3


@pytest.mark.parametrize("sizes", [*MIXES, {STATE: 6}, {WINDOWED: 40}], ids=str)
def test_prompts_that_arrive_together_compute_their_common_part_once(sizes):
    scheduler, computed = make(sizes)[0], 0
    sequences = [add(scheduler, [*range(1000), *[user] * 50]) for user in range(2)]
    while not all(len(each.token_ids) > 1050 for each in sequences):
        computed += sum(chunk.num_tokens for chunk in run(scheduler).chunks)
    assert computed < 1200


def test_blocks_behind_a_window_go_back_to_the_pool():
    scheduler, (_, windowed) = make({PAGED: 999, WINDOWED: 999})
    add(scheduler, range(3000))
    for _ in range(100):
        run(scheduler)
        assert windowed.pool.num_blocks - windowed.pool.num_free <= window_blocks(100, 32)


def test_a_long_text_has_a_checkpoint_at_intervals_and_its_reply_only_the_last():
    scheduler, (_, state) = make({PAGED: 999, STATE: 99})
    serve(scheduler, range(9020), new_tokens=500)
    assert len(state.pool.cache.idle) == 4  # two intervals, and the ends of the prompt and reply
    assert serve(scheduler, [*range(8500), 0])[0] == 8192


class Serving(RuleBasedStateMachine):
    """Stands in for a model: each place records the salt and the tokens that it was made from."""

    @initialize(
        num_blocks=st.integers(4, 12),
        kinds=st.sets(st.sampled_from(CacheKind), min_size=1),
        window=st.integers(1, 10),
        spare=st.integers(0, 5),
        tokens=st.integers(1, 12),
        rows=st.integers(1, 5),
        logits=st.integers(1, 6),
        keep_idle=st.booleans(),
    )
    def start(self, num_blocks, kinds, window, spare, tokens, rows, logits, keep_idle):
        self.limits, self.window = StepLimits(BLOCK, tokens, rows, logits), window
        sizes = {
            PAGED: num_blocks,
            WINDOWED: window_blocks(window, BLOCK) + spare,
            STATE: 2 + spare,
        }
        sizes = {kind: size for kind, size in sizes.items() if kind in kinds}
        self.keepers, self.longest = (
            make_keepers(sizes, BLOCK, window, keep_idle),
            num_blocks * BLOCK,
        )
        self.scheduler = Scheduler(self.limits, self.keepers, self.start_load)
        self.memory, self.salts, self.final_length, self.next_logit = {}, {}, {}, {}
        self.to_load, self.loads, self.leases = set(), [], []

    def contents(self, sequence, token_ids, position):
        return self.salts[sequence], tuple(token_ids[: position + 1])

    def start_load(self, sequence, cached):
        stop = sequence.next_logit // BLOCK
        has_room = all(len(k.span(stop)) <= k.pool.num_free for k in self.keepers)
        if sequence not in self.to_load or cached == stop or not has_room:
            return False
        entries = [(k, i, *k.pool.allocate(1)) for k in self.keepers for i in k.span(stop)]
        self.loads.append((sequence, entries))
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
        self.final_length[sequence] = min(len(prompt) * repeat + new, self.longest)
        if load:
            self.to_load.add(sequence)

    @precondition(lambda self: self.final_length)
    @rule(index=st.integers(0, 100), lease=st.booleans())
    def abort(self, index, lease):
        sequence = list(self.final_length)[index % len(self.final_length)]
        if lease and sequence.is_placed:
            spans = ((k, k.span(sequence.num_computed // BLOCK)) for k in self.keepers)
            found = [(k, i, k.locate(sequence, i)) for k, span in spans for i in span]
            self.leases.append([entry for entry in found if entry[2] is not None])
            for keeper, _, block_id in self.leases[-1]:
                keeper.pool.retain([block_id])
        self.scheduler.remove(sequence)
        del self.final_length[sequence]

    @precondition(lambda self: self.leases)
    @rule()
    def end_lease(self):
        for keeper, _, block_id in self.leases.pop(0):
            keeper.pool.release([block_id])

    @precondition(lambda self: self.loads)
    @rule(arrived=st.integers(0, 9))
    def end_load(self, arrived):
        sequence, entries = self.loads.pop(0)
        for number, (keeper, index, block_id) in enumerate(entries):
            for offset in range(BLOCK):  # a state is what follows its block's last token
                right = self.contents(sequence, sequence.token_ids, index * BLOCK + offset)
                place = (keeper.kind, block_id, 0 if keeper.kind is STATE else offset)
                self.memory[place] = right if number < arrived else "damaged"
            if number < arrived:
                keeper.pool.cache.add(*sequence.block_hashes(index, index + 1, BLOCK), block_id)
        self.scheduler.finish_load(sequence)
        for keeper, _, block_id in entries:
            keeper.pool.release([block_id])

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

    def write(self, keeper, block_id, offset, contents):
        assert keeper.pool.num_holders(block_id) == 1 and block_id not in keeper.pool.cache
        self.memory[keeper.kind, block_id, offset] = contents

    def touch_blocks(self, keeper, chunk, token_ids):
        first = max(chunk.start + 1 - self.window, 0) if keeper.kind is WINDOWED else 0
        for position in range(first, len(token_ids)):
            block_id = chunk.sequence.blocks[keeper.kind].ids[position // BLOCK]
            contents = self.contents(chunk.sequence, token_ids, position)
            if position < chunk.start:
                assert self.memory[keeper.kind, block_id, position % BLOCK] == contents
            else:
                self.write(keeper, block_id, position % BLOCK, contents)

    def touch_state(self, keeper, chunk, token_ids):
        sequence, slots = chunk.sequence, chunk.sequence.slots
        before = self.contents(sequence, token_ids, chunk.start - 1) if chunk.start else None
        assert self.memory.get((STATE, slots.read, 0)) == before
        for count, slot in sorted(slots.writes.items()):
            assert chunk.start < count <= len(token_ids)
            self.write(keeper, slot, 0, self.contents(sequence, token_ids, count - 1))

    def compute(self, chunk, accepted):
        sequence, rejected = chunk.sequence, chunk.num_drafts - accepted
        token_ids = [*sequence.token_ids[: chunk.end], *[0] * accepted, *[9] * rejected]
        for keeper in self.keepers:
            (self.touch_state if keeper.kind is STATE else self.touch_blocks)(
                keeper, chunk, token_ids
            )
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
        moving = [
            entry for entries in (*self.leases, *(e for _, e in self.loads)) for entry in entries
        ]
        for keeper in self.keepers:
            held = [
                block for each in self.final_length if each.is_placed for block in keeper.held(each)
            ]
            keeper.pool.audit([*held, *(block_id for k, _, block_id in moving if k is keeper)])
        queued = Counter([*self.scheduler.running, *waiting(self.scheduler)])
        assert queued == Counter(list(self.final_length))

    @invariant()
    def the_furthest_boundary_is_found(self):
        for sequence in self.final_length:
            hashes = sequence.block_hashes(0, len(sequence.token_ids) // BLOCK, BLOCK)
            assert furthest_boundary(self.keepers, hashes) == max(
                boundary
                for boundary in range(len(hashes) + 1)
                if all(
                    hashes[i] in k.pool.cache.blocks for k in self.keepers for i in k.span(boundary)
                )
            )

    def teardown(self):
        if not hasattr(self, "keepers"):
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
        assert all(each.pool.num_free == each.pool.num_blocks for each in self.keepers)


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=120, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
