"""Loads the build of the C++ kernels that suits this processor."""

import ctypes
import enum
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.ops import Op

BUILDS = ("baseline", "avx2", "avxvnni", "avx512", "dotprod")


class Codec(enum.IntEnum):
    """As in native/weights.h."""

    VECTOR = 0
    F32 = 1
    F16 = 2
    BF16 = 3
    LOSSLESS = 4
    INT8 = 5
    INT4 = 6
    BITS2 = 7
    BITS3 = 8
    BITS4 = 9
    BITS5 = 10
    BITS6 = 11
    BITS8 = 12
    SMALL_LEVELS = 13
    LEVELS = 14
    FLOAT8 = 15


class KernelTime(NamedTuple):
    seconds: float
    shared_seconds: float  # of those, in loops that several threads ran
    fewest_tasks: int  # that a call offered in its largest loop


class Library:
    def __init__(self, build: str) -> None:
        spec = importlib.util.find_spec(f"{__package__}._{build}")
        if spec is None or spec.origin is None:
            raise HloserveError(
                "the CPU kernels are not built; run `pip install .` in the checkout"
            )
        self.build = build
        self.version = xxhash.xxh3_64_hexdigest(Path(spec.origin).read_bytes())
        self._native = ctypes.CDLL(spec.origin)
        self.lanes = self.call("lanes")
        for kernel in (*({*Op} - {Op.RECURRENT, Op.LOW_RANK}), "allocate", "uninitialized"):
            handler = jax.ffi.pycapsule(self._native[f"hloserve_{kernel}"])
            jax.ffi.register_ffi_target(self.target(kernel), handler, platform="cpu")

    def target(self, kernel: str) -> str:
        return f"hloserve_{self.build}_{kernel}"

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        """An exported function, with the given ctypes prototype."""
        return ctypes.CFUNCTYPE(result, *arguments)((f"hloserve_{name}", self._native))

    def call(self, name: str, *arguments: int | np.ndarray) -> int:
        """Calls an exported function, which takes only 64-bit integers and pointers."""
        values = (a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments)
        return self.function(name, ctypes.c_int64, *[ctypes.c_int64] * len(arguments))(*values)

    @contextmanager
    def profile(self) -> Iterator[dict[str, KernelTime]]:
        """Gives a dictionary that holds each kernel's time once the block ends."""
        times: dict[str, KernelTime] = {}

        @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_double, ctypes.c_double, ctypes.c_int64)
        def report(label: bytes, *fields: Any) -> None:
            times[label.decode()] = KernelTime(*fields)

        self._native.hloserve_start_profile()
        try:
            yield times
        finally:
            self._native.hloserve_stop_profile(report)


@functools.cache  # XLA refuses a target that is registered twice
def load_library(build: str) -> Library:
    return Library(build)


def supported_builds() -> tuple[str, ...]:
    """The builds that this processor can run, with the fastest last."""
    bits = load_library("baseline").call("supported_builds")
    return tuple(build for bit, build in enumerate(BUILDS) if bits >> bit & 1)


def best_library() -> Library:
    return load_library(supported_builds()[-1])
