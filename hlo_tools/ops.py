"""The table of marked ops: all that the exporter and the passes know of each."""

import enum
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import reference, reference_attention, reference_encoder, reference_state
from hloserve.hlo_tools.contract import Role, Shard
from hloserve.hlo_tools.formats import Format, Quantized, format_named
from hloserve.hlo_tools.signature import DTYPES, FLOATS


@dataclass(frozen=True)
class Form:
    """An operand or a result, written as `name: kind axis…`. A trailing `?` makes it optional.

    The kind is a dtype, or `weight` for a parameter of any float type. An axis is a name or a size,
    and one in brackets may be absent. If the first is `T`, the op treats each row by itself.
    """

    name: str
    kind: str
    axes: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Form:
        name, kind, *axes = text.replace(":", "").split()
        return cls(name, kind, tuple(axes))

    @property
    def has_rows(self) -> bool:
        return self.axes[0] == "T"

    def axes_of(self, rank: int) -> list[str]:
        has_all = rank >= len(self.axes)
        return [axis.strip("[]") for axis in self.axes if has_all or "[" not in axis]


_PAGES = (
    "query_start_loc: i32 R+1, seq_lens: i32 R, block_tables: i32 R P, request_distribution: i32 3"
)
_SLOTS = (
    "query_start_loc: i32 R+1, state_reads: i32 R, state_writes: i32 T, request_distribution: i32 3"
)


