"""Divides one memory budget among the kinds of cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import MAX_DRAFT_SLOTS, CacheKind, window_blocks
from hloserve.hlo_tools.options import SessionOptions

PAGED, WINDOWED, STATE = CacheKind.PAGED, CacheKind.WINDOWED, CacheKind.STATE
TYPICAL_TOKENS = 4096  # with sequences of this length, all kinds fill up together
HOST_TOKENS = 65_536  # by default on a CPU, whose memory other programs need too
SLOTS_PER_SEQUENCE = 4  # its own state, and checkpoints for its next turn
LEAST_SIDE_SHARE = 1 / 6  # that a long context leaves to the other kinds, so that requests batch

Sizes = dict[CacheKind, int]  # in blocks, or slots


@dataclass(frozen=True)
class Demand:
    """What the pools are for."""

    block_bytes: Mapping[CacheKind, int]  # over all layers of each kind that the program has
    block_size: int
    window: int
    max_model_len: int
    max_num_seqs: int
    step_tokens: int

    def bytes_of(self, sizes: Sizes) -> int:
        return sum(count * self.block_bytes[kind] for kind, count in sizes.items())

    def for_sequences(self, count: int, length: int) -> Sizes:
        pages, chunk = self._pages(length), self._pages(self.step_tokens)
        sizes = {
            PAGED: count * pages,
            WINDOWED: min(count * pages, count * self._window_blocks + chunk),
            STATE: count * SLOTS_PER_SEQUENCE,
        }
        return {kind: sizes[kind] for kind in self.block_bytes}

    def for_blocks(self, count: int) -> Sizes:
        """That many of each kind of block, and slots for as many typical sequences as they hold."""
        sequences = -(-count // self._pages(self._typical))
        slots = sequences * SLOTS_PER_SEQUENCE + MAX_DRAFT_SLOTS
        return {kind: slots if kind is STATE else count for kind in self.block_bytes}

    def for_bytes(self, size_bytes: int, holds_context: bool) -> Sizes:
        """With `holds_context`, one sequence of full length comes before all else."""
        full, most = self.for_sequences(1, self.max_model_len), self.most
        typical = self.for_sequences(self.max_num_seqs, self._typical)
        side = {kind: count for kind, count in typical.items() if kind is not PAGED}
        share = size_bytes * self.bytes_of(side) / self.bytes_of(typical)
        if PAGED in full:
            beside_context = size_bytes - full[PAGED] * self.block_bytes[PAGED]
            floor = 0 if holds_context else size_bytes * LEAST_SIDE_SHARE
            share = min(share, max(beside_context, floor))
        least = {kind: full[kind] for kind in side}
        spare = max(share - self.bytes_of(least), 0)
        sizes = {
            kind: min(least[kind] + int(spare * count / self.bytes_of(side)), most[kind])
            for kind, count in side.items()
        }
        if WINDOWED in sizes:  # in a pool that is shorter than the window, it is like any other
            left = size_bytes - sizes.get(STATE, 0) * self.block_bytes.get(STATE, 0)
            both = self.block_bytes[WINDOWED] + self.block_bytes.get(PAGED, 0)
            sizes[WINDOWED] = min(sizes[WINDOWED], left // both)
        if PAGED in full:
            left = size_bytes - self.bytes_of(sizes)
            sizes[PAGED] = min(left // self.block_bytes[PAGED], most[PAGED])
        return {kind: sizes[kind] for kind in self.block_bytes}

    @property
    def most(self) -> Sizes:
        """More than a full batch at full length is not worth having."""
        return self.for_blocks(self.max_num_seqs * self._pages(self.max_model_len))

    def for_host(self, count: int) -> Sizes:
        """Enough for `HOST_TOKENS`, for `count` typical sequences, and for one of full length."""
        count = max(count, -(-HOST_TOKENS // self._typical))
        typical = self.for_sequences(count, self._typical)
        full = self.for_sequences(1, self.max_model_len)
        return {kind: max(typical[kind], full[kind]) for kind in self.block_bytes}

    def longest_sequence(self, sizes: Sizes) -> int:
        """In tokens, if it has the pools to itself."""
        limits = [sizes[PAGED]] if PAGED in sizes else []
        if sizes.get(WINDOWED, self._window_blocks) < self._window_blocks:
            limits.append(sizes[WINDOWED])
        return min(limits) * self.block_size if limits else self.max_model_len

    @property
    def _typical(self) -> int:
        return min(TYPICAL_TOKENS, self.max_model_len)

    @property
    def _window_blocks(self) -> int:
        return window_blocks(self.window, self.block_size)

    def _pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


def choose_sizes(
    demand: Demand, options: SessionOptions, fixed: Sizes, free_bytes: int | None
) -> Sizes:
    """`fixed` has the sizes that the program sets. `free_bytes` is None if it cannot be known."""
    flag, asked = _asked(demand, options)
    first = next(iter(demand.block_bytes))
    if first in fixed:
        if asked and asked[first] != fixed[first]:
            raise HloserveError(
                f"{flag} asks for {asked[first]:,} blocks, but the program's pool has "
                f"{fixed[first]:,}; leave it out"
            )
        return demand.for_blocks(fixed[first]) | fixed
    if free_bytes is None:
        return (asked or demand.most) | fixed
    least = asked or demand.for_sequences(1, options.max_model_len or 1)
    if (needed := demand.bytes_of(least)) > free_bytes:
        raise HloserveError(
            f"the KV pool needs {least[first]:,} blocks of {demand.block_size} tokens, but the "
            f"memory that is free holds {least[first] * free_bytes // needed:,}; lower --{flag}, "
            "or free some memory"
        )
    return (asked or _default_sizes(demand, options, free_bytes, needed)) | fixed


def _default_sizes(demand: Demand, options: SessionOptions, free_bytes: int, needed: int) -> Sizes:
    """Half of the host's memory is left to others; JAX has claimed its share of a device's."""
    is_host, unit = options.platform in (None, "cpu"), sum(demand.block_bytes.values())
    share = free_bytes // unit // (2 if is_host else 1)
    # With three significant bits, a restart with a little more or less memory finds its compiled
    # programs in the cache.
    spare = max(share.bit_length() - 3, 0)
    size_bytes = max((share >> spare << spare) * unit, needed)
    sizes = demand.for_bytes(size_bytes, bool(options.max_model_len))
    if not is_host:
        return sizes
    enough = demand.for_host(options.max_num_seqs or options.full_batch_size or 0)
    return {kind: min(count, enough[kind]) for kind, count in sizes.items()}


def _asked(demand: Demand, options: SessionOptions) -> tuple[str, Sizes | None]:
    """The option that sets the sizes, and those."""
    if options.num_blocks:
        return "num_blocks", demand.for_blocks(options.num_blocks)
    if count := options.kv_cache_batch_size:
        return "kv_cache_batch_size", demand.for_sequences(count, demand.max_model_len)
    if not (size_bytes := options.kv_cache_memory_bytes):
        return "max_model_len", None
    length = options.max_model_len or demand.block_size
    if (needed := demand.bytes_of(demand.for_sequences(1, length))) > size_bytes:
        raise HloserveError(
            f"kv_cache_memory_bytes is {size_bytes:,}, but one sequence of {length:,} tokens "
            f"needs {needed:,}; raise it"
        )
    return "kv_cache_memory_bytes", demand.for_bytes(size_bytes, bool(options.max_model_len))
