"""The forms in which a weight may be stored quantised, and what their bytes mean.

Such a weight is a `ui8` parameter. Each of its rows is a run of blocks, and in each block

    weight = scale * factor * (level - zero) + minimum * minimum factor

where a level is a small code or its entry in a table, and the factors belong to a group of the
block's weights. The code here runs on NumPy's arrays and on JAX's.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.signature import DTYPES

Array = Any
DRAFT_FROM_BITS = 6  # with fewer, a 4-bit copy is not enough smaller to draft from


class Fields(NamedTuple):
    """Each is `[…, blocks, n]`, with a byte for each code."""

    codes: Array
    scales: Array
    minimums: Array = None
    factors: Array = None  # one for each group, or a pair, or a byte that holds a pair


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of a code
    block: int  # weights
    block_bytes: int
    unpack: Callable[[Array], Fields]
    zero: int = 0
    scale: str = "f16"  # a dtype, or "power_of_two"
    minimum: str | None = None  # "f16", or "zero_point": that many scales below zero
    factors: str | None = None  # "scale", "both" or "nibbles"
    levels: tuple[int, ...] = ()
    is_float: bool = False  # the codes are e4m3
    is_turned: bool = False  # each block holds the Hadamard transform of its weights
    # The input that each column stands for, if they were sorted into groups. A mark cannot say it.
    order: tuple[int, ...] = ()

    def shape_of(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        if not stored or stored[-1] % self.block_bytes:
            raise HloserveError(
                f"a {self.name} weight is ui8{list(stored)}, but its rows must be whole blocks of "
                f"{self.block_bytes} bytes"
            )
        return (*stored[:-1], stored[-1] // self.block_bytes * self.block)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.block * self.block_bytes)

    def fields(self, rows: Array) -> Fields:
        return self.unpack(rows.reshape(*rows.shape[:-1], -1, self.block_bytes))

    def floats(self, data: np.ndarray) -> list[np.ndarray]:
        """The fields of some blocks that could be infinite or NaN, flat."""
        codes, *numbers, _ = self.fields(data)
        numbers += [codes.view(DTYPES["f8E4M3FN"])] if self.is_float else []
        return [each.ravel() for each in numbers if each is not None]

    def widen(self, rows: Array) -> Array:
        xp, f32 = rows.__array_namespace__(), np.float32
        codes, scales, minimums, factors = self.fields(rows)
        if self.levels:
            codes = xp.take(xp.asarray(self.levels, dtype=f32), codes, mode="clip")
        levels = (codes.view(DTYPES["f8E4M3FN"]) if self.is_float else codes).astype(f32)
        if self.scale == "power_of_two":
            scales = ((xp.maximum(scales, 1).astype(np.uint32) - 1) << 23).view(f32)
        scales = scales.astype(f32)
        if minimums is not None:
            minimums = minimums.astype(f32) * (-scales if self.minimum == "zero_point" else 1)
        if self.factors == "nibbles":
            scales, minimums = scales * (factors & 15), minimums * (factors >> 4)
        elif self.factors == "both":
            scales, minimums = scales * factors[..., ::2], minimums * factors[..., 1::2]
        elif self.factors:
            scales = scales * factors
        values = (levels.reshape(*scales.shape, -1) - self.zero) * scales[..., None]
        if minimums is not None:
            values += minimums[..., None]
        if self.is_turned:
            values = _hadamard(values)
        values = values.reshape(self.shape_of(rows.shape))
        return values[..., np.argsort(self.order)] if self.order else values


@dataclass(frozen=True)
class Quantized:
    """Stands for a weight's values, and widens only the rows that are asked for."""

    rows: Array
    format: Format
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape_of(self.rows.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array) -> Quantized:
        return Quantized(self.rows[index], self.format)

    def astype(self, dtype: Any) -> Array:
        return self.format.widen(self.rows).astype(dtype)


def _hadamard(values: Array) -> Array:
    xp, shape, values = values.__array_namespace__(), values.shape, values / 8
    for step in (1, 2, 4, 8, 16, 32):
        pairs = values.reshape(*shape[:-1], -1, 2, step)
        low, high = pairs[..., 0, :], pairs[..., 1, :]
        values = xp.stack([low + high, low - high], axis=-2)
    return values.reshape(shape)


