"""What a person sees is what the model gets, and what is no picture is refused."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hloserve.common.errors import HloserveError
from hloserve.serving.images.picture import Picture
from tests.towers import file_of, picture

SEEN = picture()
GREY = np.asarray(SEEN.convert("L"))
FILES = [file_of(SEEN, format) for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP")]


def turned(orientation, turn):
    (exif := Image.Exif())[0x112] = orientation
    return file_of(SEEN.transpose(turn), "JPEG", exif=exif, quality=95)


def half_clear():
    """Its left part is black, and cannot be seen."""
    hidden, seen = np.array(SEEN.convert("RGBA")), np.array(SEEN)
    hidden[:, :20], seen[:, :20] = 0, 255
    return Image.fromarray(hidden), seen


def claiming(width, height):
    """A PNG whose header promises that much, and whose pixels would not decode."""
    file = file_of(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + zlib.crc32(header).to_bytes(4) + file[33:]


CLEAR, ON_WHITE = half_clear()
CASES = {
    "turned right": (turned(6, Image.Transpose.ROTATE_90), SEEN),
    "mirrored": (turned(2, Image.Transpose.FLIP_LEFT_RIGHT), SEEN),
    "bad EXIF": (file_of(SEEN, "WEBP", exif=b"Exif\0\0nonsense", lossless=True), SEEN),
    "alpha": (file_of(CLEAR), ON_WHITE),
    "alpha in WebP": (file_of(CLEAR, "WEBP", lossless=True), ON_WHITE),
    "alpha in memory": (CLEAR, ON_WHITE),
    "palette": (file_of(SEEN.quantize()), SEEN),
    "palette with alpha": (file_of(CLEAR.quantize()), ON_WHITE),
    "16 bits": (file_of(Image.fromarray(GREY.astype(np.uint16) * 257)), np.dstack([GREY] * 3)),
    "CMYK": (file_of(SEEN.convert("CMYK"), "JPEG", quality=95), SEEN),
    "CMYK with a bad profile": (file_of(SEEN.convert("CMYK"), "JPEG", icc_profile=b"no"), SEEN),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_what_a_person_sees(name):
    source, expected = CASES[name]
    actual = np.asarray(Picture(source).decode())
    assert actual.shape == np.shape(expected)
    assert np.abs(actual.astype(int) - np.asarray(expected)).mean() < 10


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not an image"),
        (b"<svg/>", "not an image"),
        (file_of(SEEN, "TIFF"), "not an image"),
        (claiming(8193, 8192), "8,193 by 8,192 pixels, and the limit is 67,108,864"),
        (claiming(10**5, 10**5), "too many pixels"),
        (claiming(1, 201), "200 times"),
    ],
    ids=range(6),
)
def test_a_header_is_enough_to_refuse(file, message):
    with pytest.raises(HloserveError, match=message):
        Picture(file)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.sampled_from(FILES), st.integers(0, 700), st.binary(max_size=1), st.booleans())
def test_a_damaged_file_is_decoded_or_refused(file, at, byte, is_cut):
    try:
        image = Picture(file[:at] + byte + (b"" if is_cut else file[at + 1 :])).decode()
    except HloserveError as error:
        assert str(error).startswith("it ")
    else:
        assert image.mode == "RGB"
