"""Decides from `tools` and `tool_choice` which calls a reply may or must make."""

from collections.abc import Mapping, Sequence
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving import limits
from hloserve.serving.dialects.reply_parser import ToolUse

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def as_json_schema(schema: Any) -> Any:
    """A pydantic class gives its schema, and anything else is left as it is."""
    if not (isinstance(schema, type) and hasattr(schema, "model_json_schema")):
        return schema
    try:
        return schema.model_json_schema()
    except (TypeError, RuntimeError) as error:  # pydantic's errors for what JSON cannot hold
        raise HloserveError(f"{schema.__name__} has no JSON schema: {error!s:.200}") from None


def with_json_schemas(tools: Any) -> Any:
    """The tools, with any pydantic class among their `parameters` as its schema."""

    def converted(tool: Any) -> Any:
        match tool:
            case {"function": {"parameters": type() as model} as function}:
                return {**tool, "function": {**function, "parameters": as_json_schema(model)}}
        return tool

    return list(map(converted, tools)) if isinstance(tools, list | tuple) else tools


def plan_tool_use(
    tools: Sequence[Tool] | None, choice: ToolChoice | None = None, parallel: bool = True
) -> ToolUse | None:
    """`None` if the reply is plain text."""
    if tools and (not isinstance(tools, list | tuple) or len(tools) > limits.MAX_TOOLS):
        raise HloserveError(f"tools must be a list of at most {limits.MAX_TOOLS} tools")
    functions = {
        f["name"]: f for i, t in enumerate(tools or ()) if (f := _function(t, f"tools[{i}]"))
    }
    names, narrowed = list(functions), False
    match choice:
        case "none":
            return None
        case None | "auto" | "required":
            required = choice == "required"
        case {"function": {"name": str(name)}}:
            names, required, parallel = [name], True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = [_function(tool, "tool_choice.allowed_tools")["name"] for tool in allowed]
            required, narrowed = mode == "required", True
        case _:
            raise HloserveError(
                'tool_choice must be "auto", "none", "required" or '
                '{"type": "function", "function": {"name": …}}'
            )
    for name in names:
        if name not in functions:
            raise HloserveError(f"tool_choice names {name!r:.80}, which is not among the tools")
    if not names:
        if required:
            raise HloserveError("tool_choice requires a call, but there are no tools")
        return None
    strict = frozenset(name for name in names if functions[name].get("strict"))
    return ToolUse(
        schemas={name: _arguments_schema(functions[name]) for name in names},
        strict=strict,
        required=required,
        enforced=required or narrowed or bool(strict),
        parallel=parallel,
    )


def _function(tool: Any, where: str) -> Mapping[str, Any]:
    match tool:
        case {"function": {"name": str(name)} as function} if name:
            if isinstance(function.get("parameters") or {}, Mapping):
                return function
            raise HloserveError(f"{where}.function.parameters must be a JSON schema object")
    raise HloserveError(f'{where} must be like {{"type": "function", "function": {{"name": …}}}}')


def _arguments_schema(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Arguments are an object, with only the listed properties unless the schema lets more in."""
    schema = function.get("parameters") or _NO_ARGUMENTS
    lists_all = "properties" in schema and not {"allOf", "anyOf", "oneOf", "$ref"} & schema.keys()
    return {**({"additionalProperties": False} if lists_all else {}), **schema, "type": "object"}
