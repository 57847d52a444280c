"""Host memory that costs nothing until it is written, and then comes in huge pages."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.cpu.library import best_library


def huge_page_bytes(size: int) -> np.ndarray:
    """Anonymous zeros, since a mapped file gets no huge pages."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel may be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def allocation_program(types: Sequence[TensorType]) -> bytes:
    """A program that returns such zeros as buffers that XLA owns, so that they can be donated."""
    results = ", ".join(f"tensor<{'x'.join(map(str, t.shape))}x{t.dtype}>" for t in types)
    values = ", ".join(f"%0#{index}" for index in range(len(types)))
    return f"""func.func public @main() -> ({results}) {{
      %0:{len(types)} = stablehlo.custom_call @{best_library().target("allocate")}()
        {{api_version = 4 : i32}} : () -> ({results})
      return {values} : {results}
    }}""".encode()
