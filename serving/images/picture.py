"""Decodes an image into what a person sees, once its header is known to be within the limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from hloserve.common.errors import HloserveError
from hloserve.serving import limits

# Some of Pillow's other formats run outside programs, or unpack without bound.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


class Picture:
    """It keeps its file, and never its pixels, which may take a thousand times the memory."""

    def __init__(self, source: bytes | Image.Image) -> None:
        with _explained():
            # Its owner may change an image in memory while the request waits.
            self._source = source if isinstance(source, bytes) else source.copy()
            self.size = width, height = self._open().size  # before any rotation
        if width * height > limits.MAX_IMAGE_PIXELS:
            raise _too_large(f"{width:,} by {height:,} pixels")
        if not min(self.size) or max(self.size) > limits.MAX_ASPECT_RATIO * min(self.size):
            raise HloserveError(
                f"it has {width:,} by {height:,} pixels; one side may be at most "
                f"{limits.MAX_ASPECT_RATIO} times the other"
            )

    def decode(self) -> Image.Image:
        """Upright and in RGB, on white. Of an animation, it is the first frame."""
        with _explained():
            image = self._open()
            image.load()
            with suppress(Exception):  # a viewer shows a picture whose EXIF it cannot read
                image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):
                image = _narrowed(image)
            elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
                with suppress(ImageCms.PyCMSError):
                    profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
                    image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")

    def _open(self) -> Image.Image:
        if isinstance(self._source, bytes):
            return Image.open(io.BytesIO(self._source), formats=_FORMATS)
        return self._source


def _narrowed(image: Image.Image) -> Image.Image:
    """Pillow would clip grey of 16 bits to 255, and not scale it."""
    grey = np.asarray(image)
    narrow = Image.fromarray((np.clip(grey, 0, 65535) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        narrow.putalpha(Image.fromarray(grey != clear))
    return narrow


def _too_large(size: str) -> HloserveError:
    return HloserveError(f"it has {size}, and the limit is {limits.MAX_IMAGE_PIXELS:,}; shrink it")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise HloserveError("it is not an image in JPEG, PNG, WebP, GIF or BMP") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise _too_large("too many pixels") from None
    except Exception as error:  # each decoder has errors of its own
        raise HloserveError(f"it is truncated or damaged ({error!s:.100})") from None
