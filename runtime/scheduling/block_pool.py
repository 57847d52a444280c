"""Counts who holds each KV block."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hloserve.runtime.scheduling.prefix_cache import PrefixCache


class BlockPool:
    """Hands out freed blocks, then untouched ones, and only then evicts from the prefix cache.

    An untouched block costs no memory, here or on the device.
    """

    def __init__(self, num_blocks: int, keep_idle: bool = True) -> None:
        self.num_blocks = num_blocks
        self.cache = PrefixCache()
        self.evicted: list[tuple[bytes, int]] = []  # its owner clears this before they are written
        self._keep_idle = keep_idle  # whether a cached block outlives its last holder
        self._holders: dict[int, int] = {}
        self._freed: list[int] = []
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def num_holders(self, block_id: int) -> int:
        return self._holders.get(block_id, 0)

    def allocate(self, count: int) -> list[int]:
        """The caller has checked `num_free`."""
        block_ids = [self._next_free() for _ in range(count)]
        self._holders.update(dict.fromkeys(block_ids, 1))
        return block_ids

    def retain(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            if block_id not in self._holders:
                del self.cache.idle[block_id]
            self._holders[block_id] = self.num_holders(block_id) + 1

    def release(self, block_ids: Sequence[int], evict_first: bool = False) -> None:
        # Last first: a sequence's tail is useless without its head, so it is evicted sooner.
        for block_id in reversed(block_ids):
            self._holders[block_id] -= 1
            if self._holders[block_id]:
                continue
            del self._holders[block_id]
            if block_id in self.cache and not self._keep_idle:
                self.cache.remove(block_id)
            if block_id in self.cache:
                self.cache.idle[block_id] = None
                self.cache.idle.move_to_end(block_id, last=not evict_first)
            else:
                self._freed.append(block_id)

    def forget(self, block_id: int | None) -> None:
        """Takes a block out of the prefix cache, if it is there."""
        if block_id is not None and block_id in self.cache:
            self.cache.remove(block_id)
            if block_id not in self._holders:
                del self.cache.idle[block_id]
                self._freed.append(block_id)

    def audit(self, held: Iterable[int]) -> None:
        """Asserts that `held` is every reference there is, and that each block is in one state."""
        assert Counter(held) == self._holders
        states = [*self._holders, *self.cache.idle, *self._freed]
        assert sorted(states) == list(range(self._num_touched))
        assert all(block_id in self.cache for block_id in self.cache.idle)
        assert not any(block_id in self.cache for block_id in self._freed)

    def _next_free(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        block_id, _ = self.cache.idle.popitem(last=False)
        self.evicted.append((self.cache.remove(block_id), block_id))
        return block_id
