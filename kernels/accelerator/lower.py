"""Lowers marked ops for a GPU or TPU: attention to a Pallas kernel, matmuls to XLA in 16 bits."""

import importlib.util
import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import (
    marked_calls,
    private_pools,
    read_signature,
    write_parameters,
)
from hloserve.hlo_tools.mlir import Operation, ir
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.reference_attention import saturate


def lower_for_accelerator(module: mlir.Module, platform: str) -> Outcome:
    """With `platform` "cpu", the GPU's kernels run in Pallas's interpreter."""
    lowering = _Lowering(module, platform)
    for op, mark in marked_calls(module):
        match mark.op:
            case Op.LINEAR:
                lowering.linear(op, mark)
            case Op.PAGED_ATTENTION if platform == "tpu":
                lowering.tpu_attention(op, mark)
            case Op.PAGED_ATTENTION:
                lowering.gpu_attention(op, mark)
            # XLA fuses the remaining small ops well.
            case Op.EXPERTS | Op.ROUTED_EXPERTS | Op.LATENT_ATTENTION | Op.GATED_DELTA:
                lowering.outcome.left[f"{mark.op}: only the CPU has a kernel for it"] += 1
    write_parameters(module, tuple(lowering.parameters))
    return lowering.outcome


class _Lowering:
    def __init__(self, module: mlir.Module, platform: str) -> None:
        self.outcome, self.parameters = Outcome(), list(read_signature(module).parameters)
        self._platform, self._functions = platform, mlir.Functions(module, platform)
        self._private = private_pools(module)
        self._results = mlir.function(module).type.results

    def linear(self, op: Operation, mark: Mark) -> None:
        if op.result.type not in self._results:
            self.outcome.flops_per_token += 2 * math.prod(op.operands[1].type.shape)
        self._replace(op, mark, _linear)

    def gpu_attention(self, op: Operation, mark: Mark) -> None:
        if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
            reason = f"jax {jax.__version__} has no Triton back end; install the `cuda` extra"
            self.outcome.left[f"{mark.op}: {reason}"] += 1
            return
        from hloserve.kernels.accelerator.gpu_attention import paged_attention

        self._replace(op, mark, partial(paged_attention, interpret=self._platform == "cpu"))

    def tpu_attention(self, op: Operation, mark: Mark) -> None:
        from hloserve.kernels.accelerator import tpu_attention as tpu

        pool = op.operands[3]
        is_first = mlir.producer(pool) is None  # of the layers that share it
        reason = tpu.obstacle(mlir.type_of(op.results[1]), has_sinks=len(op.operands) > 8)
        if reason := reason if op.results[1] in self._private else "other ops use its pool":
            self.outcome.left[f"{mark.op}: {reason}"] += 1
            return
        if is_first:
            pool.set_type(mlir.to_ir(tpu.pool_type(mlir.type_of(pool))))
            index = ir.BlockArgument(pool).arg_number
            if self.parameters[index].shard_axis is not None:
                self.parameters[index] = replace(self.parameters[index], shard_axis=tpu.HEAD_AXIS)
            self.outcome.changes["KV buffers laid out for the TPU"] += 1
        with tpu.lowering_device():
            self._replace(op, mark, tpu.paged_attention)

    def _replace(self, op: Operation, mark: Mark, run: Any) -> None:
        name, run = f"{self._platform}.{mark.op}", partial(run, **mark.attributes)
        with ir.InsertionPoint(op):
            mlir.replace(op, self._functions.call(name, run, list(op.operands)).results)
        self.outcome.changes[f"{mark.op} kernels"] += 1
        self.outcome.kernels.add(mark.op)


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.einsum(
        "tk,nk->tn",
        saturate(x, weight.dtype),
        weight,
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return product if bias is None else product + bias
