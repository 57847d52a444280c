"""Reads content blocks as the parts of a conversation."""

import re
from collections.abc import Iterator
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.turns import Content, call_part, image_content, joined

# Claude Code's first line. It changes with each request, so no prefix would ever be found again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TYPES = {"user": "text, image and tool_result", "assistant": "text, thinking and tool_use"}
_TYPES["tool"] = "text and image"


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
            case "user" | "tool", {"type": "image", "source": source}:
                url = _url(source, f"{where}[{index}].source")
                yield {"role": role, "content": image_content(url)}
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                yield {"role": role, "reasoning": text}
            case "assistant", {"type": "redacted_thinking"}:  # only its maker can read it
                pass
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                yield call_part(call_id, name, block.get("input"))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = _result(block.get("content") or "", f"{where}[{index}].content")
                result = joined(["Error: ", result], "") if block.get("is_error") else result
                yield {"role": "tool", "tool_call_id": call_id, "content": result}
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                raise HloserveError(
                    f"{where}[{index}] has the type {kind!r:.40}; only whole "
                    f"{_TYPES.get(role, 'text')} blocks are supported there"
                )


def _result(content: Any, where: str) -> Content:
    if not isinstance(content, str | list):
        raise HloserveError(f"{where} must be a string or a list of blocks")
    return joined((part["content"] for part in message_parts("tool", content, where)), "\n")


def _url(source: Any, where: str) -> str:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"  # the bytes say which format they are
        case {"type": "url", "url": str(url)}:
            return url
    raise HloserveError(f"{where} must be of type base64 or url; files are not supported")
