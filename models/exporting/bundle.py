"""Writes a bundle's files."""

import json
import sys
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
from rich import progress
from rich.console import Console

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BORROWED_FILE, PROGRAM_FILES, WEIGHTS_FILE
from hloserve.hlo_tools.finite import FiniteCheck
from hloserve.hlo_tools.manifest import Checksum, Digest, write_manifest
from hloserve.models.checkpoints.tensors import (
    FileTensor,
    StoredTensor,
    Tensor,
    file_layout,
    numpy_dtype,
)

MIN_BORROWED_BYTES = 128 << 10

_PROGRAM_FILE = PROGRAM_FILES[0]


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
