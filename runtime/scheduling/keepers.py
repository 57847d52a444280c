"""What a sequence holds of each kind of cache.

Every kind's entries are named by the same chain of block hashes, and entry `i` is known once block
`i` is full. Kinds differ in which entries it takes to go on from a boundary between blocks.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from hloserve.hlo_tools.contract import MAX_DRAFT_SLOTS, CacheKind, window_blocks
from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.sequence import Blocks, Chunk, Slots, TokenSequence

NO_LIMIT = sys.maxsize
CHECKPOINT_TOKENS = 4096  # apart in a long text; their KV weighs about as much as one state


class Keeper(ABC):
    spare_per_sequence = 0  # that admission leaves free, so that the newcomer is not preempted
    max_drafts = NO_LIMIT  # in one step

    def __init__(self, kind: CacheKind, pool: BlockPool, block_size: int) -> None:
        self.kind, self.pool, self.block_size = kind, pool, block_size

    @abstractmethod
    def span(self, boundary: int) -> range:
        """The entries that a sequence needs to go on after that many blocks."""

    @abstractmethod
    def need(self, sequence: TokenSequence, boundary: int) -> int:
        """How many it holds once it has started there."""

    @abstractmethod
    def start(self, sequence: TokenSequence, boundary: int, ids: list[int]) -> None:
        """`ids` are those of the span, and are retained for it."""

    @abstractmethod
    def lacking(self, sequence: TokenSequence) -> int:
        """How many more it must have before it can run."""

    @abstractmethod
    def grow(self, sequence: TokenSequence) -> None:
        """Gives it those."""

    @abstractmethod
    def prepare(self, chunk: Chunk) -> None:
        """Finds the places that a planned chunk writes, its drafts too."""

    @abstractmethod
    def advance(self, sequence: TokenSequence, before: int) -> None:
        """Follows `num_computed`, which was `before`."""

    @abstractmethod
    def held(self, sequence: TokenSequence) -> list[int]: ...

    def reach(self, sequence: TokenSequence) -> int:
        """How many of its tokens it has room for, with all that is free."""
        return NO_LIMIT

    def reserve(self, chunk: Chunk) -> None:  # noqa: B027
        """Takes what `reach` counted on, for a chunk that may still grow."""

    def draft_room(self, chunk: Chunk) -> int:
        return self.reach(chunk.sequence) - chunk.end

    def locate(self, sequence: TokenSequence, index: int) -> int | None:
        """Where a computed entry of the sequence is, if anywhere."""
        (block_hash,) = sequence.block_hashes(index, index + 1, self.block_size)
        return self.pool.cache.blocks.get(block_hash)

    def stops(self, sequence: TokenSequence) -> set[int]:
        """The boundaries whose spans are worth keeping."""
        interval = max(CHECKPOINT_TOKENS // self.block_size, 1)
        return sequence.stops.union(
            range(interval, sequence.length // self.block_size + 1, interval)
        )


class BlockKeeper(Keeper):
    """Holds blocks for the tokens that a sequence has, or with a window, for those in reach."""

    spare_per_sequence = 1

    def __init__(self, kind: CacheKind, pool: BlockPool, block_size: int, window: int = 0) -> None:
        super().__init__(kind, pool, block_size)
        self._quota = window_blocks(window, block_size) if window else NO_LIMIT

    def span(self, boundary: int) -> range:
        return range(max(boundary - (self._quota - 2), 0), boundary)

    def need(self, sequence: TokenSequence, boundary: int) -> int:
        count = self._blocks_for(sequence.length) - self.span(boundary).start
        return min(count, self._quota_of(sequence))

    def start(self, sequence: TokenSequence, boundary: int, ids: list[int]) -> None:
        first = self.span(boundary).start
        sequence.blocks[self.kind] = Blocks([0] * first + ids, first)

    def lacking(self, sequence: TokenSequence) -> int:
        blocks = sequence.blocks[self.kind]
        wanted = min(self._blocks_for(sequence.length), blocks.first + self._quota_of(sequence))
        return max(wanted - len(blocks.ids), 0)

    def grow(self, sequence: TokenSequence) -> None:
        sequence.blocks[self.kind].ids += self.pool.allocate(self.lacking(sequence))

    def reach(self, sequence: TokenSequence) -> int:
        return (len(sequence.blocks[self.kind].ids) + self.pool.num_free) * self.block_size

    def prepare(self, chunk: Chunk) -> None:
        ids = chunk.sequence.blocks[self.kind].ids
        if (missing := self._blocks_for(chunk.end + chunk.num_drafts) - len(ids)) > 0:
            ids += self.pool.allocate(missing)

    reserve = prepare

    def advance(self, sequence: TokenSequence, before: int) -> None:
        blocks, size = sequence.blocks[self.kind], self.block_size
        first, stop = before // size, sequence.num_computed // size
        if stop > first:
            for index, block_hash in enumerate(sequence.block_hashes(first, stop, size), first):
                self.pool.cache.add(block_hash, blocks.ids[index])
        if (needed := self._blocks_for(sequence.length)) < len(blocks.ids):  # for rejected drafts
            self.pool.release(blocks.ids[needed:])
            del blocks.ids[needed:]
        # It keeps the span of its last token's block, for its other choices and for a lease.
        if behind := range(blocks.first, self.span((sequence.num_computed - 1) // size).start):
            spans = list(map(self.span, self.stops(sequence)))
            for index in behind:
                is_wanted = any(index in span for span in spans)
                self.pool.release([blocks.ids[index]], evict_first=not is_wanted)
                blocks.ids[index] = 0
            blocks.first = behind.stop

    def held(self, sequence: TokenSequence) -> list[int]:
        blocks = sequence.blocks[self.kind]
        return blocks.ids[blocks.first :]

    def locate(self, sequence: TokenSequence, index: int) -> int | None:
        blocks = sequence.blocks[self.kind]
        return blocks.ids[index] if index >= blocks.first else super().locate(sequence, index)

    def _quota_of(self, sequence: TokenSequence) -> int:
        """A mutual tile cannot be cut to fit what is free, so its room is held beforehand."""
        tiles = sequence.mutual_tiles()
        return self._quota + (self._blocks_for(max(tile.size for tile in tiles)) if tiles else 0)

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


class StateKeeper(Keeper):
    """Holds a slot of the sequence's own, and its latest checkpoint. No state is ever copied.

    A step saves the state at a stop, or after a draft, in a slot that is free. If none is, the
    sequence goes without.
    """

    def __init__(self, kind: CacheKind, pool: BlockPool, block_size: int) -> None:
        super().__init__(kind, pool, block_size)
        self.max_drafts = min(MAX_DRAFT_SLOTS, pool.num_blocks // 3)

    def span(self, boundary: int) -> range:
        return range(max(boundary - 1, 0), boundary)

    def need(self, sequence: TokenSequence, boundary: int) -> int:
        return 1 + len(self.span(boundary))

    def start(self, sequence: TokenSequence, boundary: int, ids: list[int]) -> None:
        checkpoint = next(iter(ids), None)
        sequence.slots = Slots(checkpoint, checkpoint)

    def lacking(self, sequence: TokenSequence) -> int:
        return _slots(sequence).own is None

    def grow(self, sequence: TokenSequence) -> None:
        (_slots(sequence).own,) = self.pool.allocate(1)

    def draft_room(self, chunk: Chunk) -> int:
        return self.pool.num_free

    def prepare(self, chunk: Chunk) -> None:
        sequence, slots, size = chunk.sequence, _slots(chunk.sequence), self.block_size
        wanted = list(range(chunk.end + 1, chunk.end + chunk.num_drafts + 1))
        if not slots.writes and (ends := range(chunk.start // size + 1, chunk.end // size + 1)):
            # A reply may end anywhere, so each of its blocks gets a checkpoint, in turn.
            stops = self.stops(sequence)
            newest = max(sequence.num_prompt_tokens + 1, sequence.length)
            wanted += (end * size for end in reversed(ends) if end in stops or end * size >= newest)
        wanted = wanted[: self.pool.num_free]
        slots.writes.update(zip(wanted, self.pool.allocate(len(wanted)), strict=True))
        assert slots.own is not None
        slots.writes.setdefault(chunk.end, slots.own)

    def advance(self, sequence: TokenSequence, before: int) -> None:
        slots, done = _slots(sequence), sequence.num_computed
        writes, own, slots.writes = slots.writes, slots.own, {}
        slots.read = writes[done]
        for position, slot in sorted(writes.items()):
            if slot == own:
                continue
            if position <= done and position % self.block_size == 0:
                self._keep(sequence, position // self.block_size, slot)
            elif position == done and own is not None:
                self.pool.release([own])
                slots.own = slot
            else:
                self.pool.release([slot])

    def held(self, sequence: TokenSequence) -> list[int]:
        slots = _slots(sequence)
        ids = dict.fromkeys((slots.checkpoint, slots.own, *slots.writes.values()))
        return [slot for slot in ids if slot is not None]

    def _keep(self, sequence: TokenSequence, boundary: int, slot: int) -> None:
        slots = _slots(sequence)
        if slots.checkpoint is not None:
            if slots.is_passing and self.pool.num_holders(slots.checkpoint) == 1:
                self.pool.forget(slots.checkpoint)
            self.pool.release([slots.checkpoint])
        (block_hash,) = sequence.block_hashes(boundary - 1, boundary, self.block_size)
        self.pool.cache.add(block_hash, slot)
        slots.checkpoint, slots.is_passing = slot, boundary not in self.stops(sequence)


def make_keepers(
    sizes: Mapping[CacheKind, int], block_size: int, window: int = 0, keep_idle: bool = True
) -> list[Keeper]:
    def make(kind: CacheKind, pool: BlockPool) -> Keeper:
        if kind is CacheKind.STATE:
            return StateKeeper(kind, pool, block_size)
        return BlockKeeper(kind, pool, block_size, window if kind is CacheKind.WINDOWED else 0)

    return [make(kind, BlockPool(count, keep_idle)) for kind, count in sizes.items()]


def furthest_boundary(
    keepers: Sequence[Keeper],
    hashes: Sequence[bytes],
    is_elsewhere: Callable[[Keeper, bytes], bool] = lambda keeper, block_hash: False,
) -> int:
    """The last one whose span every kind has, in its prefix cache or elsewhere."""
    boundary, pending = len(hashes), list(keepers)
    whole: set[Keeper] = set()  # those that have every entry before it
    while pending:
        keeper = pending.pop(0)
        cached, span = keeper.pool.cache.blocks, keeper.span(boundary)
        gaps = (i for i in span if hashes[i] not in cached and not is_elsewhere(keeper, hashes[i]))
        if (gap := next(gaps, None)) is not None:
            boundary = gap  # any later one needs that entry too
            pending = list(keepers)
        whole |= set() if span.start else {keeper}
        pending = [each for each in pending if each not in whole]
    return boundary


def _slots(sequence: TokenSequence) -> Slots:
    assert sequence.slots is not None
    return sequence.slots
