"""Settles the choices that depend on the machine: platform, threads, pool size and step shapes."""

import logging
from dataclasses import replace

from hloserve.common import machine
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CacheKind, Role
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import run_pipeline
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig, StepShape
from hloserve.hlo_tools.signature import Signature
from hloserve.hlo_tools.step_sizes import CPU_STEP
from hloserve.hlo_tools.weight_sizes import describe_bytes, weight_bytes
from hloserve.kernels.pipeline import build_pipeline
from hloserve.runtime.execution import pjrt

WORKING_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30, "tpu": 2 << 30}  # activations and logits
_SMALL_STEP = 32  # tokens; few enough that the allocator reuses its logits, not faults them in

logger = logging.getLogger(__name__)


def resolve_options(options: SessionOptions) -> SessionOptions:
    platform = options.platform or pjrt.best_platform()
    if platform == "cpu":
        return replace(
            options, platform=platform, threads=options.threads or machine.usable_cores()
        )
    for name in ("quantization", "threads"):
        if getattr(options, name) is not None:
            raise HloserveError(
                f"{name} exists only on the CPU, but platform is {platform}; leave it out"
            )
    return replace(options, platform=platform)


def kv_budget_bytes(
    program: Program, options: SessionOptions, devices: pjrt.Devices | None
) -> int | None:
    """The memory left for the pool once the weights are loaded, or None if it cannot be known."""
    found = scan(program.signature)
    if found.violations or not found.kv_caches:
        return None
    if options.platform != "cpu":
        return None if devices is None else _device_budget(program, options, devices)
    weights = weight_bytes(found.weights, options.quantization) + _adapter_bytes(options)
    working = WORKING_BYTES["cpu"] * options.tensor_parallel_size
    return machine.available_memory_bytes() - weights - working


def _adapter_bytes(options: SessionOptions) -> int:
    terms = (term for adapter in options.lora_modules for term in adapter.terms.values())
    return sum(side.nbytes for term in terms for side in term)


def _device_budget(program: Program, options: SessionOptions, devices: pjrt.Devices) -> int | None:
    """In the program's own bytes. A device may hold a part of a cache, all of it, or more."""
    found, free = scan(program.signature), devices.free_bytes()
    if free is None:
        sizes = (options.num_blocks, options.kv_cache_batch_size, options.kv_cache_memory_bytes)
        if not any(sizes) and any(p.type.dims[0] is None for p in found.kv_caches):
            raise HloserveError(
                f"the {options.platform} device does not say how much of its memory is free; size "
                "the KV pool with --kv_cache_memory_bytes or --num_blocks"
            )
        return None
    free, count = free - WORKING_BYTES[str(options.platform)], options.tensor_parallel_size
    budget = count * free - weight_bytes(found.weights, None) - _adapter_bytes(options)
    if options.platform == "cuda" and count == 1:  # nothing is split, or laid out anew
        return budget
    config = SessionConfig.from_program(program, options, budget)
    types = config.parameter_types(program.signature, largest_step(config))
    held = scan(run_pipeline(program.bytecode, build_pipeline(options, types)).signature)
    free -= weight_bytes(held.weights, None)
    blocks = [
        (kind, p.type.size_bytes // config.pool_sizes[kind])
        for kind, p in zip(held.cache_kinds, held.kv_caches, strict=True)
    ]
    for _ in range(8):  # the mix of kinds follows the budget
        if (used := sum(config.pool_sizes[kind] * size for kind, size in blocks)) <= free:
            break
        budget = config.pool_bytes * free // used
        config = SessionConfig.from_program(program, options, budget)
    return budget


def largest_step(config: SessionConfig) -> StepShape:
    return StepShape(config.max_num_batched_tokens, config.max_num_seqs, config.max_num_logits)


def smaller_steps(config: SessionConfig, skips_padding: bool) -> list[StepShape]:
    """The other shapes worth compiling. A prefill worker has none that only decodes would use."""
    if Role.IMAGE_PLACES in config.role_indices:  # compiled for each size as it comes
        return []
    if skips_padding:
        sizes = [] if config.role == "prefill" else [_SMALL_STEP]
        sizes += [] if config.cache_kinds else [CPU_STEP["T"]]  # an encoder's largest is seldom met
    else:
        sizes = [] if config.role == "prefill" else [1, 4, 16]
        sizes += [1 << power for power in range(6, config.max_num_batched_tokens.bit_length())]
    return [
        StepShape(size, min(size, config.max_num_seqs), min(size, config.max_num_logits))
        for size in sizes
        if size < config.max_num_batched_tokens
    ]


def log_pool(config: SessionConfig, options: SessionOptions, signature: Signature) -> None:
    parts = (
        f"{count:,} states"
        if kind is CacheKind.STATE
        else f"{count * config.block_size:,} tokens{' in windows' * (kind is CacheKind.WINDOWED)}"
        for kind, count in config.pool_sizes.items()
    )
    size = describe_bytes(config.pool_bytes)
    logger.info(
        "the KV pool holds %s, in %s (--kv_cache_memory_bytes=%d)",
        " and ".join(parts),
        size,
        config.pool_bytes,
    )
    length, longest = config.max_model_len, signature.max_model_len
    if options.max_model_len or length == longest:
        return
    if length == signature.default_model_len:
        logger.info(
            "max_model_len is %s; a longer one switches to the model's long-context form",
            f"{length:,}",
        )
    elif length == config.pool_tokens:
        logger.warning("max_model_len is %s, since no more fits in the KV pool", f"{length:,}")
