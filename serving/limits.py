"""What one request may ask for, beside the limits of `SamplingParams`. docs/limits.md lists all."""

from collections.abc import Mapping
from typing import Any

from hloserve.common.errors import HloserveError

MAX_BODY_BYTES = 8 * 2**20
# Parsing holds the GIL, and so pauses every stream, for a time that follows these two counts.
MAX_BODY_VALUES = 2**20
MAX_BODY_STRUCTURES = 2**17  # objects, their fields, and lists
MAX_FIELDS = 256
MAX_PROMPTS = 4096
MAX_ENCODED_CHARS = 2**25  # of one HTTP request's texts, with a query counted once for each pair
MAX_NESTING = 64
MAX_VALUES = 2**17
MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_TOOL_NAME_CHARS = 256  # where the server repeats one: for each result, or inside a namespace
MAX_GRAMMAR_CHARS = 256 * 2**10
MAX_LOGPROB_ENTRIES = 2**20  # in one HTTP reply: for all its prompts, and again for all its choices
MAX_TOKENIZE_TOKENS = 2**17  # for /tokenize and /detokenize, if max_model_len is smaller
MAX_STORED_BYTES = 256 * 2**20  # of all the responses that /v1/responses keeps
MAX_STORED_S = 3600
MAX_MARKDOWN_CHARS = 2**15  # in one call of the page's; the rest of a reply shows as plain text

MAX_IMAGE_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
MAX_IMAGE_TOKENS = 2**14
DEFAULT_IMAGE_TOKENS = 2048  # where the model takes any size; 1920 by 1080 pixels fit
LOW_DETAIL_TOKENS = 256
MAX_REDIRECTS = 3
# Of all the images in a conversation.
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 * 2**20
MAX_CHAT_PIXELS = 2**28
MAX_FETCH_S = 10


def check_values(name: str, level: list[Any]) -> None:
    """Refuses JSON-like data that is too deep or has too many values, before Python walks it."""
    count = 0
    for _ in range(MAX_NESTING):
        groups = [item for item in level if isinstance(item, Mapping | list | tuple)]
        count += sum(map(len, groups))
        if count > MAX_VALUES:
            raise HloserveError(f"{name} hold over {MAX_VALUES:,} values; send less")
        level = [x for g in groups for x in (g.values() if isinstance(g, Mapping) else g)]
        if not level:
            return
    raise HloserveError(f"{name} nest over {MAX_NESTING} levels deep; flatten them")
