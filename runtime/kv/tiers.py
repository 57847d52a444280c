"""Copies blocks between the pool and the tiers behind it, on threads of its own."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

import numpy as np

from hloserve.runtime.kv.device_pool import Group
from hloserve.runtime.kv.disk_tier import HEADER_BYTES, DiskTier
from hloserve.runtime.kv.host_tier import HostTier
from hloserve.runtime.kv.manager import KVCacheManager

logger = logging.getLogger(__name__)
READ_BATCH_BYTES = 4 << 20  # stays in the processor's cache between two copies
WRITE_BATCH_BYTES = 64 << 20  # a busy pool gives one turn a step
Source = Future[np.ndarray] | bytes  # a block in host memory, or a key on disk


class Place(NamedTuple):
    key: bytes  # in a tier
    group: Group
    block_id: int  # as the manager counts them


class Tiers:
    """Its methods run on the engine's thread."""

    def __init__(
        self, kv_cache: KVCacheManager, host: HostTier | None, disk: DiskTier | None
    ) -> None:
        self._kv_cache, self.host, self.disk = kv_cache, host, disk
        self._reader = ThreadPoolExecutor(1, "hloserve-kv-restore")
        self._writer = ThreadPoolExecutor(1, "hloserve-kv-save")

    def find(self, key: bytes) -> Source | None:
        if self.host and (block := self.host.find(key)):
            return block
        return key if self.disk and key in self.disk else None

    def read(self, sources: Sequence[Source], places: Sequence[Place]) -> Future[int]:
        """Resolves to how many blocks landed before the first miss."""
        return self._reader.submit(self._read, sources, places)

    def write(self, places: Sequence[Place]) -> Future[None]:
        """To disk. Later ones are dropped first, when there is no room."""
        assert self.disk is not None
        ends = accumulate(HEADER_BYTES + place.group.block_bytes for place in places)
        count = sum(end <= self.disk.usable_bytes for end in ends)
        return self._writer.submit(self._write, self.disk, places[:count])

    def close(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()
        if self.host:
            self.host.close()

    def _read(self, sources: Sequence[Source], places: Sequence[Place]) -> int:
        copies: deque[tuple[Future[None], np.ndarray]] = deque()
        num_read = 0
        try:
            for batch in _batches(places, READ_BATCH_BYTES):
                group = batch[0].group
                staging = np.empty((len(batch), group.block_bytes), np.uint8)
                # Reading goes on while earlier batches wait for a step to end.
                if copies and copies[0][0].done():
                    copy, used = copies.popleft()
                    copy.result()
                    staging = used if used.shape == staging.shape else staging
                wanted = sources[num_read : num_read + len(batch)]
                fetched = map(self._fetch, wanted, staging, strict=False)
                if count := sum(1 for _ in takewhile(bool, fetched)):
                    layers = np.split(
                        staging[:count], np.cumsum(group.slice_byte_size)[:-1], axis=1
                    )
                    ids = [place.block_id for place in batch[:count]]
                    copies.append((self._kv_cache.copy_from_host(ids, layers), staging))
                num_read += count
                if count < len(batch):
                    break
        finally:
            for copy, _ in copies:
                copy.result()
        # The rest is computed anyway, so saving it afresh mends any damage further on.
        for source in sources[num_read:]:
            if self.disk and isinstance(source, bytes):
                self.disk.discard(source)
        return num_read

    def _fetch(self, source: Source, out: np.ndarray) -> bool:
        if isinstance(source, bytes):
            return self.disk is not None and self.disk.read(source, out)
        out[:] = source.result()
        return True

    def _write(self, disk: DiskTier, places: Sequence[Place]) -> None:
        # A later block looks a little older, so that a sequence's tail is trimmed before its head.
        now_ns = time.time_ns()
        used_ns = {place.key: now_ns - 1000 * index for index, place in enumerate(places)}
        try:
            missing = [place for place in places if not disk.touch(place.key, used_ns[place.key])]
            for batch in _batches(missing, WRITE_BATCH_BYTES):
                layers = self._kv_cache.copy_to_host(place.block_id for place in batch).result()
                for row, place in enumerate(batch):
                    block = np.concatenate([layer[row] for layer in layers])
                    disk.write(place.key, block, used_ns[place.key])
        except OSError as error:
            logger.warning("Cannot save blocks to kv_cache_dir: %s", error)


def _batches(places: Sequence[Place], size_bytes: int) -> Iterator[list[Place]]:
    for group, run in groupby(places, lambda place: place.group):
        same, size = list(run), max(1, size_bytes // group.block_bytes)
        yield from (same[start : start + size] for start in range(0, len(same), size))
