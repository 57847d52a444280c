"""The names that a program and the runtime agree on. docs/programs.md explains them."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1  # of bundles
MANIFEST_FILE = "manifest.json"  # {"format_version": FORMAT_VERSION}
WEIGHTS_FILE = "weights.safetensors"
PROGRAM_FILES = ("program.mlirbc", "program.mlir", "program.hlo", "program.hlo.pb")

NAME_ATTRIBUTE = "hloserve.name"  # a string on an entry parameter; wins over its location
CONTEXT_ATTRIBUTE = "hloserve.max_model_len"  # an integer on the module
OP_ATTRIBUTE = "hloserve.op"  # `Mark.to_json()`, on a function that also has `no_inline`

BLOCK_SIZE_MULTIPLE = 16  # attention kernels load this many positions at once


class Role(enum.StrEnum):
    """The parameters that describe a step."""

    INPUT_IDS = "input_ids"
    INPUT_POSITIONS = "input_positions"
    QUERY_START_LOC = "query_start_loc"
    SEQ_LENS = "seq_lens"
    BLOCK_TABLES = "block_tables"
    REQUEST_DISTRIBUTION = "request_distribution"
    LOGITS_INDICES = "logits_indices"


class Op(enum.StrEnum):
    """The marked ops. Activations are f32; a weight is an entry parameter of bf16, f16 or f32.

    Operands come in the order shown, and `{…}` lists the attributes.
    """

    # (table[V,D], ids[T]) -> [T,D]
    EMBEDDING = "embedding"
    # (x[T,K], weight[N,K], optional bias[N]) -> [T,N]
    LINEAR = "linear"
    # (x[T,D] or [T,H,D], weight[D]) {epsilon} -> like x
    RMS_NORM = "rms_norm"
    # (positions[T], inverse_frequencies f32[D/2]) {scale} -> [T,2,D/2]: scale * (cos, sin)
    ROTARY_TABLE = "rotary_table"
    # (x[T,H,D], table[T,2,D/2]) -> like x; element i turns with element i + D/2
    ROTARY = "rotary"
    # (gate[T,N], up[T,N]) {activation: "silu" or "gelu_tanh"} -> [T,N]
    GATED_ACTIVATION = "gated_activation"
    # (q[T,H,D], k[T,KH,D], v[T,KH,D], pool f16[num_blocks,block_size,2,KH,D], query_start_loc,
    #  seq_lens, block_tables[R,P], request_distribution) {scale, window} -> ([T,H,D], pool).
    # Writes k and v, saturating, then attends to the last `window` stored positions (0: to all).
    PAGED_ATTENTION = "paged_attention"
    # (x[T,D], router_logits[T,E], gate[E,I,D], up[E,I,D], down[E,D,I]) {top_k, normalize} -> [T,D].
    # Softmax over all experts; the `top_k` best, ties to the lower index; SiLU gating.
    EXPERTS = "experts"
    # (x[T,D], logits_indices[L]) -> [L,D]
    SELECT_ROWS = "select_rows"


class Shard(enum.StrEnum):
    """How an op splits over devices."""

    NONE = "none"  # every device does all of it, or follows its operands if it has no matrix
    COLUMN = "column"  # by output feature: axis 0 of a weight, a bias or an embedding table
    ROW = "row"  # by input feature: axis 1 of the weight; the results are summed
    HEAD = "head"
    EXPERT = "expert"


@dataclass(frozen=True)
class Mark:
    """What a marked function computes. Its body is the plain reference."""

    op: Op
    shard: Shard = Shard.NONE
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"op": self.op, "shard": self.shard, **self.attributes}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Mark":
        fields = json.loads(text)
        return cls(Op(fields.pop("op")), Shard(fields.pop("shard")), fields)
