"""A bundle made ready to run: compiled, with its weights and its KV pool on the devices."""

import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Self

import jax
import jax.numpy as jnp

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.hlo_tools.signature import DTYPES, Parameter
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.memory import allocation_program
from hloserve.runtime.execution import pjrt, sizing
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler, digest
from hloserve.runtime.execution.executor import Executor
from hloserve.runtime.execution.weights import load_weights, weights_digest
from hloserve.runtime.kv.buffers import BufferSpec, DeviceBufferRef
from hloserve.runtime.kv.manager import KVCacheManager

logger = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        bundle: str | os.PathLike[str],
        options: SessionOptions | None = None,
        reserved_bytes: int = 0,
    ) -> None:
        """The pool leaves `reserved_bytes` free on each device, as for a draft model."""
        program = load_program(bundle)
        if program.weights is None:
            raise HloserveError(
                f"{bundle} is a bare program; give the folder that also holds its weights"
            )
        self.options = options = sizing.resolve_options(options or SessionOptions())
        self.platform = options.platform or "cpu"
        devices = pjrt.Devices(self.platform, options.tensor_parallel_size)
        budget = sizing.kv_budget_bytes(program, options, devices)
        if budget is not None:
            budget -= reserved_bytes * len(devices.all)
        self.config = config = SessionConfig.from_program(program, options, budget)

        compiler = Compiler(program, options, config)
        compiled = compiler.compile(devices)
        found = scan(compiled.steps[-1].signature)
        weights, self.weight_bytes = load_weights(found.weights, program.weights, compiler, devices)
        pools = _allocate_pools(found.kv_caches, devices)
        self._executors = [
            Executor(step, weights, pools, devices, config.block_size) for step in compiled.steps
        ]
        self.kv_cache = KVCacheManager(
            [DeviceBufferRef(pool) for pool in pools], BufferSpec(options.slice_byte_size)
        )
        self.same_bits = compiled.verdict.same_bits
        self.flops_per_token = compiled.verdict.flops_per_token
        self._device = devices.all[0]  # which holds the logits
        self._identity = compiler.kv_key, program.weights

        for warning in compiled.verdict.warnings:
            logger.warning("%s", warning)
        pool_tokens = config.num_blocks * config.block_size
        logger.info("the KV pool holds %s tokens", f"{pool_tokens:,}")
        if (
            not options.max_model_len
            and config.max_model_len == pool_tokens
            and config.max_model_len != program.signature.max_model_len
        ):
            logger.warning(
                "max_model_len is %s, since no more fits in the KV pool", f"{pool_tokens:,}"
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for sessions, on any host, whose KV blocks can stand for each other."""
        kv_key, weights = self._identity
        return digest(kv_key, weights_digest(weights))

    def run(self, rows: Sequence[BatchRow], drawn: jax.Array | None = None) -> jax.Array:
        """Computes one step. Returns f32 logits, in row order and followed by padding.

        No row may read a block that another row of the step writes. The token id `~i` stands for
        `drawn[i]`, which stays on the device and need not be ready.
        """
        tokens = logits = 0
        for row in rows:
            self._check(row, 0 if drawn is None else -len(drawn))
            tokens, logits = tokens + len(row.token_ids), logits + row.num_logits
        if not self._executors:
            raise HloserveError("the session is closed; make a new one")
        executor = next(
            (e for e in self._executors if e.inputs.holds(tokens, len(rows), logits)), None
        )
        if executor is None or not rows:
            c = self.config
            raise HloserveError(
                f"a step has {tokens} tokens, {len(rows)} rows and {logits} logits; it needs a "
                f"row, and takes at most {c.max_num_batched_tokens}, {c.max_num_seqs} and "
                f"{c.max_num_logits}"
            )
        result = self.kv_cache.step(functools.partial(executor.run, rows, drawn))
        return result if result.dtype == jnp.float32 else result.astype(jnp.float32)

    def blank_logits(self) -> Iterator[jax.Array]:
        """Zeros in each shape that `run` returns, and in the same place."""
        for count in sorted({executor.inputs.num_logits for executor in self._executors}):
            yield jnp.zeros((count, self.config.vocab_size), jnp.float32, device=self._device)

    def compile_feeding(self) -> None:
        """Compiles what `run` needs for a `drawn` of `max_num_logits` ids."""
        drawn = jnp.zeros(self.config.max_num_logits, jnp.int32, device=self._device)
        for executor in self._executors:
            executor.feed(drawn)

    def profile(self) -> AbstractContextManager[dict[str, float]]:
        """Gives a dictionary that holds the seconds spent in each kernel once the block ends."""
        if self.platform != "cpu":
            raise HloserveError(
                f"profile exists only on the CPU; on {self.platform}, use jax.profiler"
            )
        return best_library().profile()

    def close(self) -> None:
        """Frees the weights and the pool."""
        self.kv_cache.close()
        self._executors = []
        pjrt.release_host_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        pages = math.ceil((row.start_position + count) / c.block_size)
        if (
            len(row.block_ids) < pages
            or min(row.block_ids) < 0
            or max(row.block_ids) >= c.num_blocks
        ):
            raise HloserveError(
                f"block_ids must be {pages} or more ids from 0 to {c.num_blocks - 1}"
            )


def _allocate_pools(parameters: Sequence[Parameter], devices: pjrt.Devices) -> list[jax.Array]:
    """Zeroed pools. On the CPU they take no memory until they are written."""
    if devices.platform == "cpu":
        program = allocation_program([p.type for p in parameters])
        parts = pjrt.execute(devices.compile(program), [])
    else:
        parts = [
            [jnp.zeros(p.type.shape, DTYPES[p.type.dtype], device=device) for device in devices.all]
            for p in parameters
        ]
    return [devices.join(part, p.shard_axis) for part, p in zip(parts, parameters, strict=True)]
