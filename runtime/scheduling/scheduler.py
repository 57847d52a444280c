"""Decides what each step computes. A pure state machine: it runs nothing and reads no clock."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, takewhile

from hloserve.runtime.scheduling.budget import Budget, StepLimits
from hloserve.runtime.scheduling.keepers import NO_LIMIT, Keeper, furthest_boundary
from hloserve.runtime.scheduling.sequence import Chunk, Plan, TokenSequence
from hloserve.runtime.scheduling.waiting import WaitingQueue

TEMPLATE_TOKENS = 16  # at the end of a prompt, that the next turn may lack, such as `<think>`


class Scheduler:
    """Gives each step one budget: decodes take theirs first, and prompts share the rest.

    A running sequence holds what each keeper asks for the tokens that it has, and nothing for
    future ones. An entry joins the prefix cache only after the step that fills it, so no row reads
    what another is writing. `start_load` is told of each admission, and how many blocks of it are
    cached. If it returns true, the sequence waits for `finish_load`, while the cache is filled.
    `ready` says up to which position a running sequence has the features of its images.
    """

    def __init__(
        self,
        limits: StepLimits,
        keepers: Sequence[Keeper],
        start_load: Callable[[TokenSequence, int], bool] = lambda sequence, boundary: False,
        ready: Callable[[TokenSequence], int] = lambda sequence: NO_LIMIT,
    ) -> None:
        self._limits, self._keepers, self._start_load = limits, keepers, start_load
        self._block_size, self._ready = limits.block_size, ready
        self.running: list[TokenSequence] = []  # oldest first
        self.waiting = WaitingQueue()

    def add(self, sequence: TokenSequence, first: bool = False) -> None:
        """The caller has checked that the sequence, at its longest, fits the pool alone."""
        self.waiting.add(sequence, first)

    def remove(self, sequence: TokenSequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for keeper in self._keepers if sequence.is_placed else ():
            keeper.pool.release(keeper.held(sequence))
        sequence.blocks, sequence.slots = {}, None
        sequence.num_computed, sequence.loading = 0, False

    def forget(self, sequence: TokenSequence, first_block: int) -> None:
        """Takes what it computed from that block on out of the prefix cache."""
        stop = sequence.num_computed // self._block_size
        for keeper in self._keepers:
            for block_hash in sequence.block_hashes(first_block, stop, self._block_size):
                keeper.pool.forget(keeper.pool.cache.blocks.get(block_hash))

    def must_preempt(self) -> bool:
        """Whether the next plan lacks blocks for the newest tokens, or a row for a newcomer."""
        placed = [each for each in self.running if each.is_placed]
        is_short = any(sum(map(k.lacking, placed)) > k.pool.num_free for k in self._keepers)
        return is_short or self._unfair_holder() is not None

    def plan(self) -> Plan:
        if holder := self._unfair_holder():
            self._preempt(holder)
        num_preempted = self._grow_running()
        budget, prompts = Budget(self._limits), {}
        for sequence in self.running:
            if sequence.loading or sequence.resting:
                continue
            if sequence.num_pending == 1:
                budget.take_decode(sequence)
            elif sequence.num_pending and self._ready(sequence) > sequence.num_computed:
                prompts[sequence] = sequence.num_pending
        if not num_preempted and self.waiting:
            prompts |= self._newcomers()
        if prompts:
            self._share(budget, prompts)
        chunks = sorted(budget.chunks.values(), key=Chunk.group)
        for keeper in self._keepers:
            for chunk in chunks:
                keeper.prepare(chunk)
        spare = min(budget.tokens, *(keeper.max_drafts for keeper in self._keepers))
        return Plan(chunks, num_preempted + bool(holder), spare, budget.logits)

    def make_room(self, chunk: Chunk, num_drafts: int) -> Chunk:
        """Covers up to that many tokens past a chunk that ends its sequence, with free blocks."""
        num_drafts = min(num_drafts, *(keeper.draft_room(chunk) for keeper in self._keepers))
        chunk = Chunk(chunk.sequence, chunk.start, chunk.num_tokens, chunk.num_logits, num_drafts)
        for keeper in self._keepers:
            keeper.prepare(chunk)
        return chunk

    def commit(self, chunk: Chunk, num_accepted_drafts: int = 0) -> None:
        """Records a chunk as run. Accepted drafts are already in its sequence's `token_ids`."""
        sequence = chunk.sequence
        sequence.num_computed = chunk.end + num_accepted_drafts
        sequence.next_logit = max(sequence.next_logit, sequence.num_computed)
        for keeper in self._keepers:
            keeper.advance(sequence, chunk.start)

    def finish_load(self, sequence: TokenSequence) -> None:
        """Starts the sequence from whatever the prefix cache now has."""
        if sequence.loading:  # else it was removed meanwhile
            sequence.loading = False
            self._place(sequence, furthest_boundary(self._keepers, self._hashes(sequence)))

    def _grow_running(self) -> int:
        """Finds room for the newest tokens, and returns how many sequences that preempted."""
        num_preempted = 0
        for sequence in list(self.running):
            for keeper in self._keepers:
                while sequence.is_placed and (lacking := keeper.lacking(sequence)):
                    if lacking <= keeper.pool.num_free:
                        keeper.grow(sequence)
                        break
                    # A loader keeps its blocks to its end, so preempting it would free nothing.
                    holders = (other for other in reversed(self.running) if not other.loading)
                    self._preempt(max(holders, key=lambda other: other.priority))
                    num_preempted += 1
        return num_preempted

    def _preempt(self, sequence: TokenSequence) -> None:
        self.remove(sequence)
        self.add(sequence, first=True)

    def _unfair_holder(self) -> TokenSequence | None:
        """With every row taken, the one to give to a caller who has at least two fewer."""
        if len(self.running) < self._limits.max_rows or not self.waiting:
            return None
        held = Counter(each.caller for each in self.running)
        if max(held.values()) < 2 or (found := next(self._startable(), None)) is None:
            return None
        newcomer, _ = found
        holders = [
            each
            for each in reversed(self.running)
            if held[each.caller] > held[newcomer.caller] + 1
            and each.priority >= newcomer.priority
            and not each.loading
        ]
        return max(holders, key=lambda each: (each.priority, held[each.caller]), default=None)

    def _share(self, budget: Budget, prompts: Mapping[TokenSequence, int]) -> None:
        """The oldest prompt gets half, so it never starves. The rest goes to the shortest first.

        `prompts` has the tokens that each has left, oldest first.
        """
        short = self._limits.short_tokens
        gives_token = budget.chunks or min(prompts.values()) <= short
        if gives_token and len({each.caller for each in (*budget.chunks, *prompts)}) > 1:
            budget.work = min(budget.work, short)
        by_urgency = sorted(prompts, key=lambda each: (each.priority, prompts[each]))
        for turn, sequence in enumerate([next(iter(prompts)), *by_urgency]):
            if sequence in self.waiting and (budget.is_spent or not self._admit(sequence)):
                continue
            if sequence.loading:
                continue
            reach = min(self._ready(sequence), *(k.reach(sequence) for k in self._keepers))
            budget.take_prompt(sequence, 1 if turn else 0.5, reach)
            for keeper in self._keepers:
                if chunk := budget.chunks.get(sequence):
                    keeper.reserve(chunk)

    def _startable(self) -> Iterator[tuple[TokenSequence, int]]:
        """Those near the head of the queue that wait only for room, with their cached blocks."""
        held, most = Counter(each.caller for each in self.running), self._limits.max_rows
        for sequence in islice(self.waiting.in_turn(held, most), most):
            if not sequence.resting and (hits := self._hits(sequence)) is not None:
                yield sequence, hits

    def _newcomers(self) -> dict[TokenSequence, int]:
        """Those whose turn it is for the free rows, with the tokens they would compute."""
        found = {}
        for sequence, hits in islice(self._startable(), self._limits.max_rows - len(self.running)):
            if not self._fits(sequence, hits):
                break  # those behind it would take the room that it is waiting for
            found[sequence] = sequence.length - hits * self._block_size
        return found

    def _admit(self, sequence: TokenSequence) -> bool:
        hits = self._hits(sequence)  # again, since each admission changes them
        if hits is None or not self._fits(sequence, hits):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.loading = self._start_load(sequence, hits)
        if not sequence.loading:
            self._place(sequence, hits)
            for keeper in self._keepers:
                keeper.grow(sequence)
        return True

    def _place(self, sequence: TokenSequence, boundary: int) -> None:
        hashes, size = self._hashes(sequence), self._block_size
        for keeper in self._keepers:
            ids = [keeper.pool.cache.blocks[hashes[index]] for index in keeper.span(boundary)]
            keeper.pool.retain(ids)
            keeper.start(sequence, boundary, ids)
        sequence.num_computed = boundary * size
        # Where it parted from an earlier request, another will too.
        parted = sum(1 for _ in takewhile(self._keepers[0].pool.cache.blocks.__contains__, hashes))
        ends = (sequence.num_prompt_tokens - back for back in (1, TEMPLATE_TOKENS))
        sequence.stops |= {boundary, parted, *(max(end, 0) // size for end in ends)}

    def _hashes(self, sequence: TokenSequence) -> list[bytes]:
        """Of the blocks that it need not compute."""
        return sequence.block_hashes(0, sequence.next_logit // self._block_size, self._block_size)

    def _hits(self, sequence: TokenSequence) -> int | None:
        """How many cached blocks it would start from, or None if waiting will bring more."""
        hashes = self._hashes(sequence)
        hits = furthest_boundary(self._keepers, hashes)
        return None if hits < len(hashes) and self._await_twin(hashes, hits) else hits

    def _fits(self, sequence: TokenSequence, hits: int) -> bool:
        def has_room(keeper: Keeper) -> bool:
            ids = (keeper.pool.cache.blocks[hashes[index]] for index in keeper.span(hits))
            num_shared = sum(keeper.pool.num_holders(block_id) > 0 for block_id in ids)
            spare = keeper.spare_per_sequence * len(self.running)
            return keeper.need(sequence, hits) - num_shared + spare <= keeper.pool.num_free

        hashes = self._hashes(sequence)
        return len(self.running) < self._limits.max_rows and all(map(has_room, self._keepers))

    def _await_twin(self, hashes: list[bytes], hits: int) -> bool:
        """Whether a running sequence is about to compute more of these, and will stop there."""
        size = self._block_size
        for other in self.running:
            count = min(len(other.token_ids) // size, len(hashes))
            if max(other.num_computed // size, hits) >= count:
                continue
            pairs = zip(other.block_hashes(hits, count, size), hashes[hits:count], strict=True)
            common = hits + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            if common > max(other.num_computed // size, hits):
                other.stops.add(common)
                return True
        return False
