"""Refuses weights that are not finite.

A mask or a bound holds an infinity on purpose, and is added, compared or selected. So an infinity
is a fault only in a weight that the program multiplies or normalises, which would make it a NaN.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import OP_ATTRIBUTE
from hloserve.hlo_tools.entry import parameters_by_value
from hloserve.hlo_tools.ops import Mark, Op

_CHUNK_VALUES = 1 << 18  # still in cache for the second look
_REARRANGING = ("broadcast_in_dim", "convert", "gather", "reshape", "slice", "transpose")
_NORMS = (Op.RMS_NORM, Op.LAYER_NORM)
_PRODUCT = -1  # where a value may end, other than in a result of its function


class FiniteCheck:
    def __init__(self, parse_program: Callable[[], mlir.Module] | None) -> None:
        """The program is parsed only if an infinity is found. Without one, no weight is a mask."""
        self._parse_program = parse_program

    def check(self, name: str, values: np.ndarray, source: Path | None = None) -> None:
        """`values` is all or part of the weight `name`, flat."""
        if values.dtype.kind in "biu":
            return
        for start in range(0, len(values), _CHUNK_VALUES):
            if not _is_finite(chunk := values[start : start + _CHUNK_VALUES]):
                has_nan = np.isnan(chunk.astype(np.float32)).any()
                if has_nan or name not in self._masks:
                    raise HloserveError(
                        f"the weight {name}{f' in {source}' if source else ''} is not finite: it "
                        f"holds {'a NaN' if has_nan else 'an infinity'}; download it again, or "
                        "use a checkpoint from before its training or conversion overflowed"
                    )

    @functools.cached_property
    def _masks(self) -> set[str | None]:
        if self._parse_program is None:
            return set()
        with mlir.context():
            module = self._parse_program()
            parameters = parameters_by_value(module).items()
            return {p.name for value, p in parameters if _PRODUCT not in _ends(module, value)}


def _is_finite(values: np.ndarray) -> bool:
    """As integers, the largest of each sign is found at the speed of memory."""
    signed, unsigned = (np.dtype(f"{kind}{values.itemsize}") for kind in "iu")
    largest = ml_dtypes.finfo(values.dtype).max
    limits = np.array([largest, -largest], values.dtype)
    return bool(
        values.view(signed).max() <= limits.view(signed)[0]
        and values.view(unsigned).max() <= limits.view(unsigned)[1]
    )


def _ends(module: mlir.Module, value: mlir.Value, callers: tuple[str, ...] = ()) -> set[int]:
    """The results of its function that `value` reaches unchanged, and maybe `_PRODUCT`."""
    ends, pending = set(), [value]
    while pending:
        for use in pending.pop().uses:
            op = use.owner.operation
            kind = op.name.removeprefix("stablehlo.").removeprefix("dynamic_")
            if kind in _REARRANGING:
                pending.append(op.result)
            elif kind in ("dot", "dot_general", "convolution"):
                ends.add(_PRODUCT)
            elif kind == "func.return":
                ends.add(use.operand_number)
            elif kind == "func.call" and (name := mlir.attribute(op, "callee")) not in callers:
                callee = mlir.function(module, name)
                inner = _ends(module, callee.arguments[use.operand_number], (*callers, name))
                mark = mlir.attribute(callee, OP_ATTRIBUTE)
                if _PRODUCT in inner or (mark and Mark.from_json(mark).op in _NORMS):
                    ends.add(_PRODUCT)
                pending += [op.results[index] for index in inner - {_PRODUCT}]
    return ends
