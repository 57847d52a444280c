"""Carries a `Mark` through tracing in a function's name, the one thing that JAX keeps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.formats import Quantized
from hloserve.hlo_tools.ops import Mark, Op

_PREFIX = "hloserve_op_"


def call_marked(
    op: Op, *operands: jax.Array | Quantized, shard: Shard = Shard.NONE, **attributes: Any
) -> Any:
    """Runs the op's reference, as a function of the program."""
    op.check([(str(operand.dtype), operand.shape) for operand in operands])
    formats = {
        form.name.rstrip("?"): operand.format.name
        for form, operand in zip(op.operands, operands, strict=False)
        if isinstance(operand, Quantized)
    }
    arrays = [each.rows if isinstance(each, Quantized) else each for each in operands]
    for order in (each.format.order for each in operands if isinstance(each, Quantized)):
        if order and op is not Op.LINEAR:
            raise HloserveError(
                f"a weight of {op} has reordered inputs (desc_act or actorder), which is "
                "implemented only in dense layers; use another copy of the model"
            )
        if order:
            arrays[0] = jnp.take(arrays[0], np.array(order, np.int32), axis=1, mode="clip")
    return _jit(Mark(op, shard, attributes, formats).to_json())(*arrays)


def mark_of(symbol: str) -> Mark | None:
    """Reads the mark back from a function's symbol, to which MLIR may have added `_N`."""
    if not symbol.startswith(_PREFIX):
        return None
    return Mark.from_json(bytes.fromhex(symbol.removeprefix(_PREFIX).split("_")[0]).decode())


@functools.cache  # so that all layers share one trace and one function
def _jit(mark_json: str) -> Callable[..., Any]:
    return jit_marked(Mark.from_json(mark_json).run, mark_json)


def jit_marked(run: Callable[..., Any], mark_json: str) -> Callable[..., Any]:
    def function(*operands: jax.Array) -> Any:
        return run(*operands)

    function.__name__ = _PREFIX + mark_json.encode().hex()
    return jax.jit(function, keep_unused=True)
