"""Cached byte strings that are checksummed as they are read, and rebuilt if they are damaged."""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from hloserve.common.cache import ArtifactCache, Holder, mark_damaged
from hloserve.common.errors import HloserveError

_CHUNK_BYTES = 2 << 20  # a huge page, and still in cache when it is hashed
_CHECKSUMS = "checksums.json"


def cached_files(
    kind: str,
    key: str,
    label: str,
    build: Callable[[], Iterable[bytes | np.ndarray]],
    allocate: Callable[[int], np.ndarray] = lambda size: np.empty(size, np.uint8),
) -> list[np.ndarray]:
    """Returns what `build` gave, each in the bytes that `allocate(size)` returns."""

    def write(folder: Path) -> None:
        checksums = []
        for number, contents in enumerate(build()):
            data = np.frombuffer(contents, np.uint8)
            (folder / f"{number}.bin").write_bytes(data.data)
            starts = range(0, len(data), _CHUNK_BYTES)
            checksums.append(
                [xxhash.xxh3_64_intdigest(data[at : at + _CHUNK_BYTES].data) for at in starts]
            )
        (folder / _CHECKSUMS).write_text(json.dumps(checksums))

    def read() -> list[np.ndarray]:
        folder = ArtifactCache().entry(kind, key, label, write)
        with suppress(OSError, ValueError, TypeError):
            checksums = json.loads((folder / _CHECKSUMS).read_bytes())
            return [_read(folder / f"{n}.bin", sums, allocate) for n, sums in enumerate(checksums)]
        mark_damaged(folder)
        raise HloserveError(
            f"{folder} does not read back as it was written; check the disk and memory"
        )

    with Holder() as holder:
        return holder.load(read)


def _read(path: Path, checksums: list[int], allocate: Callable[[int], np.ndarray]) -> np.ndarray:
    size = path.stat().st_size
    memory = allocate(size)

    def read_chunk(start: int) -> int:
        chunk = memory[start : min(start + _CHUNK_BYTES, size)].data
        os.preadv(file.fileno(), [chunk], start)
        return xxhash.xxh3_64_intdigest(chunk)

    with path.open("rb") as file, ThreadPoolExecutor(4) as readers:
        if list(readers.map(read_chunk, range(0, size, _CHUNK_BYTES))) != checksums:
            raise ValueError(f"{path} is damaged")
    return memory
