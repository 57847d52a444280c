"""The scheduler's view of one choice of a request, and of one step."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hloserve.hlo_tools.contract import CacheKind
from hloserve.runtime.requests.tiles import Tile, tile_names, tiles_within
from hloserve.runtime.scheduling.prefix_cache import chain_hash


@dataclass(slots=True)
class Blocks:
    """A sequence's row of a block table. Before `first`, it holds none, and the ids are 0."""

    ids: list[int]
    first: int = 0


@dataclass(slots=True)
class Slots:
    """Where a sequence's state lies."""

    read: int | None  # after its computed tokens: `own` or `checkpoint`, or None at the start
    checkpoint: int | None  # the latest, which others may share, so that it is never written
    own: int | None = None
    is_passing: bool = False  # whether the next checkpoint makes this one useless
    writes: dict[int, int] = field(default_factory=dict)  # in this step, by the tokens before


class TokenSequence:
    """Its owner changes `token_ids`, `unread` and `resting`, and the scheduler the rest."""

    def __init__(
        self,
        token_ids: Iterable[int],
        root: bytes,
        score_prompt: bool = False,
        priority: int = 0,
        caller: object = None,
        tiles: Sequence[Tile] = (),
    ) -> None:
        self.token_ids, self.tiles = array("i", token_ids), tiles
        self.priority = priority  # a lower one starts sooner, and is preempted later
        self.caller = caller  # the same for sequences that were submitted together
        self.resting = False  # it sits out the next step
        self.unread: tuple[int, ...] = ()  # stands for a next token that is still on the device
        self.num_prompt_tokens = len(self.token_ids)
        self.blocks: dict[CacheKind, Blocks] = {}
        self.slots: Slots | None = None
        self.stops: set[int] = set()  # block boundaries from which others are likely to go on
        self.num_computed = 0  # tokens that its caches hold
        # The first position whose logits are still wanted. No cache hit may reach past it.
        self.next_logit = 0 if score_prompt else len(self.token_ids) - 1
        self.loading = False  # it holds nothing, while a tier or a peer fills the prefix cache
        self._root = root
        self._hashes: list[bytes] = []

    @property
    def is_placed(self) -> bool:
        return bool(self.blocks or self.slots)

    @property
    def length(self) -> int:
        return len(self.token_ids) + len(self.unread)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) + len(self.unread) - self.num_computed

    def mutual_tiles(self) -> list[Tile]:
        """Those still to be computed that each need a chunk to themselves."""
        if not (self.tiles and self.tiles[0].is_mutual):
            return []
        return tiles_within(self.tiles, self.num_computed, self.length)

    def block_hashes(self, start: int, stop: int, block_size: int) -> list[bytes]:
        """The hashes of a range of full blocks."""
        hashes = self._hashes
        for index in range(len(hashes), stop):
            first, end = index * block_size, (index + 1) * block_size
            parent, names = hashes[-1] if hashes else self._root, tile_names(self.tiles, first, end)
            hashes.append(chain_hash(parent, self.token_ids[first:end], names))
        return hashes[start:stop]


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's part of a step: `num_tokens` of its own from `start`, then any drafts."""

    sequence: TokenSequence
    start: int
    num_tokens: int
    num_logits: int  # for the last of its own tokens; each draft has one more
    num_drafts: int = 0  # that its blocks have room for
    is_mutual: bool = False  # it is a tile whose tokens see each other

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def group(self, num_drafts: int = 0) -> int:
        """A step's rows go in this order: those of one token, the mutual ones, and the rest."""
        return 0 if self.num_tokens + num_drafts == 1 else 1 if self.is_mutual else 2


@dataclass(frozen=True, slots=True)
class Plan:
    chunks: list[Chunk]  # by their groups
    num_preempted: int
    spare_tokens: int
    spare_logits: int
