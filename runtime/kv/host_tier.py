"""Keeps blocks that an accelerator evicted in host memory."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from hloserve.runtime.kv.device_pool import Layers
from hloserve.runtime.kv.manager import KVCacheManager


class HostTier:
    """Holds each block as its layers' bytes end to end. Only the engine's thread calls it."""

    def __init__(self, kv_cache: KVCacheManager, max_bytes: int) -> None:
        self._kv_cache = kv_cache
        self._max_blocks = max_bytes // sum(kv_cache.slice_byte_size)
        self._blocks: OrderedDict[bytes, Future[np.ndarray]] = OrderedDict()  # oldest use first
        self._splitter = ThreadPoolExecutor(1, "hloserve-kv-host")

    def save(self, evicted: Sequence[tuple[bytes, int]]) -> None:
        """Call it before asking for anything that overwrites the blocks."""
        new = {key: block_id for key, block_id in evicted if self.find(key) is None}
        if not new or not self._max_blocks:
            return
        copy = self._kv_cache.copy_to_host(new.values())
        for index, key in enumerate(new):
            self._blocks[key] = self._splitter.submit(_join_layers, copy, index)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)

    def find(self, block_hash: bytes) -> Future[np.ndarray] | None:
        if block_hash not in self._blocks:
            return None
        self._blocks.move_to_end(block_hash)
        return self._blocks[block_hash]

    def close(self) -> None:
        self._splitter.shutdown()
        self._blocks.clear()


def _join_layers(copy: Future[Layers], index: int) -> np.ndarray:
    # Memory of its own, so that dropping one block frees it whatever came in the same copy.
    return np.concatenate([layer[index] for layer in copy.result()])
