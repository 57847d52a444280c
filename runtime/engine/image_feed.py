"""Gets running prompts the features of their images, while steps go on."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CacheKind, window_blocks
from hloserve.runtime.decoding.state import ChoiceGroup, ChoiceState
from hloserve.runtime.requests.request import Request
from hloserve.runtime.requests.tiles import Tile, tiles_within
from hloserve.runtime.scheduling.keepers import NO_LIMIT

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

CACHE_BYTES = 256 << 20  # of features
AHEAD_TOKENS = 2048  # of a prompt, whose tiles it waits for together, and then holds


def checked_tiles(request: Request, session: Session) -> tuple[Tile, ...]:
    """The request's tiles, as this model computes them. Raises if it cannot."""
    layout, config = session.image_layout, session.config
    if not request.tiles:
        return ()
    if layout is None:
        raise HloserveError("the prompt has an image, but this model reads only text")
    size, block_size = max(tile.size for tile in request.tiles), config.block_size
    if layout.is_mutual:
        if request.params.prompt_logprobs is not None:
            raise HloserveError(
                "prompt_logprobs is not implemented for images whose tokens see each other"
            )
        if size > config.max_num_batched_tokens:
            raise HloserveError(
                f"an image has {size:,} tokens, which must fit one step, but "
                f"max_num_batched_tokens is {config.max_num_batched_tokens:,}; raise it"
            )
        needed = window_blocks(config.window, block_size) - (-size // block_size)
        blocks = config.pool_sizes.get(CacheKind.WINDOWED, needed)
        if blocks < needed and blocks * block_size < config.max_model_len:
            raise HloserveError(
                f"an image of {size:,} tokens needs {needed:,} windowed blocks, but the KV pool "
                f"has {blocks:,}; raise --kv_cache_memory_bytes or --num_blocks"
            )
    return tuple(replace(tile, is_mutual=layout.is_mutual) for tile in request.tiles)


class ImageFeed:
    """The vision program has a thread of its own, on which callers take turns, a tile at a time.

    It encodes only what a prompt's cached blocks do not cover. All else is on the engine's thread.
    """

    def __init__(
        self,
        encode: Callable[[Tile], np.ndarray],
        counts: Counter[str],
        post: Callable[[Callable[[], None]], None],
        fail: Callable[[ChoiceGroup, Exception], None],
    ) -> None:
        self._encode, self._counts, self._post, self._fail = encode, counts, post, fail
        self._cache = LRUCache[bytes, np.ndarray](CACHE_BYTES, lambda features: features.nbytes)
        self._missing: dict[ChoiceState, list[Tile]] = {}  # those whose turn is next come first
        self._thread, self._is_busy = ThreadPoolExecutor(1, "hloserve-vision"), False

    def ready(self, choice: ChoiceState) -> int:
        """The position that the choice's features reach. Asking starts the work on more."""
        sequence = choice.sequence
        ahead = tiles_within(sequence.tiles, sequence.num_computed, NO_LIMIT)
        wanted = [tile for tile in ahead if tile.start < sequence.num_computed + AHEAD_TOKENS]
        held, choice.features = choice.features, {}
        for tile in wanted:
            if (features := held.get(tile.digest, self._cache.get(_key(choice, tile)))) is not None:
                choice.features[tile.digest] = features
        if missing := [tile for tile in wanted if tile.digest not in choice.features]:
            self._missing[choice] = missing
            self._start_next()
            return wanted[0].start
        self._missing.pop(choice, None)
        return ahead[len(wanted)].start if len(wanted) < len(ahead) else NO_LIMIT

    def forget(self, choice: ChoiceState) -> None:
        choice.features = {}
        self._missing.pop(choice, None)

    def close(self) -> None:
        """Waits for the tile under way."""
        self._missing.clear()
        self._thread.shutdown()

    def _start_next(self) -> None:
        if self._is_busy or not self._missing:
            return
        choice = min(self._missing, key=lambda each: each.sequence.priority)
        tile, self._is_busy = self._missing[choice][0], True
        encoding = self._thread.submit(self._encode, tile)
        encoding.add_done_callback(lambda _: self._post(lambda: self._end(choice, tile, encoding)))

    def _end(self, owner: ChoiceState, tile: Tile, encoding: Future[np.ndarray]) -> None:
        self._is_busy, key = False, _key(owner, tile)
        if isinstance(error := encoding.exception(), Exception):
            self._fail(owner.group, error)
        else:
            self._counts["encoded_image_tokens"] += tile.size
            if (features := encoding.result()).nbytes <= CACHE_BYTES:
                self._cache[key] = features
            for choice, tiles in list(self._missing.items()):
                if any(_key(choice, each) == key for each in tiles):
                    choice.features[tile.digest] = features
                    tiles[:] = (each for each in tiles if each.digest != tile.digest)
                if not tiles or choice.group.caller is owner.group.caller:
                    del self._missing[choice]
                    self._missing |= {choice: tiles} if tiles else {}
        self._start_next()


def _key(choice: ChoiceState, tile: Tile) -> bytes:
    """Features are shared as blocks are: under one salt, and only if caching is on."""
    return choice.group.root + tile.digest
