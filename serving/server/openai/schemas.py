"""The bodies of OpenAI's requests."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import MAX_LOGPROBS
from hloserve.serving.limits import MAX_MESSAGES, MAX_PROMPTS
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.server.bodies import Body, ModelBody, Object
from hloserve.serving.server.generation.schemas import (
    GenerationRequest,
    TemplateFields,
    TokenIds,
    Tools,
)

Batch = Annotated[list[str | TokenIds], Field(fail_fast=True, max_length=MAX_PROMPTS)]


class Message(Body):
    role: str = Field(examples=["user"])
    content: str | list[Any] | None = None
    tool_calls: list[Any] | None = None


Messages = Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChatFields(TemplateFields):
    messages: Messages = []
    tools: Tools = []
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        return Chat(
            [dict(message) for message in self.messages],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.template_variables(),
        )


class ChoicesRequest(GenerationRequest):
    """The fields that both endpoints share."""

    n: int = 1
    best_of: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise HloserveError("best_of is not supported; ask for n choices, with logprobs")
        if self.stream and self.prompt_logprobs is not None:
            raise HloserveError("prompt_logprobs cannot be streamed; set stream to false")
        return self


class CompletionRequest(ChoicesRequest):
    max_tokens_if_unset = 16  # as at OpenAI

    prompt: str | TokenIds | Batch
    logprobs: int | None = None

    def prompts(self) -> Sequence[Prompt]:
        prompt: Any = self.prompt
        is_batch = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
        return prompt if is_batch else [prompt]

    def num_prompts(self) -> int:
        return len(self.prompts())

    def _own_params(self) -> Object:
        scores_prompt = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        if not scores_prompt or self.prompt_logprobs is not None:
            return {}
        return {"prompt_logprobs": self.logprobs or 0}


class ChatRequest(ChoicesRequest, ChatFields):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def prompts(self) -> Sequence[Prompt]:
        if self.echo:
            raise HloserveError("echo is not supported in chat; use /v1/completions")
        return [self.chat()]

    def _own_params(self) -> Object:
        if not 0 <= self.top_logprobs <= (MAX_LOGPROBS if self.logprobs else 0):
            raise HloserveError(f"top_logprobs must be 0 to {MAX_LOGPROBS}, with logprobs true")
        return {"logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeRequest(ModelBody, ChatFields):
    prompt: str | TokenIds | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelBody):
    tokens: TokenIds
