"""The model that is being calibrated: rounded at first, with room for every sample in one step."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from hloserve.common import machine
from hloserve.hlo_tools.contract import CacheKind
from hloserve.hlo_tools.options import NUM_SAMPLES, SAMPLE_TOKENS, SessionOptions
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.hlo_tools.weight_sizes import describe_bytes
from hloserve.kernels.cpu.fitting import MAX_SPAN
from hloserve.kernels.cpu.library import Codec
from hloserve.kernels.cpu.passes import recipes
from hloserve.kernels.cpu.passes.pack import PACKED_WEIGHTS, Layout
from hloserve.kernels.pipeline import judge
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.steps import Steps


class NotApplicable(Exception):
    """Says why a program cannot be calibrated."""


class Subject:
    """Of the user's options it takes none that could change the result."""

    def __init__(self, program: Program, given: SessionOptions) -> None:
        assert program.weights is not None and given.threads is not None
        self.program, self.weights, self.threads = program, program.weights, given.threads
        found, longest = scan(program.signature), program.signature.max_model_len
        if found.sizes or any(p.type.dims[0] is not None for p in found.kv_caches):
            raise NotApplicable("the program fixes the sizes of its step or its pool")
        self.sample_tokens = min(SAMPLE_TOKENS, longest or SAMPLE_TOKENS)
        options = SessionOptions(
            max_model_len=self.sample_tokens,
            max_num_seqs=NUM_SAMPLES,
            max_num_batched_tokens=NUM_SAMPLES * self.sample_tokens,
            block_size=given.block_size,
            slice_byte_size=given.slice_byte_size,
            platform="cpu",
            quantization="int4",
            threads=given.threads,
            disable_passes=("select_early",),  # or the last layer would see one row a sample
        )
        config = SessionConfig.from_program(program, options)
        self._pages = config.max_blocks_per_seq
        sizes = {
            kind: NUM_SAMPLES * (1 if kind is CacheKind.STATE else self._pages)
            for kind in config.pool_sizes
        }
        self.config = replace(config, pool_sizes=sizes)
        self._compiler = Compiler(program, options, self.config)
        rewritten = self._compiler.rewrite()
        if not (verdict := judge(rewritten)).same_bits:
            raise NotApplicable("some ops run on the whole batch; `hloserve inspect` lists them")
        layout = rewritten.outcomes["pack_weights"].weights[PACKED_WEIGHTS]
        assert isinstance(layout, Layout)
        self.layout, self.flops_per_token = layout, verdict.flops_per_token
        self.matrices = [entry for entry in layout.entries if entry.get("codec") == Codec.INT4]
        if not self.matrices:
            raise NotApplicable("no matrix of the program is held in 4 bits")
        self._pools: list[jax.Array] = []
        self._steps: Steps | None = None

    def check_memory(self) -> None:
        shapes = [recipes.shape_of(matrix, 1) for matrix in self.matrices]
        tokens = self.config.max_num_batched_tokens
        # The step's own activations, a copy of one matrix's inputs, its statistics, and itself.
        floats = max(tokens * 2 * sum(s) + s[1] * MAX_SPAN + math.prod(s) for s in shapes)
        needed = self.layout.capacity + self.config.pool_bytes + 4 * floats
        if needed > (free := machine.available_memory_bytes()):
            raise NotApplicable(
                f"it needs {describe_bytes(needed)} of memory, and {describe_bytes(free)} is free"
            )

    @property
    def is_loaded(self) -> bool:
        return self._steps is not None

    def load(self) -> None:
        """The steps read `packed` where it lies. It is not worth a place in the cache."""
        self.packed = self._compiler.rewrite().weight(self.weights.__getitem__, PACKED_WEIGHTS, 0)
        self._steps = steps = Steps(self._compiler, pjrt.Devices("cpu", 1))
        steps.load(packed=self.packed)
        assert steps.weights[PACKED_WEIGHTS].unsafe_buffer_pointer() == self.packed.ctypes.data
        self._pools = steps.allocate_pools()
        steps.bind(self._pools)

    def row(self, place: int, token_ids: Sequence[int], start: int = 0) -> BatchRow:
        """For the sample at a `place` in the pool."""
        blocks = range(place * self._pages, (place + 1) * self._pages)
        return BatchRow(token_ids, start, blocks, 1)

    def run(self, rows: Sequence[BatchRow]) -> np.ndarray:
        assert self._steps is not None
        self._pools, outputs = self._steps.smallest_for(rows).run(rows, None, self._pools)
        return np.asarray(outputs[self.config.result])
