"""Finds a program's calibrated weights, or makes them.

All samples go through the program as one step, which waits at each int4 matmul. Its matrix is
fitted to the inputs that it is about to get, and is replaced before the step goes on. So only one
matrix's statistics are ever held, and nothing here knows what a layer is.
"""

import functools
import logging
import math
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np

from hloserve.common.cache import model_of
from hloserve.common.checked_files import cached_files
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.manifest import Manifest
from hloserve.hlo_tools.options import NUM_SAMPLES, SessionOptions
from hloserve.hlo_tools.passes.pipeline import Fetch
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.scan import scan
from hloserve.kernels.cpu import fitting
from hloserve.kernels.cpu.library import Codec, best_library
from hloserve.kernels.cpu.passes import recipes
from hloserve.kernels.cpu.passes.recipes import Matrix
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.calibration.progress import Progress
from hloserve.runtime.execution.calibration.store import KIND, FittedMatrix, FittedWeights
from hloserve.runtime.execution.calibration.subject import NotApplicable, Subject
from hloserve.runtime.execution.calibration.writing import write_samples
from hloserve.runtime.execution.compiler import digest
from hloserve.runtime.execution.weights import file_identity

# The result stays good under other kernels and passes, so only this number makes it anew.
METHOD_VERSION = 1
PIECES = 32  # about as many are saved along the way
MIN_PIECE_BYTES = 4 << 20

logger = logging.getLogger(__name__)


def cached_weights(program: Program, options: SessionOptions) -> FittedWeights | None:
    if not options.calibrates:
        return None
    fitted = FittedWeights(_key(program, options))
    return fitted if fitted.is_whole else None


def fitted_weights(program: Program, options: SessionOptions) -> FittedWeights | None:
    """None if the weights are to be rounded, or are not `int4`. `options` are resolved."""
    if not options.calibrates:
        return None
    try:
        return _calibrate(program, options)
    except NotApplicable as reason:
        if options.calibration is not None:
            raise HloserveError(
                f"calibration does not apply, since {reason}; give --calibration=none"
            ) from None
        logger.warning("int4 is rounded without calibration, since %s", reason)
        return None
    finally:
        pjrt.release_host_memory()


def _calibrate(program: Program, options: SessionOptions) -> FittedWeights:
    if options.calibration_file:
        raise HloserveError("a Session takes calibration as tuples of token ids; LLM reads a file")
    if options.tensor_parallel_size > 1:
        raise NotApplicable(
            "tensor_parallel_size splits the weights (an export can calibrate them)"
        )
    if not isinstance(options.calibration, tuple) and not scan(program.signature).kv_caches:
        raise NotApplicable(
            "an encoder cannot write its own text (--calibration=FILE gives it one)"
        )
    fitted = FittedWeights(key := _key(program, options))
    if not fitted.is_whole:
        subject = Subject(program, options)
        subject.check_memory()
        _Run(subject, options, fitted, key).finish()
    return fitted


def _key(program: Program, options: SessionOptions) -> str:
    """It reads no weight, since a draft asks for it at every start."""
    assert program.weights is not None
    checksums = sorted(Manifest.read(program.path.parent).tensors.items())
    weights = program.weights.known_digest or checksums or file_identity(program.weights.path)
    return digest(METHOD_VERSION, program.digest, weights, options.calibration or "self")


