"""Shows the model every kind of tool as a function."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.turns import checked_name, function_tool


@dataclass(frozen=True)
class Tool:
    name: str
    namespace: str | None
    is_custom: bool  # it takes one text, which the model sees as the argument `input`
    function: Object


def full_name(item: Object) -> str:
    """The name that the model knows, of a tool, a call or a choice of one."""
    namespace, name = item.get("namespace"), item.get("name")
    return checked_name(f"{namespace}__{name}" if namespace else str(name))


def read_tools(tools: Sequence[Object]) -> dict[str, Tool]:
    """By their full names."""
    found: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        for tool in _tools(given, None, f"tools[{index}]"):
            if found.setdefault(name := tool.function["function"]["name"], tool) is not tool:
                raise HloserveError(f"two tools are named {name!r:.80}; rename one")
    return found


def _tools(tool: Any, namespace: str | None, where: str) -> Iterator[Tool]:
    match tool:
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            shown = tool | {"name": full_name({"name": name, "namespace": namespace})}
            is_custom = kind == "custom"
            function = (
                _custom(shown, where) if is_custom else function_tool(shown, tool.get("parameters"))
            )
            yield Tool(name, namespace, is_custom, function)
        case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
            for index, each in enumerate(inner):
                yield from _tools(each, name, f"{where}.tools[{index}]")
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            raise HloserveError(
                f"{where} is the hosted tool {kind!r:.60}, which is not supported; leave it out, "
                "or offer it as a function"
            )
        case _:
            raise HloserveError(f'{where} must be like {{"type": "function", "name": …}}')


def _custom(tool: Object, where: str) -> Object:
    text: Object = {"type": "string"}
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(definition)}:
            text["pattern"] = f"^({definition})$"
        case {"type": "grammar", "syntax": "lark", "definition": str(definition)}:
            # A mask cannot follow a grammar through the escapes of a JSON string.
            text["description"] = f"It must follow this Lark grammar:\n{definition}"
        case _:
            raise HloserveError(f"{where}.format must be text, or a lark or regex grammar")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(tool | {"strict": "pattern" in text}, schema)


def custom_input(arguments: str) -> str:
    """Arguments of another form go to the tool as they are, and its error corrects the model."""
    with suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case {"input": str(text)}:
                text.encode()  # an escape can spell half a character
                return text
    return arguments


def chat_choice(choice: str | Object) -> str | Object:
    match choice:
        case str():
            return choice
        case {"type": "function" | "custom", "name": str()}:
            return {"type": "function", "function": {"name": full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            return {"allowed_tools": {"mode": mode, "tools": list(map(chat_choice, allowed))}}
    raise HloserveError(
        'tool_choice must be "auto", "none", "required", {"type": "function", "name": …} or '
        "allowed_tools; hosted tools are not supported"
    )
