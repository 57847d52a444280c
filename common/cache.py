"""Folders that are costly to build, kept on disk and shared between processes.

An entry is the folder `KIND/KEY`, and counts only while the record beside it, which is written
last, matches its files. So a killed build or a damaged file is a miss, never a wrong answer.
"""

import json
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError

DEFAULT_MAX_GB = 50
IN_USE_S = 600  # a process may still be loading an entry this fresh, so it outlives the cap

_RECORD, _LOCK = ".hloserve-entry", ".hloserve-lock"


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    key: str
    label: str
    path: Path
    size_bytes: int
    last_used_s: float  # since the epoch


class ArtifactCache:
    """The cache at $HLOSERVE_CACHE_DIR, of at most $HLOSERVE_CACHE_MAX_GB."""

    def __init__(self, root: Path | None = None, max_bytes: int | None = None) -> None:
        self.root = (root or _default_root()).expanduser().absolute()
        self.max_bytes = _default_max_bytes() if max_bytes is None else max_bytes

    def find(self, kind: str, key: str) -> Path | None:
        """Returns the entry's folder if it is whole."""
        folder = self.root / kind / key
        record = _read_record(folder)
        try:
            if record is None or record["files"] != _list_files(folder):
                return None
        except FileNotFoundError:  # another process is removing it
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(_beside(folder, _RECORD))
        return folder

    def entry(self, kind: str, key: str, label: str, build: Callable[[Path], None]) -> Path:
        """Returns the entry's folder. On a miss, one process has `build` fill an empty folder."""
        if found := self.find(kind, key):
            return found
        folder = self.root / kind / key
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds executable code
            with _lock(folder):
                if not self.find(kind, key):
                    _build(folder, label, build)
        except OSError as error:
            raise HloserveError(
                f"cannot cache {label} in {self.root}: {error}; make room with "
                "`hloserve cache clear`, or set HLOSERVE_CACHE_DIR to a writable folder"
            ) from error
        self._evict()
        return folder

    def discard(self, kind: str, key: str) -> None:
        folder = self.root / kind / key
        with _lock(folder):
            _remove(folder)

    def entries(self) -> list[CacheEntry]:
        """Lists the entries, least recently used first."""
        found = []
        for folder in self._folders():
            with suppress(FileNotFoundError):
                if record := _read_record(folder):
                    size = sum(size for size, _ in record["files"].values())
                    used = _beside(folder, _RECORD).stat().st_mtime
                    kind, key = folder.parent.name, folder.name
                    found.append(CacheEntry(kind, key, record["label"], folder, size, used))
        return sorted(found, key=lambda entry: entry.last_used_s)

    def clear(self) -> None:
        """Removes every entry that is not being built, and nothing else under the root."""
        for folder in self._folders():
            with suppress(TimeoutError), _lock(folder, timeout_s=0):
                _remove(folder)

    def _folders(self) -> set[Path]:
        marks = (path for suffix in (_RECORD, _LOCK) for path in self.root.glob(f"*/*{suffix}"))
        return {path.with_suffix("") for path in marks}

    def _evict(self) -> None:
        for folder in self._folders():
            if folder.exists() and _read_record(folder) is None:
                with suppress(TimeoutError), _lock(folder, timeout_s=0):
                    if _read_record(folder) is None:  # its builder was killed
                        _remove(folder)
        entries = self.entries()
        excess = sum(entry.size_bytes for entry in entries) - self.max_bytes
        for entry in entries:
            if excess <= 0 or time.time() - entry.last_used_s < IN_USE_S:
                break
            with suppress(TimeoutError), _lock(entry.path, timeout_s=0):
                _remove(entry.path)
                excess -= entry.size_bytes


def _default_root() -> Path:
    import platformdirs

    return Path(os.environ.get("HLOSERVE_CACHE_DIR") or platformdirs.user_cache_dir("hloserve"))


def _default_max_bytes() -> int:
    text = os.environ.get("HLOSERVE_CACHE_MAX_GB") or DEFAULT_MAX_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise HloserveError(f"HLOSERVE_CACHE_MAX_GB is {text!r}; give a number, such as 50")


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(folder.name + suffix)


def _lock(folder: Path, timeout_s: float = -1) -> AbstractContextManager[Any]:
    import filelock  # it imports asyncio, which a hit should not wait for

    return filelock.FileLock(_beside(folder, _LOCK), timeout=timeout_s)


def _list_files(folder: Path) -> dict[str, list[int]]:
    stats = {path.relative_to(folder): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {str(name): [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _read_record(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        match json.loads(_beside(folder, _RECORD).read_bytes()):
            case {"label": str(), "files": dict()} as record:
                return record
    return None


def _build(folder: Path, label: str, build: Callable[[Path], None]) -> None:
    _remove(folder)
    folder.mkdir()
    try:
        build(folder)
        record = {"label": label, "files": _list_files(folder)}
        _beside(folder, _RECORD).write_text(json.dumps(record))  # a part of it does not parse
    except BaseException:
        _remove(folder)
        raise


def _remove(folder: Path) -> None:
    _beside(folder, _RECORD).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
