"""The calls of native/sampling.cc. Each reads one row of scores in host memory."""

from ctypes import c_double, c_int32, c_int64, c_uint64, c_void_p

import numpy as np

from hloserve.kernels.cpu.library import Library


class SamplingKernels:
    def __init__(self, library: Library) -> None:
        row = c_void_p, c_int64
        filters = c_double, c_int64, c_double, c_double
        self._draw = library.function("draw_token", c_int64, *row, c_uint64, c_int64, *filters)
        self._rank = library.function("rank_tokens", c_double, *row, c_void_p, c_int64)

    def draw(
        self,
        scores: np.ndarray,
        key: int,
        position: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
    ) -> int:
        """The token that `key` and `position` pick, or -1 for a NaN or if none is finite."""
        scores = np.ascontiguousarray(scores, np.float32)
        filters = temperature, min(top_k, scores.size), top_p, min_p
        return self._draw(scores.ctypes.data, scores.size, key, position, *filters)

    def rank(self, scores: np.ndarray, count: int) -> tuple[float, list[int]]:
        """The log of the sum of e^scores, and the best tokens. After a NaN, ignore the tokens."""
        scores = np.ascontiguousarray(scores, np.float32)
        best = (c_int32 * min(count, scores.size))()
        return self._rank(scores.ctypes.data, scores.size, best, len(best)), list(best)
