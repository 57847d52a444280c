"""The parts of a prompt that are pictures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hloserve.common.errors import HloserveError


@dataclass(frozen=True, slots=True)
class Tile:
    """An image, or a part of one, that the vision program turns into a grid of prompt tokens."""

    start: int  # the position of its first token
    rows: int
    columns: int
    digest: bytes  # 32 bytes, which differ if its pixels or its grid do
    # Gives `ui8[tokens, patches, values]`. It is called off the engine's thread, and only if no
    # cache has the tile, so a request that waits holds no more than its files.
    pixels: Callable[[], np.ndarray]
    is_mutual: bool = False  # its tokens see each other, so one step takes it to its end

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.size


def tiles_within(tiles: Sequence[Tile], start: int, end: int) -> list[Tile]:
    return [tile for tile in tiles if tile.start < end and start < tile.end]


def tile_names(tiles: Sequence[Tile], start: int, end: int) -> bytes:
    """What, beside their ids, tells these positions from others. For text it is empty."""
    return b"".join(
        tile.digest + tile.start.to_bytes(4) for tile in tiles_within(tiles, start, end)
    )


def check_tiles(tiles: Sequence[Tile], prompt_length: int) -> None:
    ends = [0, *(tile.end for tile in tiles)]
    is_apart = all(end <= tile.start < tile.end for end, tile in zip(ends, tiles, strict=False))
    if not is_apart or ends[-1] >= prompt_length:
        raise HloserveError("images must lie in order in the prompt, and some text must follow")
