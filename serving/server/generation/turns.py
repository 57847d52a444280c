"""Joins the small parts of a conversation into the turns that chat templates accept."""

import itertools
from collections.abc import Iterable
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_TOOL_NAME_CHARS
from hloserve.serving.server.bodies import Object

Content = str | list[str | Object]  # a text, or texts and images

_BETWEEN = "\n\n"


def function_tool(tool: Object, parameters: Any) -> Object:
    """In the form of a chat's `tools`, which is the one that templates show."""
    function = {name: tool.get(name) for name in ("name", "description")}
    function |= {"parameters": parameters, "strict": tool.get("strict") or None}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def checked_name(name: str) -> str:
    if len(name) > MAX_TOOL_NAME_CHARS:
        raise HloserveError(f"the tool name {name!r:.40} is over {MAX_TOOL_NAME_CHARS} characters")
    return name


def call_part(call_id: str, name: str, arguments: Any) -> Object:
    call = {"id": call_id, "function": {"name": checked_name(name), "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def image_content(url: str, detail: Any = None) -> Content:
    return [{"type": "image_url", "image_url": {"url": url, "detail": detail}}]


def joined(contents: Iterable[Content], between: str) -> Content:
    """One text, unless there is an image. Nothing stands between that and its neighbours."""
    items = (item for each in contents for item in ([each] if isinstance(each, str) else each))
    runs: list[str | Object] = []
    for is_text, run in itertools.groupby(items, lambda item: isinstance(item, str)):
        pieces = list(run)
        runs += [between.join(map(str, pieces))] if is_text else pieces
    return "".join(map(str, runs)) if all(isinstance(run, str) for run in runs) else runs


def join_turns(parts: Iterable[Object]) -> list[Object]:
    """Each part is a chat message with one thing in it: a text, a thought, a call or a result.

    Many templates take a system message only at the start, and moving a later one there would
    change the whole prompt. So it joins the user's or the tool's text where it stands.
    """
    groups: list[tuple[str, list[Object]]] = []
    for part in parts:
        role, last = part["role"], groups[-1][0] if groups else "system"
        if role == "system" and last == "tool":
            groups[-1][1].append(part)
            continue
        role = "user" if role == "system" != last else role
        if not groups or role != last or role == "tool":
            groups.append((role, []))
        groups[-1][1].append(part)
    turns = list(itertools.starmap(_turn, groups))
    names: dict[str | None, str] = {}
    for turn in turns:  # some templates show which tool a result is from
        names |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
        if name := names.get(turn.get("tool_call_id")):
            turn["name"] = name
    return turns


def _turn(role: str, parts: list[Object]) -> Object:
    turn = {**parts[0], "role": role}
    for name in ("content", "reasoning"):
        turn[name] = joined((part[name] for part in parts if part.get(name)), _BETWEEN)
    turn["tool_calls"] = [call for part in parts for call in part.get("tool_calls", ())]
    return turn
