"""What the analysis knows of a value."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hloserve.hlo_tools.contract import Role


@dataclass(frozen=True)
class Fixed:
    """It follows from weights and constants alone."""

    flat_axes: frozenset[int] = frozenset()  # along which it does not vary


@dataclass(frozen=True)
class Rows:
    """Each part of it depends only on one token's own inputs, and on its request's attention.

    The size of `axis` is a multiple of `count * inner`, and index `i` of it belongs to row
    `i // inner % count`.
    """

    role: Role  # `INPUT_IDS` for a row a token, and `LOGITS_INDICES` once rows are selected
    count: int
    axis: int = 0
    inner: int = 1

    @property
    def period(self) -> int:
        return self.count * self.inner

    def cut(self, shape: Iterable[int]) -> tuple[int, ...]:
        """The shape of one row's part."""
        return tuple(n // self.count if axis == self.axis else n for axis, n in enumerate(shape))


class Reach(enum.IntEnum):
    """Why a value needs the whole batch. Where two meet, the higher wins."""

    UNKNOWN = 1
    MIXED = 2  # one request's part may depend on another request
    DIRECTED = 3  # the program knows where requests end, and answers for keeping them apart


@dataclass(frozen=True)
class PlainOp:
    """An op that runs on the whole padded batch."""

    op: str
    source: str | None  # FILE:LINE
    reason: str


@dataclass(frozen=True)
class Whole:
    reach: Reach
    cause: PlainOp | None = None  # None for a parameter


State = Fixed | Rows | Whole


@dataclass(frozen=True)
class Region:
    """Plain ops that were compiled for one row."""

    ops: Mapping[str, int]  # how many of each kind
    sources: Sequence[str]


@dataclass(frozen=True)
class RowPlan:
    """How a program's plain ops run. With none on the whole batch, a row keeps its bits."""

    regions: Sequence[Region] = ()
    plain_ops: Sequence[PlainOp] = ()
