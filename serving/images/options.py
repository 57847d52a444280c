"""The operator's choices for images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_IMAGE_TOKENS

if TYPE_CHECKING:
    from hloserve.hlo_tools.image_layout import ImageLayout

_HOST = re.compile(r"([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d{1,5})?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    max_image_tokens: int | None = None  # a larger image is shrunk to that
    allowed_media_domains: Sequence[str] = ()  # each HOST or HOST:PORT

    def __post_init__(self) -> None:
        hosts = self.allowed_media_domains
        if not isinstance(hosts, list | tuple) or not all(_HOST.fullmatch(str(h)) for h in hosts):
            raise HloserveError(
                f"allowed_media_domains is {hosts!r:.200}; give a list of whole host names, each "
                "with an optional :PORT"
            )
        most = self.max_image_tokens
        if most is not None and not (type(most) is int and 0 < most <= MAX_IMAGE_TOKENS):
            raise HloserveError(
                f"max_image_tokens is {most!r}; it must be from 1 to {MAX_IMAGE_TOKENS:,}"
            )

    def check(self, layout: ImageLayout | None) -> None:
        """Raises unless they suit a model with that layout, or none."""
        for name in ("max_image_tokens", "allowed_media_domains"):
            if layout is None and getattr(self, name):
                raise HloserveError(
                    f"{name} is given, but this model reads no images; leave it out"
                )
        least = (layout.tile_size // layout.unit) ** 2 if layout else 0
        if (self.max_image_tokens or least) < least:
            raise HloserveError(
                f"max_image_tokens is {self.max_image_tokens:,}, but this model makes at least "
                f"{least:,} tokens of an image; raise it"
            )
