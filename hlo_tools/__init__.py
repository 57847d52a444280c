"""Reads, checks and rewrites programs that follow the contract."""

from typing import TYPE_CHECKING

from hloserve.common.lazy import lazy_exports

if TYPE_CHECKING:
    from hloserve.hlo_tools.options import SessionOptions
    from hloserve.hlo_tools.program import Program, load_program
    from hloserve.hlo_tools.session_config import SessionConfig

__all__ = ["Program", "SessionConfig", "SessionOptions", "load_program"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Program": ".program",
        "SessionConfig": ".session_config",
        "SessionOptions": ".options",
        "load_program": ".program",
    },
)
