"""Fixes a program's symbolic sizes, and flattens its calls so that later passes see every op."""

from collections.abc import Sequence

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import read_signature
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.signature import TensorType


def specialize_shapes(module: mlir.Module, types: Sequence[TensorType]) -> Outcome:
    outcome = Outcome()
    parameters = read_signature(module).parameters
    if fixed := sum(p.type != type for p, type in zip(parameters, types, strict=True)):
        try:
            module = outcome.replacement = mlir.refine(module, types)
        except mlir.ParseError as error:
            cause = str(error).splitlines()[0][:400]
            raise HloserveError(
                f"the program does not take these sizes ({cause}); export it with T, R, P, L "
                "and num_blocks independent of each other"
            ) from error
        outcome.changes["parameters given static shapes"] = fixed
    if inlined := mlir.inline(module):
        outcome.changes["calls inlined"] = inlined
    return outcome
