"""Rewrites and compiles a program for each step shape, or finds the results in the cache."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jaxlib
import numpy as np

from hloserve import hlo_tools, kernels
from hloserve.common import machine
from hloserve.common.cache import model_of
from hloserve.common.checked_files import cached_files
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import Rewritten, run_pipeline
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.session_config import SessionConfig, StepShape
from hloserve.hlo_tools.signature import Signature, TensorType
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.passes.recipes import Part
from hloserve.kernels.pipeline import KERNEL_PASS, Verdict, build_pipeline, judge
from hloserve.runtime.execution import pjrt, sizing

KV_FORMAT_VERSION = 1  # of the bytes in a block; tests/formats holds blocks that must stay readable


@dataclass(frozen=True)
class CompiledStep:
    executable: pjrt.Executable
    signature: Signature  # after the passes


@dataclass(frozen=True)
class Compiled:
    steps: tuple[CompiledStep, ...]  # smallest first
    verdict: Verdict


class Fitted(Protocol):
    """Calibrated weights, and a hash of their values."""

    @property
    def digest(self) -> str: ...

    def rows(self, part: Part) -> np.ndarray | None: ...


class Compiler:
    def __init__(
        self,
        program: Program,
        options: SessionOptions,
        config: SessionConfig,
        fitted: Fitted | None = None,
    ) -> None:
        self.program, self.options, self.config, self._fitted = program, options, config, fitted
        self._rewritten: dict[tuple[TensorType, ...], Rewritten] = {}

    @functools.cached_property
    def kv_key(self) -> str:
        """With the weights, decides what a KV block means. Saved blocks are found by it."""
        o, has_kernels = self.options, KERNEL_PASS not in self.options.disable_passes
        choices = f"{o.platform} {o.tensor_parallel_size} {o.quantization} {has_kernels}"
        choices += " in rows" * (o.platform == "tpu")  # blocks saved in an earlier layout must miss
        choices += f" {self._fitted.digest}" if self._fitted else ""
        short = self.program.signature.default_model_len
        if short and self.config.max_blocks_per_seq > -(-short // self.config.block_size):
            choices += " long"
        return digest(KV_FORMAT_VERSION, self.program.digest, choices, self.config.block_size)

    @functools.cached_property
    def passes_key(self) -> str:
        """Changes with anything, but the step's shape, that could change what the passes make."""
        folders = (Path(package.__file__ or "").parent for package in (hlo_tools, kernels))
        sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
        sources += [adapter.digest for adapter in self.options.lora_modules]
        return digest(
            self.kv_key, *sources, best_library().version, sorted(self.options.disable_passes)
        )

    def rewrite(self, shape: StepShape | None = None, dump: Path | None = None) -> Rewritten:
        types = self._types(shape or sizing.largest_step(self.config))
        if types not in self._rewritten:
            fitted = self._fitted.rows if self._fitted else None
            passes = build_pipeline(self.options, types, fitted=fitted)
            self._rewritten[types] = run_pipeline(self.program.bytecode, passes, dump)
        return self._rewritten[types]

    def compile(self, devices: pjrt.Devices) -> Compiled:
        key = digest(
            self.passes_key,
            (jaxlib.__version__, machine.processor(), devices.description, self.options.threads),
            [(self._types(shape), self.config.role) for shape in self._shapes(skips_padding=False)],
        )
        label = model_of(self.program.path.parent)
        index, *executables = cached_files("programs", key, label, lambda: self._build(devices))
        fields = json.loads(bytes(index))
        steps = (
            CompiledStep(devices.deserialize(bytes(executable)), Signature.from_dict(signature))
            for executable, signature in zip(executables, fields["signatures"], strict=True)
        )
        return Compiled(tuple(steps), Verdict(**fields["verdict"]))

    def _types(self, shape: StepShape) -> tuple[TensorType, ...]:
        # An axis of one cannot be told from the axes beside it, so the rows would be lost.
        shape = dataclasses.replace(shape, tokens=max(shape.tokens, 2), logits=max(shape.logits, 2))
        return tuple(self.config.parameter_types(self.program.signature, shape))

    def _shapes(self, skips_padding: bool) -> Sequence[StepShape]:
        shapes = [
            *sizing.smaller_steps(self.config, skips_padding),
            sizing.largest_step(self.config),
        ]
        # Where the program fixes its sizes, shapes coincide.
        return list({self._types(shape): shape for shape in shapes}.values())

    def _build(self, devices: pjrt.Devices) -> list[bytes]:
        from hloserve.hlo_tools.in_place import pool_copies

        verdict = judge(self.rewrite())

        def build(rewritten: Rewritten) -> tuple[dict[str, Any], bytes, list[str]]:
            executable, signature = devices.compile(rewritten.bytecode), rewritten.signature
            found = pool_copies(pjrt.compiled_hlo(executable), signature)
            return dataclasses.asdict(signature), devices.serialize(executable), found

        shapes = self._shapes(verdict.same_bits)
        with ThreadPoolExecutor(machine.usable_cores()) as pool:
            # The largest is already rewritten, so it compiles while the others are.
            jobs = {shape: pool.submit(build, self.rewrite(shape)) for shape in reversed(shapes)}
        signatures, executables, found = zip(*(jobs[s].result() for s in shapes), strict=True)
        copies = [copy for each in found for copy in each]
        if copies and verdict.has_attention_kernel:
            raise HloserveError(
                f"the KV pool is not updated in place: {copies[0]}; return each layer's pool in "
                "the position that it came in"
            )
        slow = [f"{copy}, so each step costs more the larger the pool is" for copy in copies[:1]]
        verdict = dataclasses.replace(verdict, warnings=[*verdict.warnings, *slow])
        index = {"signatures": signatures, "verdict": dataclasses.asdict(verdict)}
        return [json.dumps(index).encode(), *executables]


def digest(*values: object) -> str:
    hashed = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else repr(value).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()[:32]
