"""Turns a text file into the samples that int4 is calibrated on."""

from dataclasses import replace
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.common.text_files import read_text
from hloserve.hlo_tools.options import NUM_SAMPLES, SAMPLE_TOKENS, SessionOptions
from hloserve.serving.text.tokenizer import Tokenizer

# A short file is cut into samples that seldom pass `SAMPLE_TOKENS`, so that little of it is lost.
_LEAST_CHARS, _MOST_CHARS = 3 * SAMPLE_TOKENS, 8 * SAMPLE_TOKENS


def with_samples(options: SessionOptions, bundle: Path) -> SessionOptions:
    """Puts token ids in the place of a file. They come from evenly spaced parts of it."""
    if options.calibration_file is None:
        return options
    path = user_path(options.calibration_file)
    if not path.is_file():
        raise HloserveError(f"calibration is {str(path)!r}, which is not self, none or a file")
    text = read_text(path).strip()
    stride = max(-(-len(text) // NUM_SAMPLES), _LEAST_CHARS)
    pieces = [text[at : at + min(stride, _MOST_CHARS)] for at in range(0, len(text), stride)]
    encodings = Tokenizer(bundle).encode_all(pieces, cut_to=SAMPLE_TOKENS)
    if not (samples := tuple(tuple(each.ids) for each in encodings if each.ids)):
        raise HloserveError(f"the calibration file {path} has no text; give one of 50 kB or more")
    return replace(options, calibration=samples)
