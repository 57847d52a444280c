"""The body of a request, and the chat that it means."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import check_values
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.server.bodies import Body, Object
from hloserve.serving.server.generation.schemas import (
    GenerationRequest,
    ResponseFormat,
    Strings,
    TemplateFields,
    Tools,
)
from hloserve.serving.server.generation.turns import join_turns
from hloserve.serving.server.generation.unsupported import (
    UNSUPPORTED,
    UNSUPPORTED_FOR_ONE_MESSAGE,
    refuse_unsupported,
)
from hloserve.serving.server.responses.items import input_parts, part_of
from hloserve.serving.server.responses.store import Store
from hloserve.serving.server.responses.tools import Tool, chat_choice, read_tools


class Text(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class Reasoning(Body):
    effort: str | None = None


class ResponsesRequest(GenerationRequest, TemplateFields):
    lowers_max_tokens = True
    unsupported: ClassVar = UNSUPPORTED_FOR_ONE_MESSAGE | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Tools = []
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Strings = []
    metadata: Object = {}

    _store: Store = PrivateAttr(default_factory=Store)

    @model_validator(mode="after")
    def _refuse_nested(self) -> Self:
        refuse_unsupported(self.text.model_extra or {}, UNSUPPORTED)
        if "message.output_text.logprobs" in self.include:
            raise HloserveError("include: logprobs are not supported; use /v1/chat/completions")
        return self

    def with_store(self, store: Store) -> Self:
        """Without one, the request has a store of its own, and so nothing to refer to."""
        self._store = store
        return self

    def keep(self, response: Object) -> None:
        if self.store:
            self._store.put(response, [*self._conversation, *map(part_of, response["output"])])

    @cached_property
    def _conversation(self) -> list[Object]:
        """All but the instructions, which a later response does not inherit."""
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        check_values("input and tools", [items, self.tools])
        before = self.previous_response_id
        parts = self._store.conversation(before) if before else []
        return parts + input_parts(items, self._store)

    @cached_property
    def named_tools(self) -> dict[str, Tool]:
        return read_tools(self.tools)

    def prompts(self) -> Sequence[Prompt]:
        if not self._conversation:
            raise HloserveError("input is empty; give a text, or a list of items")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat(
            join_turns([*opening, *self._conversation]),
            tools=[tool.function for tool in self.named_tools.values()],
            tool_choice=chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.template_variables(),
        )
        return [chat]

    def _effort(self) -> str | None:
        return self.reasoning.effort or super()._effort()

    def _own_params(self) -> Object:
        return {"max_tokens": self.max_output_tokens} if self.max_output_tokens else {}

    def _formats(self) -> Mapping[str, ResponseFormat | None]:
        return {**super()._formats(), "text.format": self.text.format}
