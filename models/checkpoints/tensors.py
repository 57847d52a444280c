"""Moves tensors between safetensors files a piece at a time, so memory does not follow size."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import safetensors

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import refuse_lfs_pointer
from hloserve.hlo_tools.bundle import read_header

ALIGNMENT = 64  # at which a mapped tensor becomes a device buffer with no copy
PIECE_BYTES = 4 << 20
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
DTYPES = FLOAT_DTYPES | {"I32": "int32"}


class Tensor(Protocol):
    @property
    def dtype(self) -> str: ...  # as safetensors names it

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size_bytes(self) -> int: ...

    def pieces(self) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Span:
    path: Path
    start: int
    size_bytes: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose bytes are these spans of files, joined."""

    dtype: str
    shape: tuple[int, ...]
    spans: tuple[Span, ...]

    @property
    def size_bytes(self) -> int:
        return sum(span.size_bytes for span in self.spans)

    def pieces(self) -> Iterator[bytes]:
        for span in self.spans:
            with span.path.open("rb") as file:
                file.seek(span.start)
                for done in range(0, span.size_bytes, PIECE_BYTES):
                    size = min(PIECE_BYTES, span.size_bytes - done)
                    if len(piece := file.read(size)) < size:
                        raise HloserveError(f"{span.path} shrank while being read; try again")
                    yield piece


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors without reading them."""
    try:
        refuse_lfs_pointer(path)
        header, base = read_header(path)
    except safetensors.SafetensorError as error:
        raise HloserveError(
            f"{path} is truncated or damaged ({error}); delete it and download it again"
        ) from error
    except OSError as error:
        raise HloserveError(f"cannot read {path}: {error.strerror or error}") from error
    tensors = {}
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        span = Span(path, base + start, end - start)
        tensors[name] = StoredTensor(fields["dtype"], tuple(fields["shape"]), (span,))
    return tensors


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    advance: Callable[[int], None],
    inspect: Callable[[str, bytes], None] = lambda name, piece: None,
) -> None:
    """Writes a safetensors file, showing each piece to `inspect`, and its size to `advance`."""
    # The format allows no gaps, so tensors whose sizes would spoil the alignment go last.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].size_bytes, ALIGNMENT))
    header, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        offsets = [offset, offset := offset + tensor.size_bytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in tensors[name].pieces():
                inspect(name, piece)
                advance(file.write(piece))
