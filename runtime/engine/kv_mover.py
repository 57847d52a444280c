"""Fills the prefix cache from peers and tiers, and sends finished sequences there."""

import functools
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from hloserve.hlo_tools.contract import CacheKind
from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.kv.disk_tier import DiskTier
from hloserve.runtime.kv.host_tier import HostTier
from hloserve.runtime.kv.tiers import Place, Source, Tiers
from hloserve.runtime.requests.tiles import tile_names
from hloserve.runtime.scheduling.keepers import Keeper, furthest_boundary
from hloserve.runtime.scheduling.prefix_cache import chain_hash, root_hash
from hloserve.runtime.scheduling.sequence import TokenSequence

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

logger = logging.getLogger(__name__)
GIB = 1 << 30
ACCELERATOR_HOST_GIB = 4


class Entry(NamedTuple):
    """A block or a state."""

    keeper: Keeper
    block_hash: bytes
    block_id: int  # in its keeper's pool, or -1 if it is not there


class KVMover:
    """Each move holds its own references to its entries, so an abort cannot let them be reused.

    Public methods run on the engine's thread, and so do the ends of moves, through `post`.
    """

    def __init__(
        self,
        session: Session,
        options: EngineOptions,
        keepers: Sequence[Keeper],
        counts: Counter[str],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._kv_cache, self._block_size = session.kv_cache, session.config.block_size
        self._groups = dict(zip(keepers, self._kv_cache.groups, strict=True))
        self._keepers, self._counts, self._post = keepers, counts, post
        self._role, self._lease_s = session.config.role, options.kv_lease_s
        host = disk = None
        host_gib = options.kv_host_gib
        if host_gib is None and session.platform != "cpu":
            host_gib = ACCELERATOR_HOST_GIB
        if host_gib:
            host = HostTier(self._kv_cache, int(host_gib * GIB))
        if options.kv_cache_dir is not None:
            model = f"{session.fingerprint} {self._kv_cache.slice_byte_size}"
            largest = max(group.block_bytes for group in self._kv_cache.groups)
            disk = DiskTier(
                options.kv_cache_dir, int(options.kv_cache_dir_gib * GIB), model, largest
            )
        if self._role != "both":
            secret, address = options.kv_secret, options.kv_address
            self._kv_cache.enable_transfers(secret, address, session.fingerprint)
        self._tiers = Tiers(self._kv_cache, host, disk)
        self._moves: set[Future] = set()

    def load(
        self,
        group: ChoiceGroup,
        sequence: TokenSequence,
        cached: int,
        on_loaded: Callable[[], None],
    ) -> bool:
        """Starts to fetch what follows the `cached` blocks, and returns whether it does."""
        lease, group.kv_lease = group.kv_lease, None
        if lease is None or self._role != "decode":
            self._counts["kv_fallbacks"] += lease is not None
            return self._restore(sequence, cached, on_loaded)
        boundary, contents = self._leased_part(group)
        entries = self._entries(sequence, boundary)
        kept, fresh = list(takewhile(lambda entry: entry.block_id >= 0, entries)), []
        # Scoring must compute the prompt. Reading nothing still ends the lease.
        if cached < boundary <= sequence.next_logit // self._block_size:
            fresh = self._allocate(kept, entries[len(kept) :])
            self._counts["kv_fallbacks"] += not fresh

        def end(read: Future) -> None:
            if fresh and read.exception():
                self._counts["kv_fallbacks"] += 1
                logger.warning("Computing a prompt here, because %s", read.exception())
            if fresh:
                _publish([] if read.exception() else fresh)
                on_loaded()

        self.save_evicted()
        ids, skip = [self._place(entry).block_id for entry in fresh], len(entries) - len(fresh)
        read = self._kv_cache.start_read(lease, ids, contents=contents, skip=skip)
        self._release_after(read, kept + fresh if fresh else [], end)
        return bool(fresh)

    def export(self, group: ChoiceGroup, sequence: TokenSequence) -> dict[str, Any] | None:
        """Leases what the reader needs to compute the prompt's last block, for its logits."""
        boundary, contents = self._leased_part(group)
        if self._role != "prefill" or not boundary:
            return None
        entries = [
            self._own(keeper, sequence, i)
            for keeper in self._keepers
            for i in keeper.span(boundary)
        ]
        if any(entry.block_id < 0 for entry in entries):  # no slot was free for its state
            return None
        _retain(entries)
        return self._kv_cache.register_read(
            [self._place(entry).block_id for entry in entries],
            self._lease_s,
            contents=contents,
            on_release=partial(self._post, partial(_release, entries)),
        )

    def save(self, sequence: TokenSequence) -> None:
        """Writes an ending sequence to disk now: a server that is killed evicts nothing first."""
        last = sequence.num_computed // self._block_size
        if not self._tiers.disk or not last:
            return
        entries = []
        for keeper in self._keepers:
            spans = (keeper.span(min(stop, last)) for stop in (*keeper.stops(sequence), last))
            found = (self._own(keeper, sequence, index) for index in sorted(set().union(*spans)))
            entries += [entry for entry in found if entry.block_id >= 0]
        _retain(entries)
        write = self._tiers.write(list(map(self._place, entries)))
        self._release_after(write, entries, lambda write: None)

    def save_evicted(self) -> None:
        """Must come before any step or load that writes newly allocated blocks."""
        for keeper, group in self._groups.items():
            if self._tiers.host and keeper.pool.evicted:
                places = (self._place(Entry(keeper, *each)) for each in keeper.pool.evicted)
                self._tiers.host.save([(p.key, p.block_id) for p in places], group.block_bytes)
            keeper.pool.evicted.clear()

    def close(self) -> None:
        wait(self._moves)
        self._tiers.close()
        self._kv_cache.disable_transfers()

    def _restore(self, sequence: TokenSequence, cached: int, on_loaded: Callable[[], None]) -> bool:
        @functools.cache
        def find(keeper: Keeper, block_hash: bytes) -> Source | None:
            return self._tiers.find(_key(keeper, block_hash))

        if not (self._tiers.host or self._tiers.disk):
            return False
        size = self._block_size
        hashes = sequence.block_hashes(0, sequence.next_logit // size, size)
        boundary = furthest_boundary(self._keepers, hashes, lambda *each: bool(find(*each)))
        entries = self._entries(sequence, boundary) if boundary > cached else []
        kept = [entry for entry in entries if entry.block_id >= 0]
        if not (fresh := self._allocate(kept, [each for each in entries if each.block_id < 0])):
            return False

        def end(read: Future) -> None:
            if read.exception():
                logger.warning("Cannot restore cached blocks: %s", read.exception())
            _publish(fresh[: 0 if read.exception() else read.result()])
            on_loaded()
            self._counts["kv_tier_tokens"] += max(sequence.num_computed - cached * size, 0)

        sources = [source for entry in fresh if (source := find(entry.keeper, entry.block_hash))]
        self.save_evicted()  # only now, since it may push the sources out of the host tier
        self._release_after(
            self._tiers.read(sources, list(map(self._place, fresh))), kept + fresh, end
        )
        return True

    def _leased_part(self, group: ChoiceGroup) -> tuple[int, bytes]:
        """After how many blocks a lease on this prompt ends, and a name for their contents."""
        count = (group.num_prompt_tokens - 1) // self._block_size
        token_ids = array("i", group.request.prompt_token_ids[: count * self._block_size])
        root = root_hash(group.request.cache_salt, group.adapter_digest)
        names = tile_names(group.request.tiles, 0, len(token_ids))
        return count, chain_hash(root, token_ids, names)

    def _entries(self, sequence: TokenSequence, boundary: int) -> list[Entry]:
        """All that it takes to go on from there, as the prefix cache has it."""
        hashes = sequence.block_hashes(0, boundary, self._block_size)
        return [
            Entry(keeper, hashes[index], keeper.pool.cache.blocks.get(hashes[index], -1))
            for keeper in self._keepers
            for index in keeper.span(boundary)
        ]

    def _own(self, keeper: Keeper, sequence: TokenSequence, index: int) -> Entry:
        (block_hash,) = sequence.block_hashes(index, index + 1, self._block_size)
        block_id = keeper.locate(sequence, index)
        return Entry(keeper, block_hash, -1 if block_id is None else block_id)

    def _allocate(self, kept: list[Entry], wanted: list[Entry]) -> list[Entry]:
        """Holds `kept`, and a new place for each of `wanted`; or if there is no room, nothing."""
        _retain(kept)
        counts = Counter(entry.keeper for entry in wanted)
        if wanted and all(count <= keeper.pool.num_free for keeper, count in counts.items()):
            return [entry._replace(block_id=entry.keeper.pool.allocate(1)[0]) for entry in wanted]
        _release(kept)
        return []

    def _place(self, entry: Entry) -> Place:
        group = self._groups[entry.keeper]
        return Place(_key(entry.keeper, entry.block_hash), group, group.ids[entry.block_id])

    def _release_after(
        self, move: Future, held: list[Entry], end: Callable[[Future], None]
    ) -> None:
        def release() -> None:
            end(move)
            self._moves.remove(move)
            _release(held)

        self._moves.add(move)
        move.add_done_callback(lambda _: self._post(release))


def _key(keeper: Keeper, block_hash: bytes) -> bytes:
    return block_hash if keeper.kind is CacheKind.PAGED else keeper.kind.encode() + block_hash


def _retain(entries: Sequence[Entry]) -> None:
    for entry in entries:
        entry.keeper.pool.retain([entry.block_id])


def _release(entries: Sequence[Entry]) -> None:
    for entry in reversed(entries):
        entry.keeper.pool.release([entry.block_id])


def _publish(entries: Sequence[Entry]) -> None:
    for entry in entries:
        entry.keeper.pool.cache.add(entry.block_hash, entry.block_id)
