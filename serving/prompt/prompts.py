"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import ToolUse
from hloserve.serving.prompt.image_parts import ImagePart
from hloserve.serving.prompt.messages import Message
from hloserve.serving.prompt.tools import Tool, ToolChoice


@dataclass(frozen=True)
class Chat:
    """A conversation, for the model's chat template. The fields are those of the HTTP API."""

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation, and what its reply may hold."""

    text: str  # for `Tokenizer.encode` only: it may hold the tokenizer's breaker
    thinking: Thinking = Thinking.OVER
    dialect: Dialect = field(default_factory=Dialect)
    tools: ToolUse | None = None
    images: Sequence[ImagePart] = ()  # one for each slot in the text


Prompt = str | Sequence[int] | Chat
