"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: a name such as `~$notes.txt`, which is no user's, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` would raise)
