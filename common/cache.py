"""Folders that are costly to build, kept on disk and shared between processes.

An entry is the folder `KIND/KEY`, and counts only while the record beside it, which is written
last, matches its files. So a killed build or a damaged file is a miss, never a wrong answer.
Its users share a lock beside it, and only a process that has that lock alone may evict it.
"""

import json
import math
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.common.locks import locked
from hloserve.common.paths import user_path

DEFAULT_MAX_GB = 50

_RECORD, _USE_LOCK, _BUILD_LOCK = ".hloserve-entry", ".hloserve-lock", ".hloserve-build"

Record = dict[str, Any]


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    key: str
    label: str
    path: Path
    size_bytes: int
    last_used_s: float  # since the epoch


class Holder(ExitStack):
    """Keeps entries in the cache until it is closed, or its process dies."""

    def __init__(self) -> None:
        super().__init__()
        self._folders: set[Path] = set()

    @staticmethod
    def current() -> Holder:
        """The one whose `load` is running, or else one that lasts as long as the process."""
        return loads[-1][0] if (loads := _loads.get()) else _process_holder

    def load[T](self, read: Callable[[], T]) -> T:
        """Holds each entry that `read` asks for. If one proves damaged, `read` gets it anew."""
        rebuilt: set[Path] = set()
        while True:
            given: dict[Path, Record] = {}
            token = _loads.set((*_loads.get(), (self, given)))
            try:
                return read()
            except Exception:  # of any kind, since another process may be rebuilding it already
                damaged = {folder for folder in given if _read_record(folder) != given[folder]}
                if damaged <= rebuilt:
                    raise
                rebuilt |= damaged
            finally:
                _loads.reset(token)

    def hold(self, folder: Path) -> None:
        if folder not in self._folders:
            with suppress(OSError):  # a read-only cache still serves
                _make_parents(folder)
                self.enter_context(locked(_beside(folder, _USE_LOCK), shared=True))
                self._folders.add(folder)
                self.callback(self._folders.discard, folder)


# The calls of `Holder.load` that are running, outermost first, with the entries that each got.
_loads: ContextVar[tuple[tuple[Holder, dict[Path, Record]], ...]] = ContextVar("loads", default=())
_process_holder = Holder()


def mark_damaged(folder: Path) -> None:
    """If `folder` is an entry, makes it a miss."""
    with suppress(OSError):
        _beside(folder, _RECORD).unlink()


def is_entry(folder: Path) -> bool:
    return _beside(folder, _USE_LOCK).exists()


def model_of(bundle: Path) -> str:
    """The name that its user knows it by, which labels all that is cached for it."""
    record = _read_record(bundle)
    return record["label"] if record else str(bundle.resolve())


class ArtifactCache:
    """The cache at $HLOSERVE_CACHE_DIR, of at most $HLOSERVE_CACHE_MAX_GB."""

    def __init__(self, root: Path | None = None, max_bytes: int | None = None) -> None:
        self.root = user_path(root or _default_root()).absolute()
        self.max_bytes = _default_max_bytes() if max_bytes is None else max_bytes

    def find(self, kind: str, key: str) -> Path | None:
        """Returns the entry's folder if it is whole."""
        folder = self.root / kind / key
        for holder, _ in _loads.get():
            holder.hold(folder)
        record = _read_record(folder)
        try:
            if record is None or record["files"] != _list_files(folder):
                return None
        except FileNotFoundError:  # another process is removing it
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(_beside(folder, _RECORD))
        for _, given in _loads.get():
            given[folder] = record
        return folder

    def entry(self, kind: str, key: str, label: str, build: Callable[[Path], None]) -> Path:
        """Returns the entry's folder. On a miss, one process has `build` fill an empty folder."""
        if found := self.find(kind, key):
            return found
        folder = self.root / kind / key
        with Holder() as builder:
            builder.hold(folder)
            try:
                _make_parents(folder)
                with locked(_beside(folder, _BUILD_LOCK)):
                    if not self.find(kind, key):
                        _build(folder, label, build)
                        self.find(kind, key)  # so that its holders know which build they got
            except OSError as error:
                raise HloserveError(
                    f"cannot cache {label} in {self.root}: {error}; make room with "
                    "`hloserve cache clear`, or set HLOSERVE_CACHE_DIR to a writable folder"
                ) from error
            self._evict()
        return folder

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

    def clear(self, label: str | None = None) -> None:
        """Removes every entry, or each with that label, that is not in use. Other files stay."""
        labelled = (entry.path for entry in self.entries() if entry.label == label)
        for folder in self._folders() if label is None else labelled:
            _remove_unused(folder)

    def _folders(self) -> set[Path]:
        marks = (path for suffix in (_RECORD, _USE_LOCK) for path in self.root.glob(f"*/*{suffix}"))
        return {path.with_suffix("") for path in marks}

    def _evict(self) -> None:
        for folder in self._folders():
            if _read_record(folder) is None:  # its builder may have been killed
                _remove_unused(folder, unless=_read_record)
        entries = self.entries()
        excess = sum(entry.size_bytes for entry in entries) - self.max_bytes
        for entry in entries:
            if excess > 0 and _remove_unused(entry.path):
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
    return folder.parent / (folder.name + suffix)


def _make_parents(folder: Path) -> None:
    folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds executable code
    folder.parent.mkdir(exist_ok=True)


def _list_files(folder: Path) -> dict[str, list[int]]:
    stats = {path.relative_to(folder): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {str(name): [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _read_record(folder: Path) -> Record | None:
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


def _remove_unused(folder: Path, unless: Callable[[Path], object] = lambda _: False) -> bool:
    with suppress(BlockingIOError), locked(_beside(folder, _USE_LOCK), wait=False):
        if not unless(folder):
            _remove(folder)
            for suffix in (_BUILD_LOCK, _USE_LOCK):
                _beside(folder, suffix).unlink(missing_ok=True)
            return True
    return False
