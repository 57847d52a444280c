"""The files of checkpoints and bundles, and the choice of block size."""

from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import (
    BLOCK_SIZE_MULTIPLE,
    DEFAULT_BLOCK_SIZE,
    GENERATION_FILE,
    PROGRAM_FILES,
)

CONFIG_FILE = "config.json"
IMAGES_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # newer ones hold that one too
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
# From a file's path in a checkpoint to its name in a bundle, which is flat. The later one wins.
TOKENIZER_SOURCES = {
    TOKENIZER_FILE: TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE: TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json": "special_tokens_map.json",
    "added_tokens.json": "added_tokens.json",
    "chat_template.json": "chat_template.json",
    "chat_template.jinja": "chat_template.jinja",
    "additional_chat_templates/default.jinja": "chat_template.jinja",
    "chat_template.tool_use.jinja": "chat_template.tool_use.jinja",
    "additional_chat_templates/tool_use.jinja": "chat_template.tool_use.jinja",
}
TOKENIZER_FILES = frozenset(TOKENIZER_SOURCES.values())
# Those of sentence-transformers. Its other modules each have a folder, such as 1_Pooling.
MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
SENTENCE_FILE = "config_sentence_transformers.json"
MODULE_FILES = "[0-9]*_*/*"
TEXT_FILES = (CONFIG_FILE, GENERATION_FILE, INDEX_FILE, *TOKENIZER_SOURCES)
TEXT_FILES += (MODULES_FILE, TRANSFORMER_FILE, SENTENCE_FILE, IMAGES_FILE, PROCESSOR_FILE)

MAX_BLOCK_SIZE = 1024


def is_bundle(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROGRAM_FILES)


def checked_block_size(block_size: int | None) -> int:
    if block_size is None:
        return DEFAULT_BLOCK_SIZE
    allowed = range(BLOCK_SIZE_MULTIPLE, MAX_BLOCK_SIZE + 1, BLOCK_SIZE_MULTIPLE)
    if type(block_size) is not int or block_size not in allowed:
        raise HloserveError(
            f"block_size is {block_size!r}; it must be a multiple of {BLOCK_SIZE_MULTIPLE}, at "
            f"most {MAX_BLOCK_SIZE}, such as {DEFAULT_BLOCK_SIZE}"
        )
    return block_size
