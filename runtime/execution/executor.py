"""Runs one compiled shape of the step through PJRT, donating the KV buffers."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Result, Role
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import Parameter, TensorType
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import CompiledStep
from hloserve.runtime.execution.step_inputs import StepInputs


class Executor:
    def __init__(
        self,
        step: CompiledStep,
        weights: Mapping[str, jax.Array],
        pools: Sequence[jax.Array],
        devices: pjrt.Devices,
        block_size: int,
    ) -> None:
        found = scan(step.signature)  # again, since the passes may have changed any parameter
        self._executable, self._devices, self._pools = step.executable, devices, found.kv_caches
        self._outputs, self._roles = found.outputs, found.roles
        self._pool_outputs = [p.aliased_output or 0 for p in found.kv_caches]
        self.inputs = StepInputs(
            {role: p.type.shape for role, p in found.roles.items()}, block_size, found.cache_kinds
        )

        given = {p: weights[p.name or ""] for p in found.weights}
        given |= zip(found.kv_caches, pools, strict=True)
        given |= {found.roles[role]: array for role, array in self._upload().items()}
        for parameter, array in given.items():
            _check_type(parameter, array)
        self._arguments = [given[parameter] for parameter in step.signature.parameters]
        # One CPU device reads the host's arrays where they lie, so a step uploads nothing.
        self._shares_inputs = len(devices.all) == 1 and all(
            given[found.roles[role]].unsafe_buffer_pointer() == array.ctypes.data
            for role, array in self.inputs.arrays.items()
        )

    def run(
        self, rows: Sequence[BatchRow], drawn: jax.Array | None, pools: list[jax.Array]
    ) -> tuple[list[jax.Array], dict[Result, jax.Array]]:
        """Returns the pools' successors and the outputs."""
        self.inputs.fill(rows)
        arguments = self._arguments
        if not self._shares_inputs:
            for role, array in self._upload(copy=True).items():
                arguments[self._roles[role].index] = array
        for parameter, pool in zip(self._pools, pools, strict=True):
            arguments[parameter.index] = pool
        if drawn is not None:
            arguments = arguments.copy()
            arguments[self._roles[Role.INPUT_IDS].index] = self.feed(drawn)
        outputs = pjrt.execute(self._executable, arguments)
        named = {name: outputs[index][0] for name, index in self._outputs.items()}
        if self._shares_inputs:  # the next fill must not change what this step reads
            next(iter(named.values())).block_until_ready()
            return [outputs[index][0] for index in self._pool_outputs], named
        parts = zip(self._pool_outputs, self._pools, strict=True)
        return [self._devices.join(outputs[index], p.shard_axis) for index, p in parts], named

    def feed(self, drawn: jax.Array) -> jax.Array:
        """The uploaded input ids, with each `~i` replaced by `drawn[i]`."""
        ids = self._arguments[self._roles[Role.INPUT_IDS].index]
        return _substitute(ids, jax.device_put(drawn, ids.sharding))

    def _upload(self, copy: bool = False) -> dict[Role, jax.Array]:
        arrays = {
            role: np.array(array, copy=copy)
            for role, array in self.inputs.arrays.items()
            if role is not Role.INPUT_EMBEDS or self.inputs.has_embeds
        }
        return jax.device_put(arrays, self._devices.sharding())


@jax.jit
def _substitute(ids: jax.Array, drawn: jax.Array) -> jax.Array:
    return jnp.where(ids < 0, jnp.maximum(drawn[~ids], 0), ids)  # a failed draw is negative


def _check_type(parameter: Parameter, array: jax.Array) -> None:
    actual = TensorType(TensorType.of(array).dtype, array.sharding.shard_shape(array.shape))
    if actual != parameter.type:
        raise HloserveError(f"{parameter} was given {actual}; PJRT would read it as the wrong type")
