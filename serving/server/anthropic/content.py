"""Reads content blocks as the parts of a conversation."""

import re
from collections.abc import Iterator
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.turns import call_part

# Claude Code's first line. It changes with each request, so no prefix would ever be found again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TYPES = {"user": "text and tool_result", "assistant": "text, thinking and tool_use"}


def system_parts(system: str | list[Any]) -> Iterator[Object]:
    for part in message_parts("system", system, "system"):
        if text := _BILLING_LINE.sub("", part["content"]):
            yield part | {"content": text}


def message_parts(role: str, content: str | list[Any], where: str) -> Iterator[Object]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for index, block in enumerate(blocks):
        match role, block:
            case _, {"type": "text", "text": str(text)}:
                yield {"role": role, "content": text}
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                yield {"role": role, "reasoning": text}
            case "assistant", {"type": "redacted_thinking"}:  # only its maker can read it
                pass
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                yield call_part(call_id, name, block.get("input"))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                text = _result_text(block.get("content") or "", f"{where}[{index}].content")
                text = f"Error: {text}" if block.get("is_error") else text
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                raise HloserveError(
                    f"{where}[{index}] has the type {kind!r:.40}; only whole "
                    f"{_TYPES.get(role, 'text')} blocks are supported there"
                )


def _result_text(content: Any, where: str) -> str:
    if not isinstance(content, str | list):
        raise HloserveError(f"{where} must be a string or a list of text blocks")
    return "\n".join(part["content"] for part in message_parts("tool", content, where))
