"""Writes a bundle's files."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import FORMAT_VERSION, MANIFEST_FILE, PROGRAM_FILES, WEIGHTS_FILE
from hloserve.models.checkpoints.layout import (
    GENERATION_FILE,
    TOKENIZER_FILES,
)
from hloserve.models.checkpoints.tensors import Tensor, write_tensors

_PROGRAM_FILE = PROGRAM_FILES[0]
_OWN_FILES = {MANIFEST_FILE, _PROGRAM_FILE, WEIGHTS_FILE, GENERATION_FILE, *TOKENIZER_FILES}


def write_bundle(
    folder: Path, program: bytes, tensors: Mapping[str, Tensor], texts: Mapping[str, str]
) -> None:
    columns = ("Exporting", progress.BarColumn(), progress.DownloadColumn())
    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    with progress.Progress(*columns, console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task("", total=sum(tensor.size_bytes for tensor in tensors.values()))
        write_tensors(folder / WEIGHTS_FILE, tensors, lambda size: bar.advance(task, size))
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / MANIFEST_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
    (folder / _PROGRAM_FILE).write_bytes(program)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `output` if the block succeeds."""
    try:
        output = output.expanduser().resolve()
        _refuse_unrelated_files(output)
        if output == Path.cwd() or output.is_mount():
            raise HloserveError(
                f"the output {output} is the current folder or a mount point, which cannot be "
                f"replaced whole; name a folder inside it, such as {output / 'bundle'}"
            )
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".hloserve-", dir=output.parent) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            _refuse_unrelated_files(output)
            if output.exists():
                output.rename(Path(scratch, "old"))
            new.rename(output)
    except OSError as error:
        raise HloserveError(
            f"cannot write the bundle {output}: {error.strerror}; choose another output folder"
        ) from error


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
