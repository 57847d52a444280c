"""The parameters and results of an entry computation, whichever format it came in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

DTYPES: Mapping[str, np.dtype] = {
    "i1": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32)},
}
FLOATS = ("bf16", "f16", "f32")


@dataclass(frozen=True)
class TensorType:
    dtype: str  # as MLIR names it
    dims: tuple[int | None, ...]  # None is fixed at load

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join('?' if n is None else str(n) for n in self.dims)}]"

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(n for n in self.dims if n is not None)
        assert shape == self.dims, f"{self} is not static"
        return shape

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @classmethod
    def of(cls, array: Any) -> TensorType:
        name = next((name for name, dtype in DTYPES.items() if dtype == array.dtype), None)
        return cls(name or str(array.dtype), tuple(array.shape))


@dataclass(frozen=True)
class Parameter:
    index: int
    name: str | None
    type: TensorType
    aliased_output: int | None = None
    shard_axis: int | None = None  # `type` is one device's part, cut along this axis

    def __str__(self) -> str:
        return f"parameter {self.index} ({self.name or 'unnamed'}: {self.type})"


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    results: tuple[TensorType, ...]
    max_model_len: int | None = None
    default_model_len: int | None = None  # with a longer context, it computes another function
    window: int | None = None  # the most positions that are read from a windowed buffer
    outputs: str | None = None  # the names of those that alias nothing, with spaces between
    stored_bits: int | None = None  # of most codes, if weights are stored quantised

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Signature:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

        def read(tensor: Mapping[str, Any]) -> TensorType:
            return TensorType(tensor["dtype"], tuple(tensor["dims"]))

        parameters = (Parameter(**p | {"type": read(p["type"])}) for p in fields["parameters"])
        types = {"parameters": tuple(parameters), "results": tuple(map(read, fields["results"]))}
        return cls(**{**fields, **types})
