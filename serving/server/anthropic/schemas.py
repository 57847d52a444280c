"""The body of a request, and the chat that it means."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_MESSAGES, check_values
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.server.anthropic.content import message_parts, system_parts
from hloserve.serving.server.bodies import Body, Object
from hloserve.serving.server.errors import CodedError
from hloserve.serving.server.generation.schemas import (
    GenerationRequest,
    ResponseFormat,
    Strings,
    TemplateFields,
    Tools,
)
from hloserve.serving.server.generation.turns import function_tool, join_turns
from hloserve.serving.server.generation.unsupported import UNSUPPORTED_FOR_ONE_MESSAGE

_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}  # Claude Code sends it


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Object:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class MessagesRequest(GenerationRequest, TemplateFields):
    lowers_max_tokens = True
    unsupported: ClassVar = UNSUPPORTED_FOR_ONE_MESSAGE | {
        "compaction": (),
        "container": (),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "mcp_servers": ([],),
        "resumption": (),
    }

    messages: Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Any] = ""
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    stop_sequences: Strings = []
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # where it stood during its beta

    @model_validator(mode="after")
    def _refuse_thread(self) -> Self:
        """At this code, the SDK's tool runner goes on by sending the whole conversation."""
        if "thread" in (self.model_extra or {}):
            message = "thread is not supported; leave it out, and send all the messages"
            raise CodedError(400, "thread_unsupported_request", message)
        return self

    def prompts(self) -> Sequence[Prompt]:
        contents = [message.content for message in self.messages]
        check_values("system, messages and tools", [self.system, contents, self.tools])
        parts = list(system_parts(self.system))
        asked_at = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= asked_at:
                parts += message_parts(message.role, message.content, f"messages[{index}].content")
        turns = join_turns(parts)
        last = turns[-1] if turns else {}
        is_begun = last.get("role") == "assistant" and not last["tool_calls"]
        if is_begun and not last["content"]:
            turns.pop()
        chat = Chat(
            turns,
            tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_begun and bool(last["content"]),
            chat_template_kwargs=self.template_variables(),
        )
        return [chat]

    def _thinking(self) -> Object:
        """In this protocol a model thinks only if it is asked to."""
        efforts = (each.output_config.effort for each in reversed(self.messages))
        effort = next(filter(None, efforts), self.output_config.effort)
        variables = {"reasoning_effort": effort} if effort else {}
        is_asked = self.thinking is not None and self.thinking.type != "disabled"
        return variables | {"enable_thinking": is_asked} | super()._thinking()

    def _own_params(self) -> Object:
        if self.stop and self.stop_sequences:
            raise HloserveError("give only one of stop and stop_sequences")
        params: Object = {"stop": self.stop_sequences} if self.stop_sequences else {}
        if self.thinking and self.thinking.budget_tokens is not None:
            params["thinking_token_budget"] = self.thinking.budget_tokens
        return params

    def _formats(self) -> Mapping[str, ResponseFormat | None]:
        own = {"output_config.format": self.output_config.format}
        return {**super()._formats(), **own, "output_format": self.output_format}


def _tool(tool: Object, where: str) -> Object:
    if (kind := tool.get("type") or "custom") != "custom":
        raise HloserveError(
            f"{where} is Anthropic's own tool {kind!r:.60}, which is not supported; leave it out, "
            "or describe it with an input_schema"
        )
    if not isinstance(tool.get("name"), str) or not isinstance(tool.get("input_schema"), dict):
        raise HloserveError(f"{where} must have a name and an input_schema")
    if examples := tool.get("input_examples"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        tool = tool | {"description": f"{tool.get('description') or ''}\n{shown}".lstrip()}
    return function_tool(tool, tool["input_schema"])
