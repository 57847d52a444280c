"""Carries a conversation's images through the work on its text, and on to its template."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_IMAGES

# Each type of part, with the fields that may hold its image.
IMAGE_TYPES = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image": ("image", "path", "url"),
    "image_pil": ("image_pil",),
}
_DETAILS = ("auto", "low", "high", "original")


@dataclass(frozen=True)
class ImagePart:
    source: Any  # a URL, a path, a file's bytes or a Pillow image
    where: str
    is_url: bool = False  # so that no text is taken for a path
    is_low_detail: bool = False


class ImageMarks:
    """In a message's content, a mark that no user can spell stands for each image."""

    def __init__(self, reads_images: bool) -> None:
        self._reads_images, self._fence = reads_images, f"\0{secrets.token_hex(16)}\0"
        self._parts: list[ImagePart] = []

    def mark(self, part: Mapping[str, Any], where: str) -> str:
        if not self._reads_images:
            raise HloserveError(f"{where} is an image, but this model reads only text")
        if len(self._parts) == MAX_IMAGES:
            raise HloserveError(f"messages hold over {MAX_IMAGES} images; send fewer")
        names = IMAGE_TYPES[part["type"]]
        name = next((name for name in names if part.get(name) is not None), names[0])
        source, detail = part.get(name), part.get("detail")
        if isinstance(source, Mapping):
            source, detail = source.get("url"), source.get("detail") or detail
        if source is None:
            raise HloserveError(f"{where}.{name} is missing, or has no url")
        if detail not in (None, *_DETAILS):
            raise HloserveError(f"{where} has detail {detail!r:.40}; use {', '.join(_DETAILS)}")
        self._parts.append(ImagePart(source, where, name.endswith("url"), detail == "low"))
        return f"{self._fence}{len(self._parts) - 1}{self._fence}"

    def as_parts(self, turns: Sequence[dict[str, Any]]) -> tuple[list[Any], list[ImagePart]]:
        """The turns in the form that templates take, and their images in order."""
        images, shown = [], []
        for turn in turns:
            pieces, content = (turn["content"] or "").split(self._fence), []
            for index, piece in enumerate(pieces):
                if index % 2:
                    images.append(self._parts[int(piece)])
                    content.append({"type": "image"})
                elif piece:
                    content.append({"type": "text", "text": piece})
            shown.append(turn | {"content": content} if len(pieces) > 1 else turn)
        return shown, images


def with_parts(turn: dict[str, Any]) -> dict[str, Any]:
    is_plain = isinstance(turn["content"], str)
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if is_plain else turn
