"""Random weights in each quantised format."""

import numpy as np

from hloserve.hlo_tools.formats import GGUF_FORMATS, format_named

GGUF_TYPES = [format.name for format in GGUF_FORMATS]


def random_rows(name, shape, random, spread=1.0):
    """Any codes and factors, with scales that keep each weight below about `spread`."""
    format = format_named(name)
    rows = random.integers(0, 256, format.stored_shape(shape), np.uint8)
    blocks = rows.reshape(-1, format.block_bytes)
    if format.is_float:
        rows[rows & 127 == 127] = 0  # no NaN
    if format.scale == "power_of_two":
        blocks[:, 0] = 124 + int(np.log2(spread)) - random.integers(0, 3, len(blocks))
        return rows
    largest = 448 if format.is_float else max(map(abs, format.levels), default=2**format.bits)
    unit = spread / largest / {None: 1, "nibbles": 8}.get(format.factors, 32)
    scales = format.unpack(blocks).scales  # a view of the blocks
    scales[:] = unit * random.uniform(-1, 1, scales.shape)
    if format.minimum == "f16":  # which follows the scale
        at = scales.ctypes.data - blocks.ctypes.data + 2
        minimums = blocks[:, at : at + 2].view(np.float16)
        minimums[:] = scales * largest / 2 * (1 if format.factors else -1)
    return rows
