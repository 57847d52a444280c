"""Keeps blocks in a folder, one file each, so that they outlive the process."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path

MAGIC = b"hloserve-block-1"  # then a checksum of the file's name and the block, then the block
CHECKSUM_BYTES = 16
HEADER_BYTES = len(MAGIC) + CHECKSUM_BYTES
OWN_NAME = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.tmp)?")
STALE_TEMPORARY_S = 60
SLACK = 0.1  # the share of the cap that is written between two scans of the folder


class DiskTier:
    """The folder is the only index, so processes and models can share it, and a kill harms nothing.

    A file's modification time is its last use. Any thread may read; only one may write.
    """

    def __init__(self, folder: Path, max_bytes: int, model: str, block_bytes: int) -> None:
        """`block_bytes` is the size of the largest kind of block."""
        self._folder = _private_folder(user_path(folder))
        self._max_bytes = max_bytes
        self._model = hashlib.sha256(model.encode()).digest()
        self._file_bytes = HEADER_BYTES + block_bytes
        self.usable_bytes = int(max_bytes * (1 - SLACK))
        if self.usable_bytes < self._file_bytes:
            raise HloserveError(
                f"kv_cache_dir_gib allows {max_bytes:,} bytes, but one block takes "
                f"{self._file_bytes:,}; raise it"
            )
        self._room_bytes = 0  # that may be written before the next scan

    def __contains__(self, block_hash: bytes) -> bool:
        return os.access(self._path(block_hash), os.R_OK)

    def read(self, block_hash: bytes, out: np.ndarray) -> bool:
        """Fills `out`, and returns whether the file is exactly what `write` wrote."""
        path = self._path(block_hash)
        try:
            with path.open("rb", buffering=0) as file:
                header = file.read(HEADER_BYTES)
                whole = file.readinto(out.data) == out.nbytes and not file.read(1)
        except OSError:
            return False
        return whole and header == _header(path, out)

    def discard(self, block_hash: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path(block_hash).unlink()

    def write(self, block_hash: bytes, block: np.ndarray, used_ns: int) -> None:
        if self._room_bytes < HEADER_BYTES + block.nbytes:
            self._trim()
        self._room_bytes -= HEADER_BYTES + block.nbytes
        path = self._path(block_hash)
        descriptor, name = tempfile.mkstemp(".tmp", f"{path.name}.", self._folder)  # mode 0600
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_header(path, block))
                file.write(block.data)
            os.utime(name, ns=(used_ns, used_ns))
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)

    def touch(self, block_hash: bytes, used_ns: int) -> bool:
        """Marks the block as used, and returns whether it is there."""
        try:
            os.utime(self._path(block_hash), ns=(used_ns, used_ns))
        except FileNotFoundError:
            return False
        return True

    def _path(self, block_hash: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(self._model + block_hash).hexdigest()}.kv"

    def _trim(self) -> None:
        """Removes the least recently used files, until the slack is free."""
        slack = max(int(self._max_bytes * SLACK), self._file_bytes)
        total = 0
        for _, size, path in sorted(self._scan(), reverse=True):
            total += size
            if total > self._max_bytes - slack:
                Path(path).unlink(missing_ok=True)
        self._room_bytes = slack

    def _scan(self) -> Iterable[tuple[int, int, str]]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # someone may have cleared it
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if not OWN_NAME.fullmatch(entry.name) or not entry.is_file():
                    continue
                status = entry.stat()
                if entry.name.endswith(".kv"):
                    yield status.st_mtime_ns, status.st_size, entry.path
                elif status.st_ctime < time.time() - STALE_TEMPORARY_S:
                    Path(entry.path).unlink()  # its writer was killed


def _header(path: Path, block: np.ndarray) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(block.data)
    return MAGIC + checksum.digest()


def _private_folder(parent: Path) -> Path:
    """Blocks reveal prompts, and a planted one would change answers, so others get no access."""
    folder = parent / "blocks"
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        folder.chmod(0o700)
    except OSError as error:
        raise HloserveError(
            f"kv_cache_dir {str(parent)!r} cannot be used ({error}); choose a folder of your own"
        ) from error
    return folder
