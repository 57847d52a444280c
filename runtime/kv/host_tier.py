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
        self._room_bytes, self._max_bytes = max_bytes, max_bytes
        self._blocks: OrderedDict[bytes, tuple[Future[np.ndarray], int]] = OrderedDict()
        self._splitter = ThreadPoolExecutor(1, "hloserve-kv-host")

    def save(self, evicted: Sequence[tuple[bytes, int]], block_bytes: int) -> None:
        """Takes blocks of one group. Call it before asking for anything that overwrites them."""
        new = {key: block_id for key, block_id in evicted if self.find(key) is None}
        if not new or block_bytes > self._max_bytes:
            return
        copy = self._kv_cache.copy_to_host(new.values())
        for index, key in enumerate(new):
            self._blocks[key] = self._splitter.submit(_join_layers, copy, index), block_bytes
        self._room_bytes -= len(new) * block_bytes
        while self._room_bytes < 0:
            _, (_, size) = self._blocks.popitem(last=False)  # the one used longest ago
            self._room_bytes += size

    def find(self, block_hash: bytes) -> Future[np.ndarray] | None:
        if block_hash not in self._blocks:
            return None
        self._blocks.move_to_end(block_hash)
        return self._blocks[block_hash][0]

    def close(self) -> None:
        self._splitter.shutdown()
        self._blocks.clear()


def _join_layers(copy: Future[Layers], index: int) -> np.ndarray:
    # Memory of its own, so that dropping one block frees it whatever came in the same copy.
    return np.concatenate([layer[index] for layer in copy.result()])
