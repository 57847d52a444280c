"""Measures the most that this machine's memory and arithmetic can do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from hloserve.common.machine import available_memory_bytes, usable_cores
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.memory import huge_page_bytes


@dataclass(frozen=True)
class Peaks:
    bytes_per_s: float  # reading memory
    flops_per_s: float  # f32 multiply-adds


def measure_peaks(threads: int | None = None) -> Peaks:
    """Runs bare loops for about a second, and reports the best that each reached."""

    def best_rate(run: Callable[[int], int]) -> float:
        rates = []
        for trial in range(12):
            start = time.perf_counter()
            rates.append(run(trial) / (time.perf_counter() - start))
        return max(rates)

    library, count = best_library(), threads or usable_cores()
    memory = huge_page_bytes(min(1 << 30, available_memory_bytes() // 2))
    memory.fill(1)
    return Peaks(
        best_rate(
            lambda trial: library.call("read_bytes", memory, len(memory), 1 + trial % 4, count)
        ),
        best_rate(lambda _: library.call("do_flops", 10_000_000, count)),
    )
