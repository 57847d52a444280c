"""Writes a bundle's files."""

import json
import shutil
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from rich import progress
from rich.console import Console

from hloserve.common.errors import HloserveError
from hloserve.common.locks import locked
from hloserve.common.paths import user_path
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import (
    BORROWED_FILE,
    DRAFT_FILE,
    ENCODING_FILE,
    IMAGE_LAYOUT_FILE,
    MANIFEST_FILE,
    PROGRAM_FILES,
    VISION_FILE,
    WEIGHTS_FILE,
)
from hloserve.hlo_tools.finite import FiniteCheck
from hloserve.hlo_tools.manifest import Checksum, Digest, write_manifest
from hloserve.models.checkpoints.layout import GENERATION_FILE, TOKENIZER_FILES
from hloserve.models.checkpoints.tensors import (
    FileTensor,
    StoredTensor,
    Tensor,
    file_layout,
    numpy_dtype,
)

MIN_BORROWED_BYTES = 128 << 10

_PROGRAM_FILE = PROGRAM_FILES[0]
_OWN_FILES = {MANIFEST_FILE, _PROGRAM_FILE, WEIGHTS_FILE, GENERATION_FILE, *TOKENIZER_FILES}
_OWN_FILES |= {DRAFT_FILE, ENCODING_FILE, VISION_FILE, IMAGE_LAYOUT_FILE}
# While an export runs, these and its output's name make the names of what it keeps beside it.
_LOCK, _NEW, _OLD = ".hloserve-lock-", ".hloserve-new-", ".hloserve-old-"


def write_bundle(
    folder: Path,
    program: bytes,
    tensors: Mapping[str, Tensor],
    texts: Mapping[str, str],
    lacks_images: bool = False,
    borrows: bool = False,
) -> None:
    """With `borrows`, large weights that a file holds as they are needed stay in that file."""
    borrowed = {
        name: {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "spans": [[str(span.path), span.start, span.size_bytes] for span in tensor.spans],
        }
        for name, tensor in tensors.items()
        if borrows and isinstance(tensor, StoredTensor) and tensor.size_bytes >= MIN_BORROWED_BYTES
    }
    checksums, digest = _write_weights(folder / WEIGHTS_FILE, tensors, borrowed, program)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / _PROGRAM_FILE).write_bytes(program)
    if borrowed:
        (folder / BORROWED_FILE).write_text(json.dumps({"digest": digest, "tensors": borrowed}))
    write_manifest(folder, checksums, lacks_images)


def _write_weights(
    path: Path, tensors: Mapping[str, Tensor], borrowed: Container[str], program: bytes
) -> tuple[dict[str, str], str]:
    """Returns each tensor's checksum, and the digest that a file of them all would have."""
    checksums = {name: Checksum() for name in tensors}
    own_model, checkpoint = FiniteCheck(lambda: mlir.parse_portable(program)), FiniteCheck(None)
    header, names = file_layout(tensors)
    digest = Digest(header)

    def inspect(name: str, piece: bytes) -> None:
        tensor = tensors[name]
        values = np.frombuffer(piece, numpy_dtype(tensor))
        if isinstance(tensor, FileTensor):
            for floats in tensor.format.floats(values) if tensor.format else [values]:
                checkpoint.check(name, floats, tensor.spans[0].path.parent)
        else:
            own_model.check(name, values)
        checksums[name].update(piece)
        digest.update(piece)

    columns = ("Exporting", progress.BarColumn(), progress.DownloadColumn())
    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    bar = progress.Progress(*columns, console=console, transient=True, disable=is_hidden)
    with bar, path.open("wb") as file:
        task = bar.add_task("", total=sum(tensor.size_bytes for tensor in tensors.values()))
        file.write(file_layout({n: tensors[n] for n in names if n not in borrowed})[0])
        for name in names:
            for piece in tensors[name].pieces():
                inspect(name, piece)
                if name not in borrowed:
                    file.write(piece)
                bar.advance(task, len(piece))
    return {name: each.hexdigest() for name, each in checksums.items()}, digest.hexdigest()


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
    is_earlier_export = {MANIFEST_FILE, _PROGRAM_FILE} <= names
    if unrelated := names - _OWN_FILES if is_earlier_export else names:
        raise HloserveError(
            f"the output {output} holds {min(unrelated)}, which is no part of an earlier export; "
            "choose a new or empty folder"
        )
