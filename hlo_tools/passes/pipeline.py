"""Runs named passes over a program, and keeps what they did to it and to its weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import read_signature
from hloserve.hlo_tools.mlir import Module
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.rows.states import RowPlan
from hloserve.hlo_tools.signature import Signature

Fetch = Callable[[str], np.ndarray]  # a weight by name, as the pass before left it
WeightTransform = Callable[[Fetch, int], np.ndarray]  # also gets the device's rank


@dataclass
class Outcome:
    """What a pass did. It changed the module if and only if `changes` is not empty."""

    changes: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)  # what it could not help, and why
    weights: dict[str, WeightTransform] = field(default_factory=dict)
    flops_per_token: int = 0  # of the matmuls that it lowered, other than the head
    kernels: set[Op] = field(default_factory=set)  # the ops that it gave one
    rows: RowPlan | None = None
    replacement: Module | None = None  # where it could not edit in place


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Module], Outcome]


@dataclass(frozen=True)
class Rewritten:
    bytecode: bytes
    signature: Signature
    outcomes: Mapping[str, Outcome]

    @property
    def rows(self) -> RowPlan | None:
        return next((outcome.rows for outcome in self.outcomes.values() if outcome.rows), None)

    def weight(self, stored: Fetch, name: str, rank: int) -> np.ndarray:
        """Makes one device's value of a parameter from the weights as they are stored."""

        def after(count: int, name: str) -> np.ndarray:
            for index in reversed(range(count)):
                if transform := transforms[index].get(name):
                    return transform(lambda source: after(index, source), rank)  # noqa: B023
            return stored(name)

        transforms = [outcome.weights for outcome in self.outcomes.values()]
        return after(len(transforms), name)


def run_pipeline(bytecode: bytes, passes: Iterable[Pass], dump: Path | None = None) -> Rewritten:
    outcomes = {}
    with mlir.context():
        module = mlir.parse(bytecode)
        for number, step in enumerate(passes, start=1):
            outcome = outcomes[step.name] = step.run(module)
            if outcome.replacement is not None:
                module, outcome.replacement = outcome.replacement, None
            if outcome.changes:
                mlir.remove_unused(module)
            if dump is not None:
                _write(module, dump / f"{number:02}-{step.name}.mlir")
        return Rewritten(mlir.to_bytecode(module), read_signature(module), outcomes)


def _write(module: Module, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(mlir.to_text(module))
    except OSError as error:
        raise HloserveError(f"cannot write {path}: {error.strerror}; dump elsewhere") from None
