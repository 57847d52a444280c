"""Puts OpenAI chat messages into the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_MESSAGES
from hloserve.serving.prompt.image_parts import IMAGE_TYPES, ImageMarks

Message = Mapping[str, Any]

# Some templates build a control token from the role, so it cannot be free text.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_KNOWN_FIELDS = {"role", "content", "name", "tool_call_id", "tool_calls", *_REASONING_FIELDS}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalize_messages(
    messages: Sequence[Message], knows_developer: bool, images: ImageMarks
) -> list[dict[str, Any]]:
    """Content as one string, tool arguments as objects, and no null or empty fields."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise HloserveError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages")
    normalized = [
        _normalize(message, f"messages[{i}]", images) for i, message in enumerate(messages)
    ]
    for message in normalized:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
    return normalized


def _normalize(message: Message, where: str, images: ImageMarks) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise HloserveError(f"{where} must be an object with a role and content")
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise HloserveError(f"{where}.role is {role!r:.40}; choose one of {', '.join(_ROLES)}")
    if content is None and role != "assistant":
        raise HloserveError(f"{where}.content is missing")
    if message.get("function_call") or message.get("audio"):
        raise HloserveError(f"{where} has function_call or audio; use tool_calls and text")
    result = {"role": role, "content": _text(content, f"{where}.content", images)}
    # Templates read fields of their own, such as `tool_plan`.
    result |= {k: v for k, v in message.items() if k not in _KNOWN_FIELDS and v is not None}
    for name in ("name", "tool_call_id", *_REASONING_FIELDS):
        if text := message.get(name):
            result[name] = _text(text, f"{where}.{name}")
    if reasoning := next(filter(None, map(result.get, _REASONING_FIELDS)), None):
        result |= {name: result.get(name, reasoning) for name in _REASONING_FIELDS}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise HloserveError(f"{where}.tool_calls must be a list")
        result["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return result


def _text(content: Any, where: str, images: ImageMarks | None = None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise HloserveError(f"{where} must be a string or a list of parts")
    pieces, between = [], ""
    for index, part in enumerate(content):
        match part:
            case {"type": str(kind)} if images and kind in IMAGE_TYPES:
                pieces.append(images.mark(part, f"{where}[{index}]"))
                between = ""
            case _:
                pieces.append(between + _part_text(part, f"{where}[{index}]"))
                between = "\n"
    return "".join(pieces)


def _part_text(part: Any, where: str) -> str:
    match part:
        case str():
            return part
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise HloserveError(f"{where}.type is {kind!r:.40}; only text and images are supported")
        case {"type": str(kind)} if isinstance(part.get(_TEXT_PARTS[kind]), str):
            return part[_TEXT_PARTS[kind]]
    raise HloserveError(f'{where} must be like {{"type": "text", "text": "…"}}')


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise HloserveError(f"{where}.function must have a name and arguments")
    if isinstance(arguments, str):
        # Other servers send calls that were cut short; in the history they stay text.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}
