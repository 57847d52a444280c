"""Replaces an export's output folder whole, or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.common.locks import locked
from hloserve.common.paths import user_path
from hloserve.hlo_tools.contract import (
    DRAFT_FILE,
    ENCODING_FILE,
    IMAGE_LAYOUT_FILE,
    MANIFEST_FILE,
    PROGRAM_FILES,
    VISION_FILE,
    WEIGHTS_FILE,
)
from hloserve.models.checkpoints.layout import GENERATION_FILE, TOKENIZER_FILES

_OWN_FILES = {MANIFEST_FILE, PROGRAM_FILES[0], WEIGHTS_FILE, GENERATION_FILE, *TOKENIZER_FILES}
_OWN_FILES |= {DRAFT_FILE, ENCODING_FILE, VISION_FILE, IMAGE_LAYOUT_FILE}
# While an export runs, these and its output's name make the names of what it keeps beside it.
_LOCK, _NEW, _OLD = ".hloserve-lock-", ".hloserve-new-", ".hloserve-old-"


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `output` if the block succeeds."""
    try:
        output = user_path(output).resolve()
        _clean_up_killed_exports(output.parent)
        _refuse_unrelated_files(output)
        if output == Path.cwd() or output.is_mount():
            raise HloserveError(
                f"the output {output} is the current folder or a mount point, which cannot be "
                f"replaced whole; name a folder inside it, such as {output / 'bundle'}"
            )
        output.parent.mkdir(parents=True, exist_ok=True)
        with locked(_beside(output, _LOCK)), ExitStack() as stack:
            stack.callback(_beside(output, _LOCK).unlink)
            stack.callback(_clean_up, output)
            _clean_up(output)  # after one that was killed while this one waited
            new = _beside(output, _NEW)
            new.mkdir()
            yield new
            _refuse_unrelated_files(output)
            if output.exists():
                output.rename(_beside(output, _OLD))
            new.rename(output)
    except OSError as error:
        raise HloserveError(
            f"cannot write the bundle {output}: {error.strerror}; choose another output folder"
        ) from error


def _clean_up_killed_exports(folder: Path) -> None:
    for lock in folder.glob(f"{_LOCK}?*"):
        with suppress(OSError), locked(lock, wait=False):  # it may be running, or another user's
            _clean_up(folder / lock.name.removeprefix(_LOCK))
            lock.unlink()


def _clean_up(output: Path) -> None:
    new, old = _beside(output, _NEW), _beside(output, _OLD)
    if new.exists() and old.exists() and not output.exists():  # it stopped between its renames
        old.rename(output)
    for folder in filter(Path.exists, (new, old)):
        shutil.rmtree(folder)


def _beside(output: Path, prefix: str) -> Path:
    return output.parent / (prefix + output.name)


def _refuse_unrelated_files(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise HloserveError(f"the output {output} is a file; choose a new or empty folder")
    names = {path.name for path in output.iterdir()}
    is_earlier_export = {MANIFEST_FILE, PROGRAM_FILES[0]} <= names
    if unrelated := names - _OWN_FILES if is_earlier_export else names:
        raise HloserveError(
            f"the output {output} holds {min(unrelated)}, which is no part of an earlier export; "
            "choose a new or empty folder"
        )
