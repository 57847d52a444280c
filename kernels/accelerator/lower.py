"""Lowers marked ops for a GPU or TPU: to Pallas kernels, and plain matmuls to XLA in 16 bits."""

import importlib
import importlib.util
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.entry import marked_calls, private_pools, read_signature, write_parameters
from hloserve.hlo_tools.mlir import Operation, Value, ir
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.passes.shard import as_row_wise
from hloserve.hlo_tools.rows.analysis import RowAnalysis
from hloserve.hlo_tools.rows.states import Rows
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels.accelerator import attention, convolution, delta, experts, matmuls

_PLAIN: dict[Op, Callable[..., Any]] = {  # XLA compiles these
    Op.CAUSAL_CONVOLUTION: convolution.causal_convolution,
    Op.LINEAR: matmuls.linear,
    Op.HEAD_LINEAR: matmuls.head_linear,
}
# Each op's body, and the name of the platform's kernel that it takes first.
_KERNELS: dict[Op, tuple[Callable[..., Any], str]] = {
    Op.PAGED_ATTENTION: (attention.paged_attention, "attend"),
    Op.LATENT_ATTENTION: (attention.latent_attention, "attend"),
    Op.SELF_ATTENTION: (attention.self_attention, "attend"),
    Op.GATED_DELTA: (delta.gated_delta, "walk"),
    Op.EXPERTS: (experts.experts, "grouped_matmul"),
    Op.ROUTED_EXPERTS: (experts.routed_experts, "grouped_matmul"),
}
_MATMULS, _EXPERTS = (Op.LINEAR, Op.HEAD_LINEAR), (Op.EXPERTS, Op.ROUTED_EXPERTS)
_FOLDERS = {"cuda": "gpu", "tpu": "tpu"}  # also JAX's names for the platforms
_STAND_INS = {"cuda": ("NVIDIA H100", None), "tpu": ("TPU v5 lite", 1)}  # kind and cores


def kernel_for(mark: Mark, platform: str, interpret: Any = False) -> Callable[..., Any]:
    """The op as a JAX function. The experts' also takes, first, the ends of the real rows."""
    if mark.op in _PLAIN:
        body = _PLAIN[mark.op]
    else:
        body, name = _KERNELS[mark.op]
        kernels = importlib.import_module(f"{__package__}.{_FOLDERS[platform]}")
        body = partial(body, partial(getattr(kernels, name), interpret=interpret))
        if mark.op is Op.SELF_ATTENTION:
            body = partial(body, pool_type=kernels.pool_type)
    own = int(mark.op in _EXPERTS)  # where the op's own operands start
    return lambda *given: body(*given[:own], *mark.values(given[own:]), **mark.attributes)


def _lowering_device(platform: str) -> AbstractContextManager[object]:
    """Pallas asks what it lowers for, and `inspect` must work on a machine with no device."""
    if jax.default_backend() == _FOLDERS[platform]:
        return nullcontext()
    device = jax.sharding.AbstractDevice(*_STAND_INS[platform], platform=_FOLDERS[platform])
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower_for_accelerator(module: mlir.Module, platform: str, interpret: bool = False) -> Outcome:
    """With `interpret`, the result runs that platform's kernels on the CPU."""
    lowering = _Lowering(module, platform, interpret)
    with _lowering_device(platform):
        for op, mark in marked_calls(module):
            if reason := lowering.obstacle(op, mark):
                lowering.outcome.left[f"{mark.op}: {reason}"] += 1
            elif mark.op in _PLAIN or mark.op in _KERNELS:  # XLA fuses the small ops well
                lowering.replace(op, mark)
    write_parameters(module, tuple(lowering.parameters))
    return lowering.outcome


