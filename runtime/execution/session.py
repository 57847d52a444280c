"""A bundle made ready to run: compiled, with its weights and its KV pool on the devices."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.cache import Holder
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.bundle import read_image_layout
from hloserve.hlo_tools.contract import (
    DRAFT_FILE,
    ENCODING_FILE,
    VISION_FILE,
    CacheKind,
    Result,
    Role,
)
from hloserve.hlo_tools.formats import DRAFT_FROM_BITS
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.hlo_tools.weight_sizes import weight_bytes
from hloserve.kernels.cpu.library import KernelTime, best_library
from hloserve.runtime.execution import pjrt, sizing
from hloserve.runtime.execution.batch import TABLE_ROLES, BatchRow
from hloserve.runtime.execution.calibration.calibrate import cached_weights, fitted_weights
from hloserve.runtime.execution.compiler import Compiler, digest
from hloserve.runtime.execution.steps import Steps
from hloserve.runtime.execution.vision_session import VisionSession, tower_bytes
from hloserve.runtime.execution.weights import are_packed, weights_digest
from hloserve.runtime.kv.buffers import BufferSpec, DeviceBufferRef
from hloserve.runtime.kv.manager import KVCacheManager
from hloserve.runtime.requests.tiles import Tile

COPY_ROWS = 16  # the most tokens in a step of the 4-bit copy

logger = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        bundle: str | os.PathLike[str],
        options: SessionOptions | None = None,
        reserved_bytes: int = 0,
        draft: bool = False,
    ) -> None:
        """The pool leaves `reserved_bytes` free on each device, as for a draft model.

        With `draft`, it runs the bundle's prediction head.
        """
        program = load_program(bundle, DRAFT_FILE if draft else None)
        if program.weights is None:
            raise HloserveError(
                f"{bundle} is a bare program; give the folder that also holds its weights"
            )
        self.options = options = sizing.resolve_options(options or SessionOptions())
        self.platform = options.platform or "cpu"
        devices = pjrt.Devices(self.platform, options.tensor_parallel_size)
        budget = sizing.kv_budget_bytes(program, options, devices)
        self.image_layout = None if draft else read_image_layout(program.path.parent)
        reserved_bytes += tower_bytes(program) if self.image_layout else 0
        if budget is not None:
            budget -= reserved_bytes * len(devices.all)
        self.config = config = SessionConfig.from_program(program, options, budget)
        if config.result is not Result.LOGITS:
            raise HloserveError(
                f"{bundle} gives a text's {config.result}, and no logits; use a model that "
                f"generates, or serve this one with an {ENCODING_FILE} in its folder"
            )
        if self.image_layout and {Role.INPUT_EMBEDS, Role.EMBEDS_MASK} - {*config.role_indices}:
            raise HloserveError(f"{bundle} reads images, so it needs input_embeds and embeds_mask")

        compiler = Compiler(program, options, config, fitted_weights(program, options))
        self._steps = steps = Steps(compiler, devices)
        self.weight_bytes, found = steps.load(), steps.found
        steps.bind(pools := steps.allocate_pools())
        self.kv_cache = KVCacheManager(
            [DeviceBufferRef(pool) for pool in pools],
            BufferSpec(options.slice_byte_size),
            groups=[list(CacheKind).index(kind) for kind in found.cache_kinds],
        )
        self.same_bits = steps.verdict.same_bits
        self.flops_per_token = steps.verdict.flops_per_token
        self._device = devices.all[0]  # which holds the logits
        self._kv_key, self._weights = compiler.kv_key, program.weights
        self._program, self._devices = program, devices
        self.bundle = program.path.parent
        self.has_head = Result.HIDDEN in found.outputs and (self.bundle / DRAFT_FILE).is_file()
        self.hidden: jax.Array | None = None  # the last step's, if the program has that output
        self._copy: Steps | None = None
        self.loaded_copy_bytes: int | None = None
        self._vision: VisionSession | None = None  # from the first image on

        for warning in steps.verdict.warnings:
            logger.warning("%s", warning)
        if not draft:
            sizing.log_pool(config, options, program.signature)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for sessions, on any host, whose KV blocks can stand for each other."""
        tower = [(self.bundle / VISION_FILE).read_bytes()] if self.image_layout else []
        return digest(self._kv_key, weights_digest(self._weights), *tower)

    @property
    def copy_obstacle(self) -> str | None:
        """Why a 4-bit copy of the weights cannot draft for this session."""
        if self.options.quantization == "int4":
            return "the weights already have 4 bits"
        if (bits := self._program.signature.stored_bits) and bits < DRAFT_FROM_BITS:
            return f"the weights already have {bits} bits"
        if not (self.same_bits and self.flops_per_token):
            return "a 4-bit copy needs one CPU device, matmul kernels and `same_bits`"
        return None

    @property
    def copy_bytes(self) -> int:
        return weight_bytes(scan(self._program.signature).weights, "int4")

    def load_copy(
        self, pause: Callable[[], None] = lambda: None, on_miss: Callable[[], None] = lambda: None
    ) -> None:
        """Adds the 4-bit copy, while steps go on.

        `on_miss` is called first if the cache lacks it, and `pause` between pieces of making it.
        """
        if self._copy:
            return
        compiler = self._copy_compiler()
        if not are_packed(self._weights, compiler):
            on_miss()
        steps = Steps(compiler, self._devices)
        size_bytes = steps.load(pause)

        def bind(pools: list[jax.Array]) -> tuple[list[jax.Array], None]:
            steps.bind(pools)
            return pools, None

        self.kv_cache.step(bind)
        self._copy, self.loaded_copy_bytes = steps, size_bytes

    def run(
        self, rows: Sequence[BatchRow], drawn: jax.Array | None = None, on_copy: bool = False
    ) -> jax.Array:
        """Computes one step. Returns f32 logits, in row order and followed by padding.

        No row may read a block that another row of the step writes. The token id `~i` stands for
        `drawn[i]`, which stays on the device and need not be ready.
        """
        for row in rows:
            self._check(row, 0 if drawn is None else -len(drawn))
        steps = self._copy if on_copy else self._steps
        if steps is None:
            raise HloserveError("the session has no 4-bit copy; call load_copy first")
        executor = steps.smallest_for(rows)
        outputs = self.kv_cache.step(functools.partial(executor.run, rows, drawn))
        result, self.hidden = outputs[Result.LOGITS], outputs.get(Result.HIDDEN)
        return result if result.dtype == jnp.float32 else result.astype(jnp.float32)

    def encode(self, tile: Tile) -> np.ndarray:
        """A tile's features. One thread may call this while another runs steps."""

        def run() -> np.ndarray:
            if self._vision is None:
                embeds = scan(self._program.signature).roles[Role.INPUT_EMBEDS]
                self._vision = VisionSession(self.bundle, self.options, embeds.type.dims[1] or 0)
            return self._vision.run(tile)

        with Holder() as holder:  # which makes a damaged entry of the cache anew
            return holder.load(run)

    def blank_logits(self) -> Iterator[jax.Array]:
        """Zeros in each shape that `run` returns, and in the same place."""
        for count in sorted({executor.inputs.num_logits for executor in self._steps.executors}):
            yield jnp.zeros((count, self.config.vocab_size), jnp.float32, device=self._device)

    def compile_feeding(self) -> None:
        """Compiles what `run` needs for a `drawn` of `max_num_logits` ids."""
        drawn = jnp.zeros(self.config.max_num_logits, jnp.int32, device=self._device)
        for executor in self._steps.executors:
            executor.feed(drawn)

    def profile(self) -> AbstractContextManager[dict[str, KernelTime]]:
        """Gives a dictionary that holds each kernel's time once the block ends."""
        if self.platform != "cpu":
            raise HloserveError(
                f"profile exists only on the CPU; on {self.platform}, use jax.profiler"
            )
        return best_library().profile()

    def close(self) -> None:
        """Frees the weights and the pool."""
        self.kv_cache.close()
        self._steps.close()
        self._copy = self._vision = None
        pjrt.release_host_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _copy_compiler(self) -> Compiler:
        sizes = dict.fromkeys(
            ("max_num_batched_tokens", "max_num_seqs", "max_num_logits"), COPY_ROWS
        )
        options = replace(self.options, quantization="int4")
        config = replace(self.config, **sizes)  # type: ignore[arg-type]
        return Compiler(self._program, options, config, cached_weights(self._program, options))

    def _check(self, row: BatchRow, lowest_id: int) -> None:
        """A step that fails has consumed the pool, so a bad row must be caught before it."""
        c, count = self.config, len(row.token_ids)
        if not count or min(row.token_ids) < lowest_id or max(row.token_ids) >= c.vocab_size:
            raise HloserveError(f"token_ids must be one or more ids from 0 to {c.vocab_size - 1}")
        if (
            not 0 <= row.start_position <= c.max_model_len - count
            or not 0 <= row.num_logits <= count
        ):
            raise HloserveError(
                f"a row of {count} tokens has start_position {row.start_position} and num_logits "
                f"{row.num_logits}; it must end within max_model_len, {c.max_model_len:,}"
            )
        if not 0 <= row.adapter_id <= len(self.options.lora_modules):
            raise HloserveError(f"adapter_id is {row.adapter_id}, which lora_modules lacks")
        pages = math.ceil((row.start_position + count) / c.block_size)
        for kind, size in c.pool_sizes.items():
            if kind is CacheKind.STATE:
                slots = [row.state_read or 0, *(row.state_writes or {}).values()]
                is_lost = row.start_position and row.state_read is None
                if is_lost or min(slots) < 0 or max(slots) >= size:
                    raise HloserveError(
                        f"state_read and state_writes must be slots from 0 to {size - 1}"
                    )
            elif (
                len(ids := row.table(TABLE_ROLES[kind])) < pages or min(ids) < 0 or max(ids) >= size
            ):
                raise HloserveError(f"block_ids must be {pages} or more ids from 0 to {size - 1}")
