"""A program's compiled shapes, with their weights on the devices."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import DTYPES
from hloserve.kernels.cpu.memory import allocation_program
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.executor import Executor
from hloserve.runtime.execution.weights import load_weights


class Steps:
    """Load the weights or share another's, then bind the pools, and then run."""

    def __init__(self, compiler: Compiler, devices: pjrt.Devices) -> None:
        self._compiler, self._devices, compiled = compiler, devices, compiler.compile(devices)
        self._steps, self.verdict = compiled.steps, compiled.verdict
        self.found = scan(compiled.steps[-1].signature)
        self.weights: Mapping[str, jax.Array] = {}
        self.executors: list[Executor] = []  # the smallest first

    def load(
        self, pause: Callable[[], None] = lambda: None, packed: np.ndarray | None = None
    ) -> int:
        """Returns how many bytes of the weights a step may read."""
        file = self._compiler.program.weights
        assert file is not None
        self.weights, size_bytes = load_weights(
            self.found.weights, file, self._compiler, self._devices, pause, packed
        )
        return size_bytes

    def allocate_pools(self) -> list[jax.Array]:
        """Zeroed pools. On the CPU they take no memory until they are written."""
        parameters, devices = self.found.kv_caches, self._devices
        if devices.platform == "cpu" and parameters:
            program = allocation_program([p.type for p in parameters])
            parts = pjrt.execute(devices.compile(program), [])
        else:
            parts = [
                [jnp.zeros(p.type.shape, DTYPES[p.type.dtype], device=each) for each in devices.all]
                for p in parameters
            ]
        return [devices.join(part, p.shard_axis) for part, p in zip(parts, parameters, strict=True)]

    def bind(self, pools: Sequence[jax.Array] = ()) -> None:
        block_size = self._compiler.config.block_size
        self.executors = [
            Executor(step, self.weights, pools, self._devices, block_size) for step in self._steps
        ]

    def smallest_for(self, rows: Sequence[BatchRow]) -> Executor:
        if not self.executors:
            raise HloserveError("the session is closed; make a new one")
        tokens = logits = 0
        for row in rows:
            tokens, logits = tokens + len(row.token_ids), logits + row.num_logits
        for executor in self.executors if rows else ():
            if executor.inputs.holds(tokens, len(rows), logits):
                return executor
        c = self._compiler.config
        raise HloserveError(
            f"a step has {tokens} tokens, {len(rows)} rows and {logits} logits; it needs a row, "
            f"and takes at most {c.max_num_batched_tokens}, {c.max_num_seqs} and {c.max_num_logits}"
        )

    def close(self) -> None:
        self.weights, self.executors, self._steps = {}, [], ()
