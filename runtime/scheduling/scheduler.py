"""Decides what each step computes. A pure state machine: it runs nothing and reads no clock."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.sequence import Chunk, Plan, TokenSequence


@dataclass(frozen=True)
class StepLimits:
    block_size: int
    max_tokens: int
    max_rows: int
    max_logits: int


class _Budget:
    """The chunks of a step so far, and what they leave."""

    def __init__(self, limits: StepLimits) -> None:
        self.tokens, self.logits = limits.max_tokens, limits.max_logits
        self.chunks: list[Chunk] = []

    def take(self, sequence: TokenSequence) -> None:
        start = sequence.num_computed
        first_logit = max(start, sequence.next_logit)
        end = min(sequence.length, start + self.tokens, first_logit + self.logits)
        if end > start and not sequence.loading:
            num_logits = max(0, end - first_logit)
            self.chunks.append(Chunk(sequence, start, end - start, num_logits))
            self.tokens -= end - start
            self.logits -= num_logits


class Scheduler:
    """First come, first served, under one budget for decodes and prefill chunks.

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
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()

    def add(self, sequence: TokenSequence, first: bool = False) -> None:
        """The caller has checked that the sequence, at its longest, fits the pool alone."""
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def remove(self, sequence: TokenSequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            return
        self.running.remove(sequence)
        self._pool.release(sequence.block_ids)
        sequence.block_ids, sequence.num_computed, sequence.loading = [], 0, False

    def must_preempt(self) -> bool:
        """Whether the next plan lacks blocks for the running sequences' newest tokens."""
        missing = sum(self._blocks_for(each.length) - len(each.block_ids) for each in self.running)
        return missing > self._pool.num_free

    def plan(self) -> Plan:
        num_preempted = self._grow_running()
        budget = _Budget(self._limits)
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_pending > 1):
            budget.take(sequence)
        while not num_preempted and budget.tokens and budget.logits and self._admit():
            budget.take(self.running[-1])
        return Plan(_decodes_first(budget.chunks), num_preempted, budget.tokens, budget.logits)

    def add_drafts(self, plan: Plan, wanted: Mapping[TokenSequence, int]) -> Plan:
        """Extends chunks that reach their sequence's end. A draft takes only what is spare."""
        spare = left = min(plan.spare_tokens, plan.spare_logits)
        chunks = []
        for chunk in plan.chunks:
            sequence = chunk.sequence
            room = (len(sequence.block_ids) + self._pool.num_free) * self._block_size - chunk.end
            count = min(wanted.get(sequence, 0), left, room)
            if count:
                self._cover(sequence, chunk.end + count)
                left -= count
            chunks.append(replace(chunk, num_drafts=count) if count else chunk)
        used = spare - left
        tokens, logits = plan.spare_tokens - used, plan.spare_logits - used
        return Plan(_decodes_first(chunks), plan.num_preempted, tokens, logits)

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
                victim = next(other for other in reversed(self.running) if not other.loading)
                self.remove(victim)
                self.add(victim, first=True)
                num_preempted += 1
        return num_preempted

    def _cover(self, sequence: TokenSequence, num_tokens: int) -> bool:
        missing = self._blocks_for(num_tokens) - len(sequence.block_ids)
        if missing > self._pool.num_free:
            return False
        if missing > 0:
            sequence.block_ids += self._pool.allocate(missing)
        return True

    def _admit(self) -> bool:
        """Starts the first waiting sequence, if all of it fits."""
        if not self.waiting or len(self.running) >= self._limits.max_rows:
            return False
        sequence, pool = next(iter(self.waiting)), self._pool
        hashes = sequence.block_hashes(0, sequence.next_logit // self._block_size, self._block_size)
        hits = pool.cache.match(hashes)
        if len(hits) < len(hashes) and self._is_coming(len(hits), hashes[len(hits)]):
            return False
        num_shared = sum(pool.num_holders(block_id) > 0 for block_id in hits)
        # A spare block for each running sequence keeps this one from being preempted at once.
        needed = self._blocks_for(len(sequence.token_ids)) - num_shared + len(self.running)
        if needed > pool.num_free:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        pool.retain(hits)
        sequence.block_ids, sequence.num_computed = hits, len(hits) * self._block_size
        self._cover(sequence, len(sequence.token_ids))
        sequence.loading = self._start_load(sequence)
        return True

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


def _decodes_first(chunks: list[Chunk]) -> list[Chunk]:
    return sorted(chunks, key=lambda chunk: chunk.num_tokens + chunk.num_drafts > 1)
