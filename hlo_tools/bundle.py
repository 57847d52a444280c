"""The files of a bundle, checked before anything reads them."""

import json
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors

from hloserve.common.cache import is_entry
from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import BORROWED_FILE, IMAGE_LAYOUT_FILE, PROGRAM_FILES
from hloserve.hlo_tools.finite import FiniteCheck
from hloserve.hlo_tools.manifest import Manifest
from hloserve.hlo_tools.signature import DTYPES, TensorType

if TYPE_CHECKING:
    from hloserve.hlo_tools.image_layout import ImageLayout

_SAFETENSORS_DTYPES = {"BOOL": "i1", "F8_E4M3": "f8E4M3FN", "F8_E5M2": "f8E5M2"}


def find_program(bundle: Path) -> tuple[Path, Manifest]:
    """Checks the folder's links, its format version and its program's checksum."""
    root = bundle.resolve()
    if root.parent.name == "snapshots":  # the Hugging Face cache links to its repository's blobs
        root = root.parent.parent
    for path in bundle.iterdir():
        if not path.resolve().is_relative_to(root):
            raise HloserveError(f"{path} links to a file outside the bundle; copy the file in")
    manifest = Manifest.read(bundle)
    found = [name for name in PROGRAM_FILES if (bundle / name).is_file()]
    if len(found) != 1:
        raise HloserveError(
            f"{bundle} holds {' and '.join(found) or 'no program'}, but a bundle has exactly one "
            f"of {', '.join(PROGRAM_FILES)}; `hloserve export` makes a bundle from a checkpoint"
        )
    manifest.check_file(found[0])
    return bundle / found[0], manifest


def read_image_layout(bundle: Path) -> ImageLayout | None:
    if not (bundle / IMAGE_LAYOUT_FILE).exists():
        return None
    from hloserve.hlo_tools.image_layout import ImageLayout  # a model for text needs no pydantic

    return ImageLayout.read(bundle / IMAGE_LAYOUT_FILE)


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's entries by name, and where their `data_offsets` count from."""
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        # The library has now checked the header, but does not tell where tensors lie.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def _read_borrowed(manifest: Manifest) -> dict[str, Any]:
    """Only the cache's own bundles may point at files outside their folder."""
    if BORROWED_FILE not in manifest.files:
        return {}
    if not is_entry(manifest.bundle):
        raise HloserveError(
            f"{manifest.bundle} was copied from the cache, where a bundle leaves its weights in "
            "its checkpoint; `hloserve export` makes one that stands alone"
        )
    manifest.check_file(BORROWED_FILE)
    borrowed = read_json(manifest.bundle / BORROWED_FILE)
    if unchecked := borrowed["tensors"].keys() - manifest.tensors.keys():
        raise HloserveError(f"{manifest.bundle} borrows {min(unchecked)} without a checksum")
    return borrowed


def _mapped(path: str | Path, start: int, size: int) -> np.ndarray:
    skip = start % mmap.ALLOCATIONGRANULARITY
    try:
        with Path(path).open("rb") as file:
            data = mmap.mmap(
                file.fileno(), size + skip, access=mmap.ACCESS_READ, offset=start - skip
            )
    except (OSError, ValueError) as error:
        raise HloserveError(f"cannot read weights from {path} ({error}); put it back") from error
    return np.frombuffer(data, np.uint8, offset=skip)


class WeightsFile(Mapping[str, np.ndarray]):
    """A safetensors file. Each tensor is mapped on its own, so it leaves memory once dropped.

    A tensor is checked when it is first fetched, so a start that needs none reads none.
    """

    def __init__(self, path: Path, manifest: Manifest, program: bytes) -> None:
        """`program` is the bytecode that takes these weights."""
        self.path, self._manifest = path, manifest
        self._finite = FiniteCheck(lambda: mlir.parse(program))
        self._checked: set[str] = set()
        try:
            self._header, self._base = read_header(path)
        except FileNotFoundError as error:
            raise HloserveError(f"{path} is missing; a bundle keeps its weights there") from error
        except (safetensors.SafetensorError, OSError) as error:
            raise HloserveError(
                f"{path} is truncated or damaged ({error}); copy or export it again"
            ) from error
        manifest.check_file(path.name)
        borrowed = _read_borrowed(manifest)
        self._header |= borrowed.get("tensors", {})
        self.known_digest = bytes.fromhex(borrowed.get("digest", ""))

    def type(self, name: str) -> TensorType:
        dtype, shape = self._header[name]["dtype"], self._header[name]["shape"]
        return TensorType(
            _SAFETENSORS_DTYPES.get(dtype, dtype.lower().replace("u", "ui")), tuple(shape)
        )

    def __getitem__(self, name: str) -> np.ndarray:
        type = self.type(name)
        if 0 in type.shape:
            return np.empty(type.shape, DTYPES[type.dtype])
        entry = self._header[name]
        if "data_offsets" in entry:
            start, end = entry["data_offsets"]
            data = _mapped(self.path, self._base + start, end - start)
        else:
            spans = [_mapped(*span) for span in entry["spans"]]
            data = spans[0] if len(spans) == 1 else np.concatenate(spans)
        values = data.view(DTYPES[type.dtype])
        if name not in self._checked:
            if name in self._manifest.tensors:  # the export found it finite
                self._manifest.check_tensor(name, values.view(np.uint8).data)
            else:
                self._finite.check(name, values, self.path)
            self._checked.add(name)
        return values.reshape(type.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)
