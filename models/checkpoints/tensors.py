"""Moves tensors between safetensors files a piece at a time, so memory does not follow size."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import refuse_lfs_pointer
from hloserve.hlo_tools.bundle import read_header
from hloserve.hlo_tools.formats import Format

ALIGNMENT = 64  # at which a mapped tensor becomes a device buffer with no copy
PIECE_BYTES = 4 << 20
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
DTYPES = FLOAT_DTYPES | {"I32": "int32"}
_ALL_DTYPES = DTYPES | {"U8": "uint8", "I8": "int8", "I64": "int64", "F8_E4M3": "uint8"}


class Tensor(Protocol):
    @property
    def dtype(self) -> str: ...  # as safetensors names it

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def format(self) -> Format | None: ...  # of its bytes, if it is quantised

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
    format: Format | None = None

    @property
    def size_bytes(self) -> int:
        return sum(span.size_bytes for span in self.spans)

    def pieces(self) -> Iterator[bytes]:
        most = PIECE_BYTES - PIECE_BYTES % (self.format.block_bytes if self.format else 1)
        for span in self.spans:
            with span.path.open("rb") as file:
                file.seek(span.start)
                for done in range(0, span.size_bytes, most):
                    size = min(most, span.size_bytes - done)
                    if len(piece := file.read(size)) < size:
                        raise HloserveError(f"{span.path} shrank while being read; try again")
                    yield piece


@dataclass(frozen=True)
class ComputedTensor:
    """A tensor that `compute` makes of others, in arrays that follow each other along axis 0."""

    dtype: str
    shape: tuple[int, ...]
    spans: tuple[Span, ...]  # of one that it is made from
    compute: Callable[[], Iterable[np.ndarray]]
    format: Format | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self).itemsize

    def pieces(self) -> Iterator[bytes]:
        for array in self.compute():
            rows = max(PIECE_BYTES * len(array) // max(array.nbytes, 1), 1)
            for start in range(0, len(array), rows):
                yield array[start : start + rows].tobytes()


FileTensor = StoredTensor | ComputedTensor


def numpy_dtype(tensor: Tensor) -> np.dtype:
    return np.dtype(_ALL_DTYPES[tensor.dtype])


def weight_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of its values, whatever holds them."""
    return tensor.format.shape_of(tensor.shape) if tensor.format else tensor.shape


def array_of(tensor: FileTensor) -> np.ndarray:
    """A mapping, if it lies in one piece."""
    if isinstance(tensor, StoredTensor) and len(tensor.spans) > 1:
        return np.frombuffer(b"".join(tensor.pieces()), numpy_dtype(tensor)).reshape(tensor.shape)
    if isinstance(tensor, ComputedTensor):
        first, *rest = tensor.compute()
        return (np.concatenate([first, *rest]) if rest else first).reshape(tensor.shape)
    (span,) = tensor.spans
    return np.asarray(np.memmap(span.path, numpy_dtype(tensor), "r", span.start, tensor.shape))


def values_of(tensor: FileTensor) -> np.ndarray:
    return tensor.format.widen(array_of(tensor)) if tensor.format else array_of(tensor)


def widened(
    tensor: FileTensor, convert: Callable[[np.ndarray], np.ndarray] = lambda values: values
) -> ComputedTensor:
    """Its values in f32, after a change that keeps their shape."""

    def compute() -> list[np.ndarray]:
        with np.errstate(all="ignore"):  # the export refuses what is not finite
            return [convert(values_of(tensor).astype(np.float32))]

    return ComputedTensor("F32", weight_shape(tensor), tensor.spans, compute)


def rearranged(tensor: FileTensor, view: Callable[[np.ndarray], np.ndarray]) -> ComputedTensor:
    """Raises `ValueError` or `IndexError` if the view does not fit the tensor's shape."""

    def result(*shape: int) -> tuple[int, ...]:
        return view(np.empty(shape, np.dtype([]))).shape  # whose items take no memory

    shape = result(*weight_shape(tensor))
    if tensor.format:
        with suppress(ValueError, IndexError):
            if result(*tensor.shape[:-1], 1) == (*shape[:-1], 1) and len(shape) > 1:
                shape = (*shape[:-1], tensor.shape[-1])
                rows = lambda: [view(array_of(tensor))]  # noqa: E731
                return ComputedTensor("U8", shape, tensor.spans, rows, tensor.format)
        tensor = widened(tensor)  # since the view would cut its blocks apart
    return ComputedTensor(tensor.dtype, shape, tensor.spans, lambda: [view(array_of(tensor))])


def stacked(parts: Sequence[FileTensor]) -> FileTensor:
    """They have one type and shape."""
    first, shape = parts[0], (len(parts), *parts[0].shape)
    if all(isinstance(part, StoredTensor) for part in parts):
        spans = tuple(span for part in parts for span in part.spans)
        return StoredTensor(first.dtype, shape, spans, first.format)
    return ComputedTensor(
        first.dtype, shape, first.spans, lambda: map(array_of, parts), first.format
    )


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


def file_layout(tensors: Mapping[str, Tensor]) -> tuple[bytes, list[str]]:
    """The header of a safetensors file of these, and the order in which they follow it."""
    # The format allows no gaps, so tensors whose sizes would spoil the alignment go last.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].size_bytes, ALIGNMENT))
    header, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        offsets = [offset, offset := offset + tensor.size_bytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, names
