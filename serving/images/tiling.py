"""Resizes an image and cuts it into tiles, as a bundle's layout says.

Each rounding is the one that the models were trained with.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image

from hloserve.hlo_tools.image_layout import ImageLayout
from hloserve.serving.limits import DEFAULT_IMAGE_TOKENS

Size = tuple[int, int]  # a width and a height


@dataclass(frozen=True)
class Tiling:
    layout: ImageLayout
    steps: tuple[Size, ...]  # that the image is resized to in turn, and then cut
    parts: Size  # how many tiles the last of those makes; none if there is only the whole
    tile: Size  # of each part, and of the whole image after them

    @classmethod
    def of(cls, layout: ImageLayout, size: Size, most_tokens: int | None) -> Tiling:
        """`most_tokens` holds as far as the layout allows."""
        side = layout.tile_size
        if layout.fit == "bounded":
            most = min(layout.max_tokens, most_tokens or DEFAULT_IMAGE_TOKENS)
            return cls(layout, (), (0, 0), _bounded(size, layout, most))
        if layout.fit == "filled":
            most = min(layout.max_tokens, most_tokens or math.inf)
            return cls(layout, (), (0, 0), _filling(size, layout.unit, most))
        edges = range(layout.longest_edge, 0, -side)
        for edge in edges if layout.fit == "tiles" else ():
            first = _with_longer_side(size, edge, is_even=True)
            longer = -(-max(first) // side) * side
            columns, rows = (-(-n // side) for n in _with_longer_side(first, longer, is_even=False))
            parts = (columns, rows) if columns * rows > 1 else (0, 0)
            tiling = cls(layout, (first, (columns * side, rows * side)), parts, (side, side))
            if tiling.num_tokens <= (most_tokens or math.inf):
                return tiling
        steps = tuple(_with_longer_side(size, edge, is_even=True) for edge in edges[:1])
        return cls(layout, steps, (0, 0), (side, side))

    @property
    def num_tiles(self) -> int:
        return math.prod(self.parts) + 1

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of a tile's tokens."""
        return self.tile[1] // self.layout.unit, self.tile[0] // self.layout.unit

    @property
    def num_tokens(self) -> int:
        return self.num_tiles * math.prod(self.grid)

    def text(self) -> str:
        """What stands for the image in a prompt, with the layout's token once for each tile."""
        layout, (columns, rows) = self.layout, self.parts
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += layout.tile_text.replace("{row}", str(row)).replace("{column}", str(column))
            text += layout.row_end + layout.grid_end * (row == rows)
        return (text + layout.text).replace("{tile}", layout.token)

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        """Each tile as `ui8[tokens, patches, values]`. All go by rows, and then by columns."""
        for size in self.steps:
            image = image.resize(size, self.layout.resample)
        (width, height), (columns, rows) = self.tile, self.parts
        views = [
            image.crop((x * width, y * height, (x + 1) * width, (y + 1) * height))
            for y, x in product(range(rows), range(columns))
        ]
        views.append(image.resize(self.tile, self.layout.resample))
        (rows, columns), merge, patch = self.grid, self.layout.merge_size, self.layout.patch_size
        return [
            np.asarray(view)
            .reshape(rows, merge, patch, columns, merge, 3 * patch)
            .transpose(0, 3, 1, 4, 2, 5)
            .reshape(rows * columns, merge**2, -1)
            for view in views
        ]


def _with_longer_side(size: Size, longer: int, is_even: bool) -> Size:
    width, height = size
    shorter = int(longer / (width / height) if width >= height else longer * (width / height))
    shorter = max(shorter + shorter % 2 * is_even, 1)
    return (longer, shorter) if width >= height else (shorter, longer)


def _bounded(size: Size, layout: ImageLayout, most: float) -> Size:
    unit, least = layout.unit, min(layout.min_tokens, most)
    columns, rows = (round(side / unit) for side in size)
    if columns * rows < least:
        growth = math.sqrt(least * unit**2 / math.prod(size))
        columns, rows = (math.ceil(side * growth / unit) for side in size)
    if columns * rows > most:
        shrink = math.sqrt(math.prod(size) / (most * unit**2))
        columns, rows = (min(max(int(side / shrink / unit), 1), math.ceil(most)) for side in size)
    return columns * unit, rows * unit


def _filling(size: Size, unit: int, most: float) -> Size:
    growth = math.sqrt(most * unit**2 / math.prod(size))
    columns, rows = (int(growth * side / unit) for side in size)
    if not columns * rows:
        columns, rows = (min(max(side // min(size), 1), math.ceil(most)) for side in size)
    return columns * unit, rows * unit
