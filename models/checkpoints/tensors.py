"""Moves tensors between safetensors files a piece at a time, so memory does not follow size."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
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


@dataclass(frozen=True)
class RearrangedTensor:
    """What `view` makes of a tensor that lies in one piece. It reads through a mapping."""

    source: "StoredTensor | RearrangedTensor"
    view: Callable[[np.ndarray], np.ndarray]
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int

    @classmethod
    def of(
        cls, source: "FileTensor", view: Callable[[np.ndarray], np.ndarray]
    ) -> "RearrangedTensor":
        """Raises `ValueError` or `IndexError` if the view does not fit the tensor's shape."""
        shape = view(np.empty(source.shape, np.dtype([]))).shape  # whose items take no memory
        size_bytes = source.size_bytes * math.prod(shape) // max(math.prod(source.shape), 1)
        return cls(source, view, source.dtype, shape, size_bytes)

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.source.spans

    def pieces(self) -> Iterator[bytes]:
        items = self._mapped()
        rows = max(PIECE_BYTES * len(items) // max(items.nbytes, 1), 1)
        for start in range(0, len(items), rows):
            yield items[start : start + rows].tobytes()

    def _mapped(self) -> np.ndarray:
        if isinstance(self.source, RearrangedTensor):
            return self.view(self.source._mapped())
        (span,), shape = self.spans, self.source.shape
        item = f"u{span.size_bytes // math.prod(shape)}"
        return self.view(np.memmap(span.path, item, "r", span.start, shape))


FileTensor = StoredTensor | RearrangedTensor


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