class _Run:
    def __init__(
        self, subject: Subject, options: SessionOptions, fitted: FittedWeights, key: str
    ) -> None:
        self._subject, self._fitted, self._key = subject, fitted, key
        self._label, self._library = model_of(subject.program.path.parent), best_library()
        given = options.calibration if isinstance(options.calibration, tuple) else ()
        self._given = [sample[: subject.sample_tokens] for sample in given[:NUM_SAMPLES]]
        if given and 0 < (size := subject.config.vocab_size) <= max(map(max, given)):
            raise HloserveError(f"calibration has a token id past the model's last, {size - 1}")
        self._num_weights = sum(math.prod(recipes.shape_of(m, 1)) for m in subject.matrices)
        self._tokens = sum(map(len, self._given)) or NUM_SAMPLES * subject.sample_tokens
        writing = 0 if given else self._tokens * subject.flops_per_token
        self._fitting_done = sum(
            self._fitting_flops(m) for m in subject.matrices if self._is_fitted(m)
        )
        total = sum(self._fitting_flops(m) + self._step_flops(m) for m in subject.matrices)
        self._progress = Progress(writing + total)

    def finish(self) -> None:
        logger.warning(
            "Calibrating int4, which can take minutes; later starts reuse the result, or resume. "
            "--calibration=none skips it"
        )
        size_bytes = max(self._num_weights // 2 // PIECES, MIN_PIECE_BYTES)
        with self._progress, closing(self._fit(self._given or self._own_samples())) as matrices:
            while not self._fitted.is_whole:
                self._fitted.add_piece(matrices, size_bytes, self._label)

    def _own_samples(self) -> list[list[int]]:
        subject, progress = self._subject, self._progress

        def write() -> list[np.ndarray]:
            self._load()
            return [write_samples(subject, lambda n: progress.advance(n * subject.flops_per_token))]

        (data,) = cached_files(KIND, digest(self._key, "samples"), self._label, write)
        progress.skip(self._tokens * subject.flops_per_token - progress.done)
        return data.view(np.int32).reshape(NUM_SAMPLES, -1).tolist()

    def _load(self) -> None:
        if not self._subject.is_loaded:
            self._subject.load()
            self._progress.restart_clock()

    def _fit(self, samples: Sequence[Sequence[int]]) -> Generator[FittedMatrix]:
        """Yields the matrices that the cache lacks. One that no token reaches stays rounded."""
        self._load()
        self._progress.skip(self._fitting_done)
        subject, fetch = self._subject, functools.lru_cache(3)(self._subject.weights.__getitem__)
        packed, entries = subject.packed, subject.layout.entries_by_offset(subject.packed)
        rows = [subject.row(place, sample) for place, sample in enumerate(samples)]
        rows.sort(key=lambda row: len(row.token_ids) > 1)  # a step has its decodes first
        with closing(fitting.watch(self._library, packed, lambda: subject.run(rows))) as matmuls:
            for matmul in matmuls:
                entry = entries.pop(matmul.offset, {})  # a matrix that is used again is done
                if entry.get("codec") != Codec.INT4:
                    continue
                saved = [r for part in entry["parts"] if (r := self._fitted.rows(part)) is not None]
                is_new = len(saved) < len(entry["parts"])
                parts = self._fit_parts(entry, matmul, fetch) if is_new else saved
                subject.layout.write_fitted(entry, parts, packed[matmul.offset :])
                self._progress.advance(
                    self._step_flops(entry) + is_new * self._fitting_flops(entry)
                )
                if is_new:
                    yield entry, parts

    def _fit_parts(self, entry: Matrix, matmul: fitting.Matmul, fetch: Fetch) -> list[np.ndarray]:
        x = matmul.inputs(recipes.shape_of(entry, 1)[1])
        fitter = fitting.Fitter(self._library, x, self._subject.threads)
        return [fitter.fit(recipes.make_part(part, fetch)) for part in entry["parts"]]

    def _is_fitted(self, matrix: Matrix) -> bool:
        return all(part in self._fitted for part in matrix["parts"])

    def _step_flops(self, matrix: Matrix) -> float:
        """Of f32, that would take as long. Only some rows reach an expert."""
        share = math.prod(recipes.shape_of(matrix, 1)) / self._num_weights
        return share * self._tokens * self._subject.flops_per_token / 2

    def _fitting_flops(self, matrix: Matrix) -> float:
        outputs, inputs = recipes.shape_of(matrix, 1)
        return fitting.flops(self._step_flops(matrix) / (outputs * inputs), outputs, inputs)
