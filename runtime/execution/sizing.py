"""Settles the choices that depend on the machine: platform, threads, pool size and step shapes."""

from dataclasses import replace

from hloserve.common import machine
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import CPU_STEP, SessionConfig, StepShape, weight_bytes
from hloserve.runtime.execution import pjrt

WORKING_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30, "tpu": 2 << 30}  # activations and logits
_SMALL_STEP = 32  # tokens; few enough that the allocator reuses its logits, not faults them in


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
    if options.platform == "cpu":
        free = machine.available_memory_bytes()
    elif devices is None:
        return None
    else:
        statistics = [device.memory_stats() for device in devices.all]
        free = len(statistics) * min(s["bytes_limit"] - s["bytes_in_use"] for s in statistics)
    found = scan(program.signature)
    if found.violations:
        return None
    weights = weight_bytes(found.weights, options.quantization)
    terms = (term for adapter in options.lora_modules for term in adapter.terms.values())
    weights += sum(side.nbytes for term in terms for side in term)
    return free - weights - WORKING_BYTES[options.platform or "cpu"] * options.tensor_parallel_size


def largest_step(config: SessionConfig) -> StepShape:
    return StepShape(config.max_num_batched_tokens, config.max_num_seqs, config.max_num_logits)


def smaller_steps(config: SessionConfig, skips_padding: bool) -> list[StepShape]:
    """The other shapes worth compiling. A prefill worker has none that only decodes would use."""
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
