"""A bundle's manifest: its format version, and the checksums that its export took."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_64 as Checksum
from xxhash import xxh3_128

from hloserve.common.cache import mark_damaged
from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.hlo_tools.contract import FORMAT_VERSION, MANIFEST_FILE, WEIGHTS_FILE

Digest = xxh3_128  # of a whole weights file, by which saved KV is found

_MAX_HEADER_BYTES = 100_000_000  # as in safetensors


@dataclass(frozen=True)
class Manifest:
    """What has no checksum here is taken as it is."""

    bundle: Path
    files: Mapping[str, Any] = field(default_factory=dict)  # of the weights, only the header
    tensors: Mapping[str, Any] = field(default_factory=dict)
    lacks_images: bool = False  # which its checkpoint could read

    @classmethod
    def read(cls, bundle: Path) -> Self:
        path = bundle / MANIFEST_FILE
        match read_json(path) if path.exists() else {"format_version": FORMAT_VERSION}:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise HloserveError(
                    f"{bundle} has format version {version}, but this hloserve reads up to "
                    f"{FORMAT_VERSION}; upgrade hloserve"
                )
            case {"format_version": int(version), **rest} if version >= 1:
                match rest.get("checksums", {"files": {}, "tensors": {}}):
                    case {"files": dict(files), "tensors": dict(tensors)}:
                        return cls(bundle, files, tensors, bool(rest.get("lacks_images")))
        raise HloserveError(f'{path} must be JSON such as {{"format_version": {FORMAT_VERSION}}}')

    def has_changed(self, name: str) -> bool:
        path = self.bundle / name
        return name in self.files and path.is_file() and file_checksum(path) != self.files[name]

    def check_file(self, name: str) -> None:
        if self.has_changed(name):
            raise self._damage(name, "it")

    def check_tensor(self, name: str, data: memoryview) -> None:
        if Checksum(data).hexdigest() != self.tensors[name]:
            raise self._damage(WEIGHTS_FILE, name)

    def _damage(self, name: str, part: str) -> HloserveError:
        mark_damaged(self.bundle)
        return HloserveError(
            f"{self.bundle / name} is damaged: {part} does not match its checksum; copy or export "
            f'the bundle again, or remove "checksums" from {MANIFEST_FILE} if you meant the change'
        )


def write_manifest(bundle: Path, tensors: Mapping[str, str], lacks_images: bool) -> None:
    """Covers the files that `bundle` now holds. `tensors` has the checksum of each weight."""
    files = {path.name: file_checksum(path) for path in sorted(bundle.iterdir())}
    fields = {"format_version": FORMAT_VERSION, "checksums": {"files": files, "tensors": tensors}}
    fields |= {"lacks_images": True} if lacks_images else {}
    (bundle / MANIFEST_FILE).write_text(json.dumps(fields, indent=1) + "\n")


def file_checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if path.name != WEIGHTS_FILE:
                return hashlib.file_digest(file, Checksum).hexdigest()
            size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            return Checksum(file.read(size)).hexdigest()
    except OSError as error:
        raise HloserveError(f"cannot read {path}: {error.strerror}") from error
