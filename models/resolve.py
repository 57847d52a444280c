"""Finds the bundle for whatever the user calls a model, exporting it at most once."""

import functools
import hashlib
import logging
from pathlib import Path

from hloserve.common.cache import ArtifactCache, Holder, mark_damaged
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DRAFT_FILE, PROGRAM_FILES, VISION_FILE, WEIGHTS_FILE
from hloserve.hlo_tools.manifest import Manifest
from hloserve.models.checkpoints.gguf_names import gguf_parts, projector_beside
from hloserve.models.checkpoints.layout import (
    MODULE_FILES,
    TEXT_FILES,
    checked_block_size,
    is_bundle,
)
from hloserve.models.checkpoints.locate import downloaded_source, local_source

KIND = "bundles"
EXPORTER_LAYERS = ("common", "hlo_tools", "models")  # this layer, and all that it may import

logger = logging.getLogger(__name__)


def resolve_bundle(model: str, block_size: int | None = None, revision: str | None = None) -> Path:
    """Returns the bundle for a hub id, checkpoint folder, GGUF file or bundle. A hit needs no JAX.

    One in the cache stays there as long as `Holder.current()` lasts.
    """
    folder = local_source(model, revision)
    if folder and is_bundle(folder):
        manifest = Manifest.read(folder)
        for name in manifest.files.keys() - {*PROGRAM_FILES, DRAFT_FILE, VISION_FILE, WEIGHTS_FILE}:
            if manifest.has_changed(name):
                _report_edit(folder / name)
        _report_images(manifest.lacks_images)
        return folder
    size = checked_block_size(block_size)
    return Holder.current().load(lambda: _unchanged(_cached_bundle(model, folder, size, revision)))


@functools.cache
def _report_edit(path: Path) -> None:
    logger.warning("%s has changed since the export, and is used as it is now", path)


@functools.cache
def _report_images(are_lacking: bool) -> None:
    if are_lacking:
        logger.info("Images are off: only the checkpoint's text model is served")


def _unchanged(bundle: Path) -> Path:
    """Nobody edits the cache, so there even a tokenizer that has changed is damage."""
    try:
        manifest = Manifest.read(bundle)
    except HloserveError:
        mark_damaged(bundle)
        raise
    for name in manifest.files:
        manifest.check_file(name)
    _report_images(manifest.lacks_images)
    return bundle


def _cached_bundle(model: str, folder: Path | None, block_size: int, revision: str | None) -> Path:
    cache, label = ArtifactCache(), str(folder or model)
    if folder is None:
        snapshot = downloaded_source(model, revision)
        if snapshot and (found := cache.find(KIND, _export_key(snapshot, block_size))):
            return found
        from hloserve.models.checkpoints.hub import download_checkpoint

        folder = download_checkpoint(model, revision)
    key = _export_key(folder, block_size)

    def build(output: Path) -> None:
        from hloserve.models.exporting.checkpoint_export import convert, read_checkpoint

        read = read_checkpoint(folder)
        logger.info("Exporting %s; later starts will reuse the result", model)
        convert(read, output, block_size, borrows=True)
        if _export_key(folder, block_size) != key:
            raise HloserveError(f"{model} changed while it was being exported; try again")

    return cache.entry(KIND, key, label, build)


def _export_key(folder: Path, block_size: int) -> str:
    """Changes with the exporter's source, and with any write to a file that it reads."""
    digest = hashlib.sha256(f"{block_size}".encode())
    package = Path(__file__).parents[1]
    for layer in EXPORTER_LAYERS:
        for source in sorted((package / layer).rglob("*.py")):
            digest.update(source.read_bytes())
    try:
        paths = {
            path
            for pattern in (*TEXT_FILES, MODULE_FILES, "*.safetensors")
            for path in folder.glob(pattern)
        }
        if folder.is_file():
            paths = set(filter(None, (*gguf_parts(folder), projector_beside(folder))))
        for path in sorted(filter(Path.exists, paths)):
            name, stat = str(path), path.stat()
            # A tool can put back a file's modification time, but not its change time.
            stamp = (name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            digest.update(repr(stamp).encode())
    except OSError as error:
        raise HloserveError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()[:32]
