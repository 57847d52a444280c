"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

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


Prompt = str | Sequence[int] | Chat
