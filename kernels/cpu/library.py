"""Loads the build of the C++ kernels that suits this processor."""

import ctypes
import enum
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.ops import Op

BUILDS = ("baseline", "avx2", "avx512")


class Codec(enum.IntEnum):
    """As in native/weights.h."""

    VECTOR = 0
    F32 = 1
    F16 = 2
    BF16 = 3
    LOSSLESS = 4
    INT8 = 5
    INT4 = 6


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
        for kernel in (*Op, "allocate", "uninitialized"):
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
    def profile(self) -> Iterator[dict[str, float]]:
        """Gives a dictionary that holds the seconds spent in each kernel once the block ends."""
        seconds: dict[str, float] = {}
        report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_double)
        self._native.hloserve_start_profile()
        try:
            yield seconds
        finally:
            self._native.hloserve_stop_profile(
                report(lambda label, total: seconds.__setitem__(label.decode(), total))
            )


@functools.cache  # XLA refuses a target that is registered twice
def load_library(build: str) -> Library:
    return Library(build)


def supported_builds() -> tuple[str, ...]:
    """The builds that this processor can run, with the fastest last."""
    return BUILDS[: load_library("baseline").call("best_build") + 1]


def best_library() -> Library:
    return load_library(supported_builds()[-1])
