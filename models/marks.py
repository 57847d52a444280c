"""Carries a `Mark` through tracing in a function's name, the one thing that JAX keeps."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from hloserve.hlo_tools.contract import Mark

_PREFIX = "hloserve_op_"


def marked(mark: Mark, body: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `body`, given the mark's attributes as keywords, as a function of the program."""
    return _jit(mark.to_json(), body)


def mark_of(symbol: str) -> Mark | None:
    """Reads the mark back from a function's symbol, to which MLIR may have added `_N`."""
    if not symbol.startswith(_PREFIX):
        return None
    return Mark.from_json(bytes.fromhex(symbol.removeprefix(_PREFIX).split("_")[0]).decode())


@functools.cache  # so that all layers share one trace and one function
def _jit(mark_json: str, body: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: jax.Array) -> Any:
        return body(*operands, **Mark.from_json(mark_json).attributes)

    function.__name__ = _PREFIX + mark_json.encode().hex()
    return jax.jit(function, keep_unused=True)