def _bit_fields(data: Array, width: int, run: int) -> Array:
    """Each `run` bytes give their lowest `width` bits in turn, then their next, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return ((runs >> shifts) & (2**width - 1)).reshape(*data.shape[:-1], -1)


def _number(b: Array, at: int, dtype: str = "f16") -> Array:
    data = b[..., at : at + (size := DTYPES[dtype].itemsize)]
    if not isinstance(data, np.ndarray):  # StableHLO cannot infer the shape of a wider view
        data = sum(data[..., i : i + 1].astype(f"u{size}") << 8 * i for i in range(size))
    return data.view(DTYPES[dtype])


def _five_bits(b: Array) -> Array:
    return _bit_fields(b[..., 4:], 4, 16) | _bit_fields(b[..., :4], 1, 1) << 4


def _signed_factors(low: Array, high: Array) -> Array:
    return (low | high << 4).astype(np.int8) - 32


def _q3_k(b: Array) -> Fields:
    codes = _bit_fields(b[..., 32:96], 2, 32) | _bit_fields(b[..., :32], 1, 32) << 2
    factors = _signed_factors(_bit_fields(b[..., 96:104], 4, 8), _bit_fields(b[..., 104:108], 2, 4))
    return Fields(codes, _number(b, 108), factors=factors)


def _with_pairs(b: Array, codes: Array) -> Fields:
    """Eight pairs of 6 bits. The last four have their top bits above the first four."""
    xp, first = b.__array_namespace__(), b[..., 4:12]
    last = _bit_fields(b[..., 12:16], 4, 4) | first >> 6 << 4
    halves = xp.stack([first & 63, last], axis=-2).reshape(*b.shape[:-1], 2, 2, 4)
    return Fields(codes, _number(b, 0), -_number(b, 2), halves.mT.reshape(*b.shape[:-1], 16))


def _q5_k(b: Array) -> Fields:
    return _with_pairs(b, _bit_fields(b[..., 48:], 4, 32) | _bit_fields(b[..., 16:48], 1, 32) << 4)


def _q6_k(b: Array) -> Fields:
    codes = _bit_fields(b[..., :128], 4, 64) | _bit_fields(b[..., 128:192], 2, 32) << 4
    return Fields(codes, _number(b, 208), factors=b[..., 192:208].view(np.int8))


def _iq4_xs(b: Array) -> Fields:
    factors = _signed_factors(_bit_fields(b[..., 4:8], 4, 1), _bit_fields(b[..., 2:4], 2, 1))
    return Fields(_bit_fields(b[..., 8:], 4, 16), _number(b, 0), factors=factors)


def _nibbles(b: Array, dtype: str = "f16") -> Fields:
    return Fields(_bit_fields(b[..., 2:], 4, b.shape[-1] - 2), _number(b, 0, dtype))


def _bytes(b: Array, dtype: str = "f16") -> Fields:
    return Fields(b[..., 2:] ^ 128, _number(b, 0, dtype))


def _q2_k(b: Array) -> Fields:
    return Fields(_bit_fields(b[..., 16:80], 2, 32), _number(b, 80), -_number(b, 82), b[..., :16])


def _q4_1(b: Array) -> Fields:
    return Fields(_bit_fields(b[..., 4:], 4, 16), _number(b, 0), _number(b, 2))


def _q5_1(b: Array) -> Fields:
    return Fields(_five_bits(b[..., 4:]), _number(b, 0), _number(b, 2))


def _q4_k(b: Array) -> Fields:
    return _with_pairs(b, _bit_fields(b[..., 16:], 4, 32))


def _mxfp4(b: Array) -> Fields:
    return Fields(_bit_fields(b[..., 1:], 4, 16), b[..., :1])


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_INT4 = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 27)  # as in codecs.h
_OURS: dict[str, Any] = {"scale": "bf16", "is_turned": True}

GGUF_FORMATS = (
    Format("Q4_0", 4, 32, 18, _nibbles, zero=8),
    Format("Q4_1", 4, 32, 20, _q4_1, minimum="f16"),
    Format("Q5_0", 5, 32, 22, lambda b: Fields(_five_bits(b[..., 2:]), _number(b, 0)), zero=16),
    Format("Q5_1", 5, 32, 24, _q5_1, minimum="f16"),
    Format("Q8_0", 8, 32, 34, _bytes, zero=128),
    Format("Q2_K", 2, 256, 84, _q2_k, minimum="f16", factors="nibbles"),
    Format("Q3_K", 3, 256, 110, _q3_k, zero=4, factors="scale"),
    Format("Q4_K", 4, 256, 144, _q4_k, minimum="f16", factors="both"),
    Format("Q5_K", 5, 256, 176, _q5_k, minimum="f16", factors="both"),
    Format("Q6_K", 6, 256, 210, _q6_k, zero=32, factors="scale"),
    Format("IQ4_NL", 4, 32, 18, _nibbles, levels=_IQ4),
    Format("IQ4_XS", 4, 256, 136, _iq4_xs, factors="scale", levels=_IQ4),
    Format("MXFP4", 4, 32, 17, _mxfp4, scale="power_of_two", levels=_TWICE_E2M1),
)
_OWN_FORMATS = (
    Format("int8", 8, 64, 66, lambda b: _bytes(b, "bf16"), zero=128, **_OURS),
    Format("int4", 4, 64, 34, lambda b: _nibbles(b, "bf16"), levels=_INT4, **_OURS),
)
_NAMED = {format.name: format for format in (*GGUF_FORMATS, *_OWN_FORMATS)}
# A scale, maybe a byte for the zero point, and the codes. Without that byte, zero is the middle.
_PLAIN = re.compile(r"(u4|u8|e4m3)x(32|64|128|256)_(f16|bf16|f32)(_zero)?")


@functools.cache
def format_named(name: str) -> Format:
    if name in _NAMED:
        return _NAMED[name]
    if not (match := _PLAIN.fullmatch(name)) or (match[1] == "e4m3" and match[4]):
        raise HloserveError(f"a weight is stored as {name!r}, which is unknown; upgrade hloserve")
    kind, block, scale, has_zero = match[1], int(match[2]), match[3], bool(match[4])
    bits, start = 4 if kind == "u4" else 8, DTYPES[scale].itemsize + has_zero

    def unpack(b: Array) -> Fields:
        codes = _bit_fields(b[..., start:], 4, block // 2) if bits == 4 else b[..., start:]
        return Fields(codes, _number(b, 0, scale), b[..., start - 1 : start] if has_zero else None)

    zero = 0 if has_zero or kind == "e4m3" else 2 ** (bits - 1)
    minimum, size = "zero_point" if has_zero else None, start + block * bits // 8
    return Format(name, bits, block, size, unpack, zero, scale, minimum, is_float=kind == "e4m3")
