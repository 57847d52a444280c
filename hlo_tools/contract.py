"""The names that a program and the runtime agree on. docs/programs.md explains them."""

import enum
import re

FORMAT_VERSION = 2  # of bundles
MANIFEST_FILE = "manifest.json"  # the format version, and checksums
WEIGHTS_FILE = "weights.safetensors"
BORROWED_FILE = "borrowed.json"  # only in the cache: the weights that stay in their checkpoint
# What a checkpoint or an adapter may put before a weight's name, and a bundle leaves out.
WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer)\.)+")
PROGRAM_FILES = ("program.mlirbc", "program.mlir", "program.hlo", "program.hlo.pb")
GENERATION_FILE = "generation_config.json"
ENCODING_FILE = "encoding.json"  # how an encoder's texts become its input
DRAFT_FILE = "draft.mlirbc"  # a second program over the same weights: a multi-token head
VISION_FILE = "vision.mlirbc"  # another: an encoder of an image's tiles
IMAGE_LAYOUT_FILE = "vision.json"  # how an image becomes those, and their place in a prompt

NAME_ATTRIBUTE = "hloserve.name"  # a string on an entry parameter; wins over its location
# Fields of `Signature` that a module states, each as the attribute `hloserve.NAME`.
MODULE_FACTS = ("max_model_len", "default_model_len", "window", "outputs", "stored_bits")
OP_ATTRIBUTE = "hloserve.op"  # `Mark.to_json()`, on a function that also has `no_inline`

BLOCK_SIZE_MULTIPLE = 16  # attention kernels load this many positions at once
DEFAULT_BLOCK_SIZE = 32


class Role(enum.StrEnum):
    """The parameters that describe a step."""

    INPUT_IDS = "input_ids"
    INPUT_POSITIONS = "input_positions"
    QUERY_START_LOC = "query_start_loc"
    SEQ_LENS = "seq_lens"
    BLOCK_TABLES = "block_tables"
    REQUEST_DISTRIBUTION = "request_distribution"
    LOGITS_INDICES = "logits_indices"
    WINDOW_BLOCK_TABLES = "window_block_tables"
    STATE_READS = "state_reads"
    STATE_WRITES = "state_writes"
    INPUT_EMBEDS = "input_embeds"
    TOKEN_TYPE_IDS = "token_type_ids"
    ADAPTER_IDS = "adapter_ids"  # which a pass adds
    # Of a step that reads images.
    EMBEDS_MASK = "embeds_mask"
    ROPE_POSITIONS = "rope_positions"
    # Of a vision program.
    IMAGE_PLACES = "image_places"
    PATCH_START_LOC = "patch_start_loc"


class Result(enum.StrEnum):
    """The names of a step's outputs."""

    LOGITS = "logits"  # [L, vocab]
    HIDDEN = "hidden"  # [T, D]
    # An encoder has one of these alone, and no caches. It gets each request whole.
    EMBEDDING = "embedding"  # [L, D]
    SCORE = "score"  # [L, 1]


ENCODER_RESULTS = (Result.EMBEDDING, Result.SCORE)


class CacheKind(enum.StrEnum):
    """What a donated buffer holds. Buffers of one kind share their block ids."""

    PAGED = "paged"  # every token
    WINDOWED = "windowed"  # the last tokens
    STATE = "state"  # one value for all tokens so far


# A buffer is of a kind if the program has those roles, and the buffer's name has that word.
CACHE_ROLES = {
    CacheKind.WINDOWED: (Role.WINDOW_BLOCK_TABLES,),
    CacheKind.STATE: (Role.STATE_READS, Role.STATE_WRITES),
}
CACHE_NAMES = {
    CacheKind.PAGED: "kv_caches",
    CacheKind.WINDOWED: "window_caches",
    CacheKind.STATE: "state_caches",
}
OPTIONAL_ROLES = frozenset([Role.INPUT_EMBEDS, Role.TOKEN_TYPE_IDS, Role.ADAPTER_IDS]).union(
    [Role.EMBEDS_MASK, Role.ROPE_POSITIONS, Role.IMAGE_PLACES, Role.PATCH_START_LOC],
    *CACHE_ROLES.values(),
)
MAX_DRAFT_SLOTS = 8  # that one step's drafts may take, since each evicts a saved state


def window_blocks(window: int, block_size: int) -> int:
    """The most that a decode holds: its block, the one before, and the window behind that."""
    return -(-(window - 1) // block_size) + 2


class Shard(enum.StrEnum):
    """How an op splits over devices."""

    NONE = "none"  # every device does all of it, or follows its operands if it has no matrix
    COLUMN = "column"  # by output feature: axis 0 of a weight, a bias or an embedding table
    ROW = "row"  # by input feature: axis 1 of the weight; the results are summed
    HEAD = "head"
    EXPERT = "expert"
