"""Draws from a large vocabulary exactly, in a few vector passes and with no sort.

The scores are viewed as a grid. One pass down its columns gives each column's peak or sum, and
those few numbers say which columns deserve a closer look.
"""

import hashlib
import math

import numpy as np

ROWS = 128


class TokenGrid:
    """Holds scratch memory for one vocabulary size. Token `i` is in column `i % num_columns`."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._num_columns = vocab_size, -(-vocab_size // ROWS)
        self._padded = np.full(ROWS * self._num_columns, -np.inf, np.float32)
        self._weights = np.empty((ROWS, self._num_columns), np.float32)
        self._all_columns = np.arange(self._num_columns)
        self._random = np.random.Generator(np.random.PCG64(0))

    def draw(
        self,
        scores: np.ndarray,
        key: bytes,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
    ) -> int | None:
        """Filters in the order of the arguments. Ties at a filter's edge are all kept."""
        peak = scores.max()
        if not math.isfinite(peak):
            return None
        grid, columns = self._as_grid(scores), self._all_columns
        if 0 < top_k < self._vocab_size:
            grid, columns = self._keep_columns(grid, top_k)
            weights = self._weigh(grid, peak, temperature)
            weights *= grid >= _kth_largest(grid.ravel(), top_k)
        else:
            weights = self._weigh(grid, peak, temperature)
        sums = weights.sum(axis=0)
        nucleus_mass = top_p * float(sums.sum())
        if min_p:
            weights *= weights >= min_p  # the likeliest token weighs 1
            sums = weights.sum(axis=0)
        self._seed(key)
        while True:
            row, column = self._race(weights, sums, columns)
            weight = weights[row, column]
            if top_p == 1 or weight == 1:
                break
            # A token is in the nucleus if heavier ones do not fill it. If it is not, the nucleus
            # lies among those, so drawing again from them keeps the distribution exact.
            weights *= weights > weight
            sums = weights.sum(axis=0)
            if float(sums.sum()) < nucleus_mass:
                break
        return int(row * self._num_columns + columns[column])

    def log_sum_exp(self, scores: np.ndarray) -> float:
        peak = scores.max()
        if not math.isfinite(peak):
            return math.nan
        weights = self._weigh(self._as_grid(scores), peak, 1.0)
        return float(peak) + math.log(weights.sum(axis=0).sum(dtype=np.float64))

    def best(self, scores: np.ndarray, count: int) -> list[int]:
        """The `count` highest tokens, highest first. Ties go to the lower id, as in `argmax`."""
        count = min(count, self._vocab_size)
        if not count:
            return []
        grid, columns = self._keep_columns(self._as_grid(scores), count)
        if not grid.size:  # NaN
            return []
        values = grid.ravel()
        edge = _kth_largest(values, count)
        kept = np.concatenate([np.flatnonzero(values > edge), np.flatnonzero(values == edge)])
        kept = kept[:count][np.argsort(-values[kept[:count]], kind="stable")]
        rows, indices = np.divmod(kept, len(columns))
        return (rows * self._num_columns + columns[indices]).tolist()

    def _as_grid(self, scores: np.ndarray) -> np.ndarray:
        if len(scores) < len(self._padded):
            self._padded[: len(scores)] = scores
            scores = self._padded
        return scores.reshape(ROWS, -1)

    def _keep_columns(self, grid: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Drops columns that cannot hold one of the `count` highest tokens."""
        if count >= self._num_columns:
            return grid, self._all_columns
        peaks = grid.max(axis=0)
        columns = np.flatnonzero(peaks >= _kth_largest(peaks, count))
        return grid.take(columns, axis=1), columns

    def _weigh(self, grid: np.ndarray, peak: np.float32, temperature: float) -> np.ndarray:
        weights = self._weights.reshape(-1)[: grid.size].reshape(grid.shape)
        with np.errstate(over="ignore"):
            np.subtract(grid, peak, out=weights)
            if temperature != 1:
                weights *= 1 / temperature
        return np.exp(weights, out=weights)

    def _seed(self, key: bytes) -> None:
        digest = hashlib.sha256(key).digest()
        state = {"state": int.from_bytes(digest[:16]), "inc": int.from_bytes(digest[16:]) | 1}
        self._random.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": state,
            "has_uint32": 0,
            "uinteger": 0,
        }

    def _race(self, weights: np.ndarray, sums: np.ndarray, columns: np.ndarray) -> tuple[int, int]:
        """Picks a column, then a row, each by a race of exponential clocks.

        Unlike a walk along cumulative sums, a race seldom changes its winner when the weights
        change a little, so a draft model that has the same key often picks the same token.
        """
        clocks = self._random.standard_exponential(ROWS + self._num_columns)
        column = int((sums / clocks[ROWS:][columns]).argmax())
        return int((weights[:, column] / clocks[:ROWS]).argmax()), column


def _kth_largest(values: np.ndarray, k: int) -> np.float32:
    return np.partition(values, -k)[-k]