class _Lowering:
    def __init__(self, module: mlir.Module, platform: str, interpret: bool) -> None:
        self.outcome, self.parameters = Outcome(), list(read_signature(module).parameters)
        self._platform, self._interpret = platform, interpret
        self._functions = mlir.Functions(module, "cpu" if interpret else platform)
        self._private, self._ends = private_pools(module), _token_ends(module)
        self._results = mlir.function(module).type.results

    def obstacle(self, op: Operation, mark: Mark) -> str | None:
        if mark.op is Op.RECURRENT:
            return "its tokens go one at a time through a loop, which is slow for long prompts"
        if self._platform == "tpu" and mark.op.pool and op.results[1] not in self._private:
            return "other ops use its pool"
        if mark.op not in _KERNELS:
            return None
        if self._platform == "cuda":
            if importlib.util.find_spec("jax.experimental.pallas.triton"):
                return None
            return f"jax {jax.__version__} has no Triton back end; install the `cuda` extra"
        from hloserve.kernels.accelerator.tpu import attention as tpu_attention
        from hloserve.kernels.accelerator.tpu import delta, experts

        names = (form.name for form in mark.op.operands)
        types = dict(zip(names, map(mlir.type_of, op.operands), strict=False))
        if mark.op in _EXPERTS:
            return experts.obstacle([types[name] for name in ("gate", "up", "down")])
        if mark.op is Op.GATED_DELTA:
            return delta.obstacle(_tpu_pool(op, mark))
        if mark.op is Op.SELF_ATTENTION:
            requests = types["query_start_loc"].shape[0] - 1
            return tpu_attention.obstacle(*attention.scratch_types(types["k"].shape, requests))
        return tpu_attention.obstacle(mlir.type_of(op.results[1]), types["block_tables"])

    def replace(self, op: Operation, mark: Mark) -> None:
        operands = list(op.operands)
        with ir.InsertionPoint(op):
            if mark.op in _EXPERTS:
                ends = self._ends.get(op.result)
                rows = mlir.type_of(op.result).shape[0]
                operands.insert(0, mlir.constant([rows]) if ends is None else ends)
            elif mark.op.pool and self._platform == "tpu":
                self._lay_out_for_tpu(operands[mark.op.pool], _tpu_pool(op, mark), mark)
            elif mark.op in _MATMULS and op.result.type not in self._results:
                outputs, inputs = math.prod(op.result.type.shape[1:]), operands[0].type.shape[-1]
                self.outcome.flops_per_token += 2 * outputs * inputs
            run = kernel_for(mark, self._platform, self._interpret)
            call = self._functions.call(f"{self._platform}.{mark.op}", run, operands)
        mlir.replace(op, call.results)
        self.outcome.changes[f"{mark.op} kernels"] += 1
        self.outcome.kernels.add(mark.op)
        if mark.formats:
            why = "its weights are stored quantised, and XLA widens them in every step"
            self.outcome.left[f"{mark.op}: {why}"] += 1

    def _lay_out_for_tpu(self, pool: Value, type: TensorType, mark: Mark) -> None:
        from hloserve.kernels.accelerator.tpu.attention import HEAD_AXIS

        if mlir.producer(pool) is not None:  # an earlier layer shares it
            return
        pool.set_type(mlir.to_ir(type))
        index = ir.BlockArgument(pool).arg_number
        if self.parameters[index].shard_axis is not None and not mark.op.has_state:
            self.parameters[index] = replace(self.parameters[index], shard_axis=HEAD_AXIS)
        self.outcome.changes["KV buffers laid out for the TPU"] += 1


def _tpu_pool(op: Operation, mark: Mark) -> TensorType:
    """With long rows, since XLA stores others in an order that a kernel would need copied."""
    from hloserve.kernels.accelerator.tpu import attention, delta

    contract = mlir.type_of(op.results[1])
    if mark.op is Op.CAUSAL_CONVOLUTION:
        return replace(contract, dims=(contract.shape[0], math.prod(contract.shape[1:])))
    if mark.op is Op.GATED_DELTA:
        return delta.pool_type(contract, key_heads=op.operands[1].type.shape[1])
    return attention.pool_type(contract)


def _token_ends(module: mlir.Module) -> dict[Value, Value]:
    """`query_start_loc`, by the result of each call of experts that has one row a token."""
    results = [op.result for op, mark in marked_calls(module) if mark.op in _EXPERTS]
    found = scan(read_signature(module))
    if not results or found.violations:
        return {}
    analysis = RowAnalysis(module, found, as_row_wise)
    return {
        result: analysis.roles[Role.QUERY_START_LOC]
        for result in results
        if analysis.states[result] == Rows(Role.INPUT_IDS, result.type.shape[0])
    }
