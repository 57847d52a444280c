"""The calls of native/fit.cc and native/watch.cc, which fit int4 weights to their inputs."""

import ctypes
import itertools
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from hloserve.hlo_tools.formats import format_named
from hloserve.kernels.cpu.library import Library

INT4 = format_named("int4")
# Few tokens show false correlations, and other texts have other ones. So each input is damped by
# its own energy, the more so the fewer tokens there are for an input, and by that of the average.
OWN_DAMPING, DAMPING_FOR_FEW, MEAN_DAMPING = 0.1, 1.5, 0.1
FEW_ROWS = 16  # with so few, as a rare expert may get, even the energies are mostly chance
# The levels at which a group's largest value is tried. Twice as many gain under 2%.
ENDS = np.concatenate([np.linspace(-27, -39, 20), np.linspace(24, 32, 12)]).astype(np.float32)
# An error is passed on within a span of at most this many inputs, so that time and memory grow as
# the weights do. Cutting a matrix in four costs it about 5% more error.
MAX_SPAN = 2048
SEARCH_FLOPS = 4000  # that take as long as trying them all for one weight

_WATCHER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
_watching = threading.Lock()  # the library has one watcher


class Fitter:
    """Rounds matrices so that their products with some inputs change the least."""

    def __init__(self, library: Library, x: np.ndarray, threads: int) -> None:
        """`x` has a row of f32 for each token, in whole groups. It is overwritten."""
        self._library, self._threads = library, threads
        # Each token counts the same, though the first of a text is often a hundred times as large.
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x))
        usable = np.isfinite(lengths) & (lengths > 0)
        x /= np.where(usable, lengths, 1)[:, None]
        x[~usable] = 0
        self._factors = [
            (span, self._factor(np.ascontiguousarray(x[:, span]))) for span in spans(x.shape[1])
        ]

    def fit(self, weights: np.ndarray) -> np.ndarray:
        """The matrix's rows in the format `int4`, with the padding that the inputs have."""
        return np.hstack([self._fit(weights[:, span], factor) for span, factor in self._factors])

    def _factor(self, x: np.ndarray) -> np.ndarray:
        (rows, depth), energies = x.shape, np.einsum("ij,ij->j", x, x)
        own = OWN_DAMPING + DAMPING_FOR_FEW * depth / rows
        mean = max(MEAN_DAMPING, own * FEW_ROWS / rows)
        damping = own * energies + mean * (energies.mean() or 1)
        factor = np.zeros((depth, depth), np.float32)
        self._library.call("factor", x, rows, depth, damping, self._threads, factor)
        return factor

    def _fit(self, weights: np.ndarray, factor: np.ndarray) -> np.ndarray:
        values = np.zeros((len(weights), len(factor)), np.float32)
        values[:, : weights.shape[1]] = weights
        rows = np.empty(INT4.stored_shape(values.shape), np.uint8)
        search = ENDS, len(ENDS), self._threads
        self._library.call("fit", values, *values.shape, factor, *search, rows)
        return rows


def spans(inputs: int) -> list[slice]:
    """Whole groups, shared out evenly."""
    groups, count = -(-inputs // INT4.block), -(-inputs // MAX_SPAN)
    ends = (groups * index // count * INT4.block for index in range(count + 1))
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def flops(rows: float, outputs: int, inputs: int) -> float:
    """About what fitting a matrix takes."""
    span = spans(inputs)[0].stop
    return ((rows + span / 3 + outputs) * span + SEARCH_FLOPS * outputs) * inputs


@dataclass(frozen=True)
class Matmul:
    """One that a step is about to do. It is valid until the step goes on."""

    library: Library
    address: int
    offset: int  # of its matrix, in the packed weights
    rows: int

    def inputs(self, width: int) -> np.ndarray:
        """Padded with zeros to whole groups."""
        x = np.zeros((self.rows, width + -width % INT4.block), np.float32)
        self.library.call("read_inputs", self.address, x, x.shape[1])
        return x


def watch(library: Library, packed: np.ndarray, step: Callable[[], object]) -> Generator[Matmul]:
    """Runs `step`, which waits before each matmul on `packed` until the next one is asked for.

    The step has its own thread, so that an error or a signal never has to pass through XLA.
    """
    waiting: queue.SimpleQueue[tuple[Matmul, threading.Event] | None] = queue.SimpleQueue()
    stopped = threading.Event()

    @_WATCHER
    def watcher(address: int, matrix: int, rows: int) -> bool:
        done = threading.Event()
        waiting.put((Matmul(library, address, matrix - packed.ctypes.data, rows), done))
        while not (done.wait(0.1) or stopped.is_set()):
            pass
        return done.is_set()

    with _watching:
        pointer = ctypes.cast(watcher, ctypes.c_void_p).value or 0
        try:
            with ThreadPoolExecutor(1, "hloserve-calibration") as pool:
                try:
                    library.call("watch", packed, len(packed), pointer)
                    future = pool.submit(step)
                    future.add_done_callback(lambda _: waiting.put(None))
                    for matmul, done in iter(waiting.get, None):
                        yield matmul
                        done.set()
                    future.result()
                finally:
                    stopped.set()
        finally:
            library.call("watch", 0, 0, 0)