class Op(enum.StrEnum):
    """Each entry has the op's reference, its operands, its result, and how it may be sharded.

    A shard names the axis to cut in every operand that has it. If the result has it too, each
    device makes a part, and otherwise a term of a sum. An op with an axis under `Shard.NONE` is cut
    whenever its operands are. The reference's keywords are the op's attributes.

    Rows meet in an op that has a pool, as the operands named for roles direct. Its second result is
    the updated pool.
    """

    body: Callable[..., Any]
    operands: tuple[Form, ...]
    result: Form
    shards: Mapping[Shard, str]

    def __new__(
        cls,
        body: Callable[..., Any],
        operands: str = "",
        result: str = "",
        shards: Mapping[Shard, str] = {},
    ) -> Op:
        op = str.__new__(cls, body.__name__)
        op._value_, op.body, op.shards = body.__name__, body, shards
        op.operands = tuple(map(Form.parse, operands.split(", ")))
        op.result = Form.parse(f"result: {result}")
        return op

    EMBEDDING = reference.embedding, "table: weight V D, ids: i32 T", "f32 T D", {Shard.COLUMN: "V"}
    LINEAR = (
        reference.linear,
        "x: f32 T K, weight: weight N K, bias?: weight N",
        "f32 T N",
        {Shard.COLUMN: "N", Shard.ROW: "K"},
    )
    LOW_RANK = (
        reference.low_rank,
        "y: f32 T N, x: f32 T K, ids: i32 T, ends: i32 A, down: weight S K, up: weight S N",
        "f32 T N",
    )
    HEAD_LINEAR = (
        reference.head_linear,
        "x: f32 T H K, weight: weight H N K",
        "f32 T H N",
        {Shard.COLUMN: "H"},
    )
    RMS_NORM = (
        reference.rms_norm,
        "x: f32 T [H] D, weight?: weight D",
        "f32 T [H] D",
        {Shard.NONE: "H"},
    )
    LAYER_NORM = reference.layer_norm, "x: f32 T D, weight: weight D, bias?: weight D", "f32 T D"
    ACTIVATE = reference.activate, "x: f32 T N", "f32 T N", {Shard.NONE: "N"}
    ROTARY_TABLE = (
        reference.rotary_table,
        "positions: i32 T, inverse_frequencies: f32 F",
        "f32 T 2 F",
    )
    ROTARY = reference.rotary, "x: f32 T H D, table: f32 T 2 F", "f32 T H D", {Shard.NONE: "H"}
    GATED_ACTIVATION = (
        reference.gated_activation,
        "gate: f32 T N, up: f32 T N",
        "f32 T N",
        {Shard.NONE: "N"},
    )
    PAGED_ATTENTION = (
        reference_attention.paged_attention,
        "q: f32 T H D, k: f32 T KH D, v: f32 T KH D, pool: f16 num_blocks block_size 2 KH D, "
        f"{_PAGES}, sinks?: weight H",
        "f32 T H D",
        {Shard.HEAD: "H KH"},
    )
    LATENT_ATTENTION = (
        reference_attention.latent_attention,
        f"q: f32 T H D, latent: f32 T D, pool: f16 num_blocks block_size 1 1 D, {_PAGES}",
        "f32 T H V",
        {Shard.HEAD: "H"},
    )
    SELF_ATTENTION = (
        reference_encoder.self_attention,
        "q: f32 T H D, k: f32 T KH D, v: f32 T KH D, query_start_loc: i32 R+1",
        "f32 T H D",
        {Shard.HEAD: "H KH"},
    )
    CAUSAL_CONVOLUTION = (
        reference_state.causal_convolution,
        f"x: f32 T C, pool: f32 num_slots K-1 C, {_SLOTS}, weight: weight K C, bias?: weight C",
        "f32 T C",
    )
    GATED_DELTA = (
        reference_state.gated_delta,
        "q: f32 T KH K, k: f32 T KH K, v: f32 T H V, decay: f32 T H, rate: f32 T H, "
        f"pool: f32 num_slots H K V, {_SLOTS}",
        "f32 T H V",
        {Shard.HEAD: "H KH"},
    )
    # Its `num_inputs` inputs follow, and then all that its step closes over. XLA runs its body.
    RECURRENT = reference_state.recurrent, f"pool: f32 num_slots, {_SLOTS}", "f32 T"
    # Every device holds some columns of every expert, so routing never unbalances them.
    EXPERTS = (
        reference.experts,
        "x: f32 T D, router_logits: f32 T E, gate: weight E I D, up: weight E I D, "
        "down: weight E D I",
        "f32 T D",
        {Shard.EXPERT: "I"},
    )
    ROUTED_EXPERTS = (
        reference.routed_experts,
        "x: f32 T D, ids: i32 T K, shares: f32 T K, gate: weight E I D, up: weight E I D, "
        "down: weight E D I, gate_bias?: weight E I, up_bias?: weight E I, down_bias?: weight E D",
        "f32 T D",
        {Shard.EXPERT: "I"},
    )
    SELECT_ROWS = reference.select_rows, "x: f32 T D, logits_indices: i32 L", "f32 L D"
    POOL_ROWS = (
        reference_encoder.pool_rows,
        "x: f32 T D, logits_indices: i32 L, query_start_loc: i32 R+1",
        "f32 L D",
    )

    @classmethod
    def named(cls, name: str) -> Op:
        return cls[name.upper()]

    @property
    def activations(self) -> list[Form]:
        """The operands that are not weights."""
        return [form for form in self.operands if form.kind != "weight"]

    @property
    def pool(self) -> int | None:
        """Which operand it is."""
        return next((i for i, form in enumerate(self.operands) if form.name == "pool"), None)

    @property
    def selects(self) -> bool:
        """Whether its result has a row for each of `logits_indices`."""
        return self.result.axes[0] == "L"

    @property
    def needs_whole_requests(self) -> bool:
        return self.pool is None and any(f.name == Role.QUERY_START_LOC for f in self.operands)

    @property
    def has_state(self) -> bool:
        return any(form.name == Role.STATE_READS for form in self.operands)

    def check(self, types: Sequence[tuple[str, Sequence[Any]]]) -> None:
        """Takes each operand's dtype and shape. A kernel would misread what JAX would broadcast."""
        if (
            not sum("?" not in form.name for form in self.operands)
            <= len(types)
            <= len(self.operands)
        ):
            raise HloserveError(f"{self} takes {len(self.operands)} operands, not {len(types)}")
        sizes: dict[str, Any] = {}
        for form, (dtype, shape) in zip(self.operands, types, strict=False):
            axes = form.axes_of(len(shape))
            dtypes = [str(DTYPES[d]) for d in (FLOATS if form.kind == "weight" else [form.kind])]
            expected = [int(axis) if axis.isdigit() else sizes.get(axis) for axis in axes]
            fits = len(axes) == len(shape) and all(
                size is None or size == actual for size, actual in zip(expected, shape, strict=True)
            )
            if not fits or dtype not in dtypes:
                wanted = [
                    f"{axis}={sizes[axis]}" if axis in sizes and str(sizes[axis]) != axis else axis
                    for axis in axes
                ]
                raise HloserveError(
                    f"{self}: {form.name.rstrip('?')} is {dtype}[{', '.join(map(str, shape))}], "
                    f"but it must be [{', '.join(wanted)}] of {' or '.join(dtypes)}"
                )
            sizes.update(zip(axes, shape, strict=True))


@dataclass(frozen=True)
class Mark:
    """What a marked function computes. Its body is the plain reference."""

    op: Op
    shard: Shard = Shard.NONE
    attributes: Mapping[str, Any] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)  # of quantised operands, by their name

    def format_of(self, index: int) -> Format | None:
        name = self.formats and self.formats.get(self.op.operands[index].name.rstrip("?"))
        return format_named(name) if name else None

    def values(self, operands: Sequence[Any]) -> list[Any]:
        formats = map(self.format_of, range(len(operands)))
        return [Quantized(x, f) if f else x for x, f in zip(operands, formats, strict=True)]

    def run(self, *operands: Any) -> Any:
        return self.op.body(*self.values(operands), **self.attributes)

    def to_json(self) -> str:
        fields = {"op": self.op, "shard": self.shard, **self.attributes}
        return json.dumps(
            fields | ({"formats": self.formats} if self.formats else {}), sort_keys=True
        )

    @classmethod
    def from_json(cls, text: str) -> Mark:
        fields = json.loads(text)
        formats = dict(fields.pop("formats", {}))
        return cls(Op.named(fields.pop("op")), Shard(fields.pop("shard")), fields, formats)
