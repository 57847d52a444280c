"""File locks. The kernel drops one when its process dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Creates `path` if need be. Without `wait`, a lock that is taken raises BlockingIOError.

    Whoever holds it alone may remove or replace the file.
    """
    access, mode = (os.O_RDONLY, fcntl.LOCK_SH) if shared else (os.O_RDWR, fcntl.LOCK_EX)
    while True:
        # A file closes itself even when the interpreter is ending, and `os` is gone.
        with os.fdopen(os.open(path, access | os.O_CREAT, 0o666), "rb", buffering=0) as file:
            fcntl.flock(file, mode if wait else mode | fcntl.LOCK_NB)
            if _is_named(file.fileno(), path):
                yield
                return


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
