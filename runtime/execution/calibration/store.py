"""Calibrated weights in the cache.

They come in pieces, so that a run that was stopped loses only its last. Each piece is found by a
hash of all those before it, so the pieces of unlike runs never mix.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hloserve.common.cache import ArtifactCache, mark_damaged
from hloserve.common.errors import HloserveError
from hloserve.kernels.cpu.passes.recipes import Matrix, Part, one_of
from hloserve.runtime.execution.compiler import digest

KIND = "calibration"
_INDEX, _ROWS = "index.json", "rows.bin"

FittedMatrix = tuple[Matrix, list[np.ndarray]]  # with the rows of each part


class FittedWeights:
    def __init__(self, key: str) -> None:
        """Starts with the pieces that the cache has."""
        self._next_key, self.is_whole = key, False
        self._places: dict[str, tuple[np.ndarray, str, Path]] = {}
        while not self.is_whole and (folder := ArtifactCache().find(KIND, self._next_key)):
            self._read(folder)

    @property
    def digest(self) -> str:
        """Of the values alone, so that it is the same on every host that has them."""
        return digest(sorted((name, checksum) for name, (_, checksum, _) in self._places.items()))

    def __contains__(self, part: Part) -> bool:
        return _name(part) in self._places

    def rows(self, part: Part) -> np.ndarray | None:
        if part not in self:
            return None
        rows, checksum, folder = self._places[_name(part)]
        if xxhash.xxh3_64_hexdigest(rows.data) != checksum:
            raise _damaged(folder)
        return rows

    def overwrite(self, name: str, rows: np.ndarray) -> None:
        """Puts what was fitted into the rounded rows of a matrix, or of a stack of them."""
        whole = {"name": name, "steps": [], "shape": rows.shape}
        stack = ((one_of(whole, index), each) for index, each in enumerate(rows))
        for part, rounded in stack if rows.ndim > 2 else [(whole, rows)]:
            if (fitted := self.rows(part)) is not None:
                rounded[:] = fitted

    def add_piece(self, matrices: Iterator[FittedMatrix], size_bytes: int, label: str) -> None:
        """Takes about `size_bytes` of `matrices`, unless another process makes that piece."""

        def write(folder: Path) -> None:
            index: dict[str, Any] = {"parts": {}, "is_last": True}
            with (folder / _ROWS).open("wb") as file:
                for matrix, parts in matrices:
                    for part, rows in zip(matrix["parts"], parts, strict=True):
                        checksum = xxhash.xxh3_64_hexdigest(rows.data)
                        index["parts"][_name(part)] = file.tell(), rows.shape, checksum
                        file.write(rows.data)
                    if file.tell() >= size_bytes:
                        index["is_last"] = False
                        break
            text = json.dumps(index, sort_keys=True)
            (folder / _INDEX).write_text(f"{digest(text)} {text}")

        self._read(ArtifactCache().entry(KIND, self._next_key, label, write))

    def _read(self, folder: Path) -> None:
        """The rows stay mapped, and so outlive their entry."""
        try:
            checksum, _, text = (folder / _INDEX).read_text().partition(" ")
            if checksum != digest(text):
                raise ValueError("the index is damaged")
            index = json.loads(text)
            data = np.memmap(folder / _ROWS, mode="r") if index["parts"] else np.empty(0)
            for name, (start, (outputs, size), rows_checksum) in index["parts"].items():
                rows = data[start : start + outputs * size].reshape(outputs, size)
                self._places[name] = rows, rows_checksum, folder
        except (OSError, ValueError) as error:
            raise _damaged(folder) from error
        self._next_key, self.is_whole = digest(self._next_key, checksum), index["is_last"]


def _name(part: Part) -> str:
    return json.dumps([part["name"], part["steps"]])


def _damaged(folder: Path) -> HloserveError:
    mark_damaged(folder)
    return HloserveError(f"{folder} does not read back as it was written; start again to remake it")
