"""Reads input and output items as the parts of a conversation."""

from typing import Any

from pydantic_core import from_json

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_BODY_BYTES
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.turns import Content, call_part, image_content, joined
from hloserve.serving.server.responses.store import Store
from hloserve.serving.server.responses.tools import full_name

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so a reference needs no table of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def input_parts(items: list[Any], store: Store) -> list[Object]:
    outputs: dict[str, dict[str, Object]] = {}  # of the responses that are referred to
    parts, recalled_bytes = [], 0
    for index, item in enumerate(items):
        match item:
            case {"id": str(name)} if item.get("type") == "item_reference" or len(item) == 1:
                response_id = "resp_" + name.partition("_")[2].partition("_")[0]
                if response_id not in outputs:
                    recalled_bytes += len(stored := store.response(response_id))
                    if recalled_bytes > 8 * MAX_BODY_BYTES:
                        raise HloserveError("input refers to too much; send the items themselves")
                    outputs[response_id] = {own["id"]: own for own in from_json(stored)["output"]}
                # Each can be used once, or a small body could stand for a huge prompt.
                if (item := outputs[response_id].pop(name, None)) is None:
                    raise HloserveError(f"input[{index}] refers to an unknown or repeated item")
        parts.append(part_of(item, f"input[{index}]"))
    return parts


def part_of(item: Any, where: str = "output") -> Object:
    kind = (item.get("type") or "message") if isinstance(item, dict) else None
    match kind, item:
        case "message", {"role": str(role), "content": content} if role in _ROLES:
            return {"role": _ROLES[role], "content": _content(content, f"{where}.content")}
        case "reasoning", _:
            thought = item.get("content") or item.get("summary") or ""
            return {"role": "assistant", "reasoning": _content(thought, f"{where}.content")}
        case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str(text)}:
            return call_part(call_id, full_name(item), text)
        case "custom_tool_call", {"call_id": str(call_id), "name": str(), "input": str(text)}:
            return call_part(call_id, full_name(item), {"input": text})
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id)}:
            output = _content(item.get("output"), f"{where}.output")
            return {"role": "tool", "tool_call_id": call_id, "content": output}
    raise HloserveError(
        f"{where} has the type {kind!r:.60}; only whole messages, reasoning, and the calls and "
        "outputs of function and custom tools are supported"
    )


def _content(content: Any, where: str) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise HloserveError(f"{where} must be a string or a list of parts")
    return joined((_piece(part, f"{where}[{i}]") for i, part in enumerate(content)), "\n")


def _piece(part: Any, where: str) -> Content:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_TYPES:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return image_content(url, part.get("detail"))
    kind = part.get("type") if isinstance(part, dict) else None
    raise HloserveError(
        f"{where} has the type {kind!r:.40}; give text, or an input_image with an image_url"
    )
