"""Decides what each step computes. A pure state machine: it runs nothing and reads no clock."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.budget import Budget, StepLimits
from hloserve.runtime.scheduling.sequence import Chunk, Plan, TokenSequence
from hloserve.runtime.scheduling.waiting import WaitingQueue


class Scheduler:
    """Gives each step one budget: decodes take theirs first, and prompts share the rest.

    A running sequence holds blocks for all the tokens that it has, and none for future ones. A
    block enters the prefix cache only after the step that fills it, so no row reads what another
    is writing. `start_load` is told of each admission. If it returns true, the sequence waits for
    `finish_load`, while the loader fills its next blocks.
    """

    def __init__(
        self,
        limits: StepLimits,
        pool: BlockPool,
        start_load: Callable[[TokenSequence], bool] = lambda sequence: False,
    ) -> None:
        self._limits, self._pool, self._start_load = limits, pool, start_load
        self._block_size = limits.block_size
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
        self._pool.release(sequence.block_ids)
        sequence.block_ids, sequence.num_computed, sequence.loading = [], 0, False

    def must_preempt(self) -> bool:
        """Whether the next plan lacks blocks for the newest tokens, or a row for a newcomer."""
        missing = sum(self._blocks_for(each.length) - len(each.block_ids) for each in self.running)
        return missing > self._pool.num_free or self._unfair_holder() is not None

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
            elif sequence.num_pending:
                prompts[sequence] = sequence.num_pending
        if not num_preempted and self.waiting:
            prompts |= self._newcomers()
        if prompts:
            self._share(budget, prompts)
        chunks = sorted(budget.chunks.values(), key=lambda chunk: chunk.num_tokens > 1)
        return Plan(chunks, num_preempted + bool(holder), budget.tokens, budget.logits)

    def make_room(self, chunk: Chunk, num_drafts: int) -> Chunk:
        """Covers up to that many tokens past a chunk that ends its sequence, with free blocks."""
        sequence = chunk.sequence
        room = (len(sequence.block_ids) + self._pool.num_free) * self._block_size - chunk.end
        num_drafts = min(num_drafts, room)
        self._cover(sequence, chunk.end + num_drafts)
        return Chunk(sequence, chunk.start, chunk.num_tokens, chunk.num_logits, num_drafts)

    def commit(self, chunk: Chunk, num_accepted_drafts: int = 0) -> None:
        """Records a chunk as run. Accepted drafts are already in its sequence's `token_ids`."""
        sequence = chunk.sequence
        self._advance(sequence, chunk.end + num_accepted_drafts)
        sequence.next_logit = max(sequence.next_logit, sequence.num_computed)
        if chunk.num_drafts:
            needed = self._blocks_for(len(sequence.token_ids))
            self._pool.release(sequence.block_ids[needed:])
            del sequence.block_ids[needed:]

    def finish_load(self, sequence: TokenSequence, num_blocks: int) -> None:
        """Records that the next `num_blocks` arrived. The rest of the sequence is computed."""
        if sequence.loading:  # else it was removed meanwhile
            sequence.loading = False
            self._advance(sequence, sequence.num_computed + num_blocks * self._block_size)

    def _advance(self, sequence: TokenSequence, num_computed: int) -> None:
        first, stop = sequence.num_computed // self._block_size, num_computed // self._block_size
        sequence.num_computed = num_computed
        if stop > first:
            hashes = sequence.block_hashes(first, stop, self._block_size)
            for block_hash, block_id in zip(hashes, sequence.block_ids[first:stop], strict=True):
                self._pool.cache.add(block_hash, block_id)

    def _grow_running(self) -> int:
        """Finds blocks for the newest tokens, and returns how many sequences that preempted."""
        num_preempted = 0
        for sequence in list(self.running):
            while sequence.block_ids and not self._cover(sequence, sequence.length):
                # A loader keeps its blocks to its end, so preempting for those would free nothing.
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

    def _cover(self, sequence: TokenSequence, num_tokens: int) -> bool:
        missing = self._blocks_for(num_tokens) - len(sequence.block_ids)
        if missing > self._pool.num_free:
            return False
        if missing > 0:
            sequence.block_ids += self._pool.allocate(missing)
        return True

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
            if not sequence.loading:
                budget.take_prompt(sequence, share=1 if turn else 0.5)

    def _startable(self) -> Iterator[tuple[TokenSequence, list[int]]]:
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
            found[sequence] = sequence.length - len(hits) * self._block_size
        return found

    def _admit(self, sequence: TokenSequence) -> bool:
        hits = self._hits(sequence)  # again, since each admission changes them
        if hits is None or not self._fits(sequence, hits):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._pool.retain(hits)
        sequence.block_ids, sequence.num_computed = hits, len(hits) * self._block_size
        self._cover(sequence, len(sequence.token_ids))
        sequence.loading = self._start_load(sequence)
        return True

    def _hits(self, sequence: TokenSequence) -> list[int] | None:
        """The cached blocks that it would start from, or None if waiting will bring more."""
        hashes = sequence.block_hashes(0, sequence.next_logit // self._block_size, self._block_size)
        hits = self._pool.cache.match(hashes)
        is_early = len(hits) < len(hashes) and self._is_coming(len(hits), hashes[len(hits)])
        return None if is_early else hits

    def _fits(self, sequence: TokenSequence, hits: list[int]) -> bool:
        num_shared = sum(self._pool.num_holders(block_id) > 0 for block_id in hits)
        # A spare block for each running sequence keeps this one from being preempted at once.
        needed = self._blocks_for(len(sequence.token_ids)) - num_shared + len(self.running)
        return len(self.running) < self._limits.max_rows and needed <= self._pool.num_free

    def _is_coming(self, index: int, block_hash: bytes) -> bool:
        """Whether a running sequence is about to fill this block, so that waiting shares it."""
        size = self._block_size
        return any(
            other.num_computed < (index + 1) * size <= len(other.token_ids)
            and other.block_hashes(index, index + 1, size) == [block_hash]
            for other in self.running
        )

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
