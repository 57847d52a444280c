"""The names that a program and the runtime agree on. docs/programs.md explains them."""

import enum

FORMAT_VERSION = 1  # of bundles
MANIFEST_FILE = "manifest.json"  # the format version, and checksums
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


class Shard(enum.StrEnum):
    """How an op splits over devices."""

    NONE = "none"  # every device does all of it, or follows its operands if it has no matrix
    COLUMN = "column"  # by output feature: axis 0 of a weight, a bias or an embedding table
    ROW = "row"  # by input feature: axis 1 of the weight; the results are summed
    HEAD = "head"
    EXPERT = "expert"
