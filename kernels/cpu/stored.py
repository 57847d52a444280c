"""Hands weights that are stored quantised to the kernels, and makes such weights."""

import struct

import numpy as np

from hloserve.common import machine
from hloserve.hlo_tools.formats import Format, format_named
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.library import Codec, Library, best_library

# As in native/stored.h.
_NUMBERS = (None, "f16", "bf16", "f32", "power_of_two", "zero_point")
_FACTORS = (None, "scale", "both", "nibbles")
_SMALL_LEVEL = 16


def packed_bytes(library: Library, format: Format, outputs: int, inputs: int) -> int:
    return library.call("stored_bytes", _codec(format), outputs, inputs, _scaling(format))


def pack(
    library: Library, format: Format, rows: np.ndarray, inputs: int, threads: int, to: np.ndarray
) -> int:
    """Writes a matrix's entry, and returns its size. Our own formats' rows may be padded."""
    fields = [0 if each is None else np.ascontiguousarray(each) for each in format.fields(rows)]
    form = _codec(format), len(rows), inputs, _scaling(format)
    return library.call("pack_stored", *form, *fields, threads, to)


def quantize(values: np.ndarray, quantization: str) -> np.ndarray:
    """The rows of a matrix in the format of that name, rounded as `quantize_weights` would."""
    rows = np.empty(format_named(quantization).stored_shape(values.shape), np.uint8)
    type, codec = Codec[TensorType.of(values).dtype.upper()], Codec[quantization.upper()]
    form = type, *values.shape, codec, machine.usable_cores()
    best_library().call("quantize", np.ascontiguousarray(values), *form, rows)
    return rows


def _codec(format: Format) -> Codec:
    if format.is_turned:
        return Codec[format.name.upper()]
    if format.levels:
        return Codec.SMALL_LEVELS if max(map(abs, format.levels)) <= _SMALL_LEVEL else Codec.LEVELS
    return Codec.FLOAT8 if format.is_float else Codec[f"BITS{format.bits}"]


def _scaling(format: Format) -> np.ndarray:
    kinds = *map(_NUMBERS.index, (format.scale, format.minimum)), _FACTORS.index(format.factors)
    levels = format.levels or [0] * 16
    return np.frombuffer(
        struct.pack("i4B16b", format.block, *kinds, format.zero, *levels), np.int32
    )
