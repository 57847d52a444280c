"""Fills sequences' blocks from peers and tiers, and sends finished ones there."""

import logging
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.kv.disk_tier import DiskTier
from hloserve.runtime.kv.host_tier import HostTier
from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.scheduling.prefix_cache import chain_hash, root_hash
from hloserve.runtime.scheduling.sequence import TokenSequence

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

logger = logging.getLogger(__name__)
GIB = 1 << 30
ACCELERATOR_HOST_GIB = 4
READ_BATCH_BYTES = 4 << 20  # stays in the processor's cache between two copies
WRITE_BATCH_BYTES = 64 << 20  # a busy pool gives one turn a step
OnLoaded = Callable[[TokenSequence, int], None]


class KVMover:
    """Each move holds its own references to its blocks, so an abort cannot let them be reused.

    Public methods run on the engine's thread, and so do the ends of moves, through `post`.
    """

    def __init__(
        self,
        session: "Session",
        options: EngineOptions,
        pool: BlockPool,
        counts: Counter[str],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._kv_cache, self._block_size = session.kv_cache, session.config.block_size
        self._pool, self._counts, self._post = pool, counts, post
        self._role, self._lease_s = session.config.role, options.kv_lease_s
        self._block_bytes = sum(self._kv_cache.slice_byte_size)
        self._host = self._disk = None
        host_gib = options.kv_host_gib
        if host_gib is None and session.platform != "cpu":
            host_gib = ACCELERATOR_HOST_GIB
        if host_gib:
            self._host = HostTier(self._kv_cache, int(host_gib * GIB))
        if options.kv_cache_dir is not None:
            model = f"{session.fingerprint} {self._kv_cache.slice_byte_size}"
            max_bytes = int(options.kv_cache_dir_gib * GIB)
            self._disk = DiskTier(options.kv_cache_dir, max_bytes, model, self._block_bytes)
        if self._role != "both":
            secret, address = options.kv_secret, options.kv_address
            self._kv_cache.enable_transfers(secret, address, session.fingerprint)
        self._reader = ThreadPoolExecutor(1, "hloserve-kv-restore")
        self._writer = ThreadPoolExecutor(1, "hloserve-kv-save")
        self._moves: set[Future] = set()

    def load(self, group: ChoiceGroup, sequence: TokenSequence, on_loaded: OnLoaded) -> bool:
        """Starts to fill a newly admitted sequence, and returns whether it should wait for that."""
        lease, group.kv_lease = group.kv_lease, None
        if lease is None:
            return self._restore(sequence, on_loaded)
        if self._role != "decode":
            self._counts["kv_fallbacks"] += 1
            return self._restore(sequence, on_loaded)
        stop, contents = self._leased_part(group)
        first = min(sequence.num_computed // self._block_size, stop)
        if sequence.next_logit < stop * self._block_size:
            first = stop  # scoring must compute the prompt; reading nothing still ends the lease
        block_ids = sequence.block_ids[first:stop]

        def end(read: Future) -> None:
            if read.exception() and block_ids:
                self._counts["kv_fallbacks"] += 1
                logger.warning("Computing a prompt here, because %s", read.exception())
            if block_ids:
                on_loaded(sequence, 0 if read.exception() else len(block_ids))

        self.save_evicted()
        read = self._kv_cache.start_read(lease, block_ids, contents=contents, skip=first)
        self._hold(block_ids, read, end)
        return bool(block_ids)

    def export(self, group: ChoiceGroup, sequence: TokenSequence) -> dict[str, Any] | None:
        """Leases the prompt's blocks, all but the last, which the reader computes for logits."""
        count, contents = self._leased_part(group)
        if self._role != "prefill" or not count:
            return None
        block_ids = sequence.block_ids[:count]
        self._pool.retain(block_ids)
        on_release = partial(self._post, partial(self._pool.release, block_ids))
        return self._kv_cache.register_read(
            block_ids, self._lease_s, contents=contents, on_release=on_release
        )

    def save(self, sequence: TokenSequence) -> None:
        """Writes an ending sequence to disk now: a server that is killed evicts nothing first."""
        if self._disk and (count := sequence.num_computed // self._block_size):
            count = min(count, self._disk.max_blocks)
            hashes = sequence.block_hashes(0, count, self._block_size)
            block_ids = sequence.block_ids[:count]
            write = self._writer.submit(self._write, self._disk, hashes, block_ids)
            self._hold(block_ids, write, lambda write: None)

    def save_evicted(self) -> None:
        """Must come before any step or load that writes newly allocated blocks."""
        if self._host and self._pool.evicted:
            self._host.save(self._pool.evicted)
        self._pool.evicted.clear()

    def close(self) -> None:
        wait(self._moves)
        self._reader.shutdown()
        self._writer.shutdown()
        if self._host:
            self._host.close()
        self._kv_cache.disable_transfers()

    def _leased_part(self, group: ChoiceGroup) -> tuple[int, bytes]:
        """How many blocks a lease on this prompt has, and a name for their contents."""
        count = (group.num_prompt_tokens - 1) // self._block_size
        token_ids = array("i", group.request.prompt_token_ids[: count * self._block_size])
        return count, chain_hash(root_hash(group.request.cache_salt), token_ids)

    def _hold(self, block_ids: list[int], move: Future, end: Callable[[Future], None]) -> None:
        def release() -> None:
            end(move)
            self._moves.remove(move)
            self._pool.release(block_ids)

        self._pool.retain(block_ids)
        self._moves.add(move)
        move.add_done_callback(lambda _: self._post(release))

    def _restore(self, sequence: TokenSequence, on_loaded: OnLoaded) -> bool:
        first, size = sequence.num_computed // self._block_size, self._block_size
        sources: list[Future[np.ndarray] | bytes] = []  # a block in host memory, or a hash on disk
        for block_hash in sequence.block_hashes(first, sequence.next_logit // size, size):
            if self._host and (block := self._host.find(block_hash)):
                sources.append(block)
            elif self._disk and block_hash in self._disk:
                sources.append(block_hash)
            else:
                break
        if not sources:
            return False
        block_ids = sequence.block_ids[first : first + len(sources)]

        def end(read: Future) -> None:
            if read.exception():
                logger.warning("Cannot restore cached blocks: %s", read.exception())
            count = 0 if read.exception() else read.result()
            self._counts["kv_tier_tokens"] += count * size
            on_loaded(sequence, count)

        self.save_evicted()  # only now, since it may push the sources out of the host tier
        self._hold(block_ids, self._reader.submit(self._read, sources, block_ids), end)
        return True

    def _read(self, sources: Sequence[Future[np.ndarray] | bytes], block_ids: list[int]) -> int:
        """Returns how many blocks landed before the first miss."""
        size = max(1, READ_BATCH_BYTES // self._block_bytes)
        layer_ends = np.cumsum(self._kv_cache.slice_byte_size)[:-1]
        copies: deque[tuple[Future[None], np.ndarray]] = deque()
        num_read = 0
        try:
            while batch := sources[num_read : num_read + size]:
                # Reading goes on while earlier batches wait for a step to end.
                if copies and copies[0][0].done():
                    copy, staging = copies.popleft()
                    copy.result()
                else:
                    staging = np.empty((size, self._block_bytes), np.uint8)
                count = sum(1 for _ in takewhile(bool, map(self._fetch, batch, staging)))
                if count:
                    layers = np.split(staging[:count], layer_ends, axis=1)
                    ids = block_ids[num_read : num_read + count]
                    copies.append((self._kv_cache.copy_from_host(ids, layers), staging))
                num_read += count
                if count < len(batch):
                    break
        finally:
            for copy, _ in copies:
                copy.result()
        # The rest is computed anyway, so saving it afresh mends any damage further on.
        for source in sources[num_read:]:
            if self._disk and isinstance(source, bytes):
                self._disk.discard(source)
        return num_read

    def _fetch(self, source: Future[np.ndarray] | bytes, out: np.ndarray) -> bool:
        if isinstance(source, bytes):
            return self._disk is not None and self._disk.read(source, out)
        out[:] = source.result()
        return True

    def _write(self, disk: DiskTier, hashes: list[bytes], block_ids: list[int]) -> None:
        size, now_ns = max(1, WRITE_BATCH_BYTES // self._block_bytes), time.time_ns()
        # A later block looks a little older, so that a sequence's tail is trimmed before its head.
        used_ns = [now_ns - 1000 * index for index in range(len(hashes))]
        try:
            missing = [i for i, key in enumerate(hashes) if not disk.touch(key, used_ns[i])]
            for start in range(0, len(missing), size):
                batch = missing[start : start + size]
                layers = self._kv_cache.copy_to_host(block_ids[i] for i in batch).result()
                for row, i in enumerate(batch):
                    block = np.concatenate([layer[row] for layer in layers])
                    disk.write(hashes[i], block, used_ns[i])
        except OSError as error:
            logger.warning("Cannot save blocks to kv_cache_dir: %s", error)
