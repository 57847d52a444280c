"""Finds the bundle for whatever the user calls a model, exporting it at most once."""

import hashlib
import logging
from pathlib import Path

from hloserve.common.cache import ArtifactCache
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import contract
from hloserve.models.checkpoints.layout import TEXT_FILES, checked_block_size, is_bundle
from hloserve.models.checkpoints.locate import downloaded_snapshot, local_folder

KIND = "bundles"

logger = logging.getLogger(__name__)


def resolve_bundle(model: str, block_size: int | None = None) -> Path:
    """Returns the bundle for a hub id, checkpoint folder or bundle. A hit needs no JAX."""
    folder = local_folder(model)
    if folder and is_bundle(folder):
        return folder
    block_size = checked_block_size(block_size)
    cache = ArtifactCache()
    if folder is None:
        snapshot = downloaded_snapshot(model)
        if snapshot and (found := cache.find(KIND, _export_key(snapshot, block_size))):
            return found
        from hloserve.models.checkpoints.hub import download_checkpoint

        folder = download_checkpoint(model)
    key = _export_key(folder, block_size)

    def build(output: Path) -> None:
        logger.info("Exporting %s; later starts will reuse the result", model)
        from hloserve.models.exporting.checkpoint_export import convert

        convert(folder, output, block_size)
        if _export_key(folder, block_size) != key:
            raise HloserveError(f"{model} changed while it was being exported; try again")

    return cache.entry(KIND, key, str(model), build)


def _export_key(folder: Path, block_size: int) -> str:
    """Changes with the exporter's source, and with any write to a file that it reads."""
    digest = hashlib.sha256(f"{block_size}".encode())
    shared = [Path(contract.__file__).with_name(name) for name in ("contract.py", "reference.py")]
    for source in [*sorted(Path(__file__).parent.rglob("*.py")), *shared]:
        digest.update(source.read_bytes())
    try:
        for path in sorted(folder.iterdir()):
            if (path.name in TEXT_FILES or path.suffix == ".safetensors") and path.exists():
                stat = path.stat()
                # A tool can put back a file's modification time, but not its change time.
                stamp = (path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                digest.update(repr(stamp).encode())
    except OSError as error:
        raise HloserveError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()[:32]
