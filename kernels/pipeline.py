"""Which passes run, in which order, for a platform and the user's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.adapters import add_adapters
from hloserve.hlo_tools.passes.kv_bits import store_kv_as_bits
from hloserve.hlo_tools.passes.pipeline import Outcome, Pass, Rewritten
from hloserve.hlo_tools.passes.shard import shard
from hloserve.hlo_tools.passes.specialize import specialize_shapes
from hloserve.hlo_tools.rows.checks import refuse_mixing
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator.lower import lower_for_accelerator
from hloserve.kernels.cpu.library import Library, best_library
from hloserve.kernels.cpu.passes import fuse
from hloserve.kernels.cpu.passes.forms import compress_weights, quantize_weights, split_head
from hloserve.kernels.cpu.passes.lower import lower_to_kernels
from hloserve.kernels.cpu.passes.pack import pack_weights
from hloserve.kernels.cpu.passes.recipes import FittedRows
from hloserve.kernels.cpu.passes.recognize import recognize_ops
from hloserve.kernels.cpu.passes.rows import compile_rows
from hloserve.kernels.cpu.passes.select import select_early

KERNEL_PASS = "lower_to_kernels"  # turning it off also turns off the passes that follow it
_REQUIRED = ("specialize_shapes", "refuse_mixing", "shard", "quantize_weights", "pack_weights")


@dataclass(frozen=True)
class Verdict:
    """What the passes achieved, as far as a user cares."""

    same_bits: bool  # also means that padding costs nothing
    has_attention_kernel: bool
    flops_per_token: int  # in the matmul kernels
    warnings: Sequence[str]


def judge(rewritten: Rewritten) -> Verdict:
    outcomes = rewritten.outcomes
    lowered, rows = outcomes.get(KERNEL_PASS, Outcome()), rewritten.rows
    warnings = [
        f"{count} marked ops run as plain XLA: {why}" for why, count in lowered.left.items()
    ]
    if KERNEL_PASS not in outcomes:
        warnings.append(f"{KERNEL_PASS} is disabled, so every op runs on its slow reference")
    elif rows and rows.plain_ops:
        warnings.append(
            "some ops run on the whole padded batch, which is slower, and their results can vary "
            "with the batch in their last bits; `hloserve inspect` lists them"
        )
    return Verdict(
        same_bits=rows is not None and not rows.plain_ops,
        has_attention_kernel=any(op.pool is not None for op in lowered.kernels)
        and not lowered.left,
        flops_per_token=sum(outcome.flops_per_token for outcome in outcomes.values()),
        warnings=warnings,
    )


def build_pipeline(
    options: SessionOptions,
    types: Sequence[TensorType],
    library: Library | None = None,
    fitted: FittedRows | None = None,
) -> list[Pass]:
    """`options` has its platform and threads resolved; `types` are the static parameter types."""
    passes = [Pass("specialize_shapes", partial(specialize_shapes, types=types))]
    passes.append(Pass("refuse_mixing", refuse_mixing))
    if options.tensor_parallel_size > 1:
        passes.append(Pass("shard", partial(shard, count=options.tensor_parallel_size)))
    if options.lora_modules:
        add = partial(
            add_adapters, adapters=options.lora_modules, count=options.tensor_parallel_size
        )
        passes.append(Pass("add_adapters", add))
    if options.platform == "cpu":
        passes += _cpu_passes(options, library or best_library(), fitted)
    else:
        passes.append(
            Pass(KERNEL_PASS, partial(lower_for_accelerator, platform=str(options.platform)))
        )

    optional = [step.name for step in passes if step.name not in (*_REQUIRED, "add_adapters")]
    if unknown := [name for name in options.disable_passes if name not in optional]:
        raise HloserveError(
            f"disable_passes names {unknown[0]!r}; choose from {', '.join(optional)}"
        )
    if KERNEL_PASS in options.disable_passes:
        if options.quantization:
            raise HloserveError(f"quantization needs the kernels; do not disable {KERNEL_PASS}")
        del passes[[step.name for step in passes].index(KERNEL_PASS) :]
    return [step for step in passes if step.name not in options.disable_passes]


def _cpu_passes(options: SessionOptions, library: Library, fitted: FittedRows | None) -> list[Pass]:
    rewrites = [store_kv_as_bits, lower_to_kernels, recognize_ops]
    rewrites += [fuse.fuse_gating, fuse.fuse_rotary, fuse.fuse_qkv, fuse.fold_activations]
    rewrites += [fuse.fold_slices, fuse.fold_norms, fuse.fold_residuals, select_early]
    passes = [Pass(rewrite.__name__, rewrite) for rewrite in rewrites]
    passes.append(Pass("compress_weights", compress_weights))
    if options.quantization:
        passes.append(
            Pass("quantize_weights", partial(quantize_weights, quantization=options.quantization))
        )
    assert options.threads is not None
    return [
        *passes,
        Pass("split_head", split_head),
        Pass("compile_rows", partial(compile_rows, library=library)),
        Pass(
            "pack_weights",
            partial(pack_weights, library=library, threads=options.threads, fitted=fitted),
        ),
    ]
