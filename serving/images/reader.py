"""Reads a conversation's images, and puts their tiles in its prompt."""

import base64
import hashlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image

from hloserve.common.errors import HloserveError, too_long
from hloserve.common.paths import user_path
from hloserve.hlo_tools.image_layout import ImageLayout
from hloserve.runtime.requests.tiles import Tile
from hloserve.serving import limits
from hloserve.serving.images.fetch import fetch
from hloserve.serving.images.options import ImageOptions
from hloserve.serving.images.picture import Picture
from hloserve.serving.images.tiling import Tiling
from hloserve.serving.prompt.image_parts import ImagePart
from hloserve.serving.prompt.preparation import Preparation


@dataclass(frozen=True)
class TiledImage:
    picture: Picture
    tiling: Tiling
    digest: bytes  # of its pixels, and of all that decides what is made of them
    _unread: dict[int, np.ndarray] = field(default_factory=dict)

    def pixels(self, index: int) -> np.ndarray:
        """Of one tile. The later ones are made with it, and each is kept until it is taken."""
        if index not in self._unread:
            self._unread.update(list(enumerate(self.tiling.cut(self.picture.decode())))[index:])
        return self._unread.pop(index)


def read_images(
    parts: Sequence[ImagePart],
    layout: ImageLayout,
    options: ImageOptions,
    max_tokens: int,
    preparation: Preparation,
) -> list[TiledImage]:
    """Every header is checked before any image is decoded."""
    pictures, room, deadline_s = [], limits.MAX_IMAGE_BYTES, time.monotonic() + limits.MAX_FETCH_S
    for part in parts:
        with _about(part, preparation):
            source = _load(part, options, deadline_s, preparation.reads_paths)
            if (room := room - (len(source) if isinstance(source, bytes) else 0)) < 0:
                raise HloserveError(f"the images come to over {limits.MAX_IMAGE_BYTES:,} bytes")
            pictures.append(Picture(source))
    if sum(math.prod(picture.size) for picture in pictures) > limits.MAX_CHAT_PIXELS:
        raise HloserveError(f"the images come to over {limits.MAX_CHAT_PIXELS:,} pixels")

    def tiling_of(part: ImagePart, size: tuple[int, int]) -> Tiling:
        most = options.max_image_tokens
        low = min(most or limits.LOW_DETAIL_TOKENS, limits.LOW_DETAIL_TOKENS)
        return Tiling.of(layout, size, low if part.is_low_detail else most)

    pairs = list(zip(parts, pictures, strict=True))
    if (count := sum(tiling_of(part, each.size).num_tokens for part, each in pairs)) > max_tokens:
        way_out = "send fewer, or lower --max_image_tokens"
        raise too_long(f"the images have {count:,} tokens", max_tokens, way_out)
    images = []
    for part, picture in pairs:
        with _about(part, preparation):
            decoded = picture.decode()
        tiling = tiling_of(part, decoded.size)
        how = decoded.size, tiling.steps, tiling.tile, layout.resample
        digest = hashlib.sha256(repr(how).encode())
        digest.update(decoded.tobytes())
        images.append(TiledImage(picture, tiling, digest.digest()))
    return images


def fill_slots(text: str, images: Sequence[TiledImage]) -> str:
    """Leaves one marker for each tile."""
    first, *rest = text.split(images[0].tiling.layout.slot)
    return first + "".join(i.tiling.text() + after for i, after in zip(images, rest, strict=True))


def place_tiles(
    token_ids: Sequence[int], marker_id: int | None, images: Sequence[TiledImage]
) -> tuple[list[int], list[Tile]]:
    """Repeats each marker once for each token of its tile."""
    pending = [(image, index) for image in images for index in range(image.tiling.num_tiles)]
    if token_ids.count(marker_id) != len(pending):
        raise HloserveError(
            f"the model's tokenizer lacks {images[0].tiling.layout.token}, or its chat template "
            "writes that where no image is; use the model's own"
        )
    placed: list[int] = []
    tiles: list[Tile] = []
    for token_id in token_ids:
        if token_id == marker_id:
            image, index = pending[len(tiles)]
            digest = hashlib.sha256(image.digest + index.to_bytes(4)).digest()
            tiles.append(
                Tile(len(placed), *image.tiling.grid, digest, partial(image.pixels, index))
            )
        placed += [token_id] * (tiles[-1].size if token_id == marker_id else 1)
    return placed, tiles


def _load(part: ImagePart, options: ImageOptions, deadline_s: float, reads_paths: bool) -> Any:
    match source := part.source:
        case Image.Image():
            return source
        case bytes() | bytearray() | memoryview():
            return bytes(source)
        case str() if source[:5].lower() == "data:":
            return _from_data_url(source)
        case str() if source[:8].lower().startswith(("http://", "https://")):
            return fetch(source, options.allowed_media_domains, deadline_s)
        case str() | os.PathLike() if reads_paths and not part.is_url:
            return _from_file(source)
    raise HloserveError(
        "it must be a data: URL, or an http(s) URL of a host in --allowed_media_domains"
    )


def _from_data_url(url: str) -> bytes:
    kind, _, data = url.partition(",")
    try:
        decoded = unquote_to_bytes(data) if "%" in data else data.encode()
        return base64.b64decode(decoded) if kind.lower().endswith(";base64") else decoded
    except ValueError:
        raise HloserveError("its data: URL is not valid base64") from None


def _from_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            return file.read(limits.MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HloserveError(f"cannot read {os.fspath(path)!r:.200}: {cause}") from None


@contextmanager
def _about(part: ImagePart, preparation: Preparation) -> Iterator[None]:
    preparation.check_wanted()
    try:
        yield
    except HloserveError as error:
        raise HloserveError(f"the image at {part.where}: {error}") from None
