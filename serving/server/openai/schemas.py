"""The bodies of OpenAI's requests."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import MAX_LOGIT_BIASES, MAX_LOGPROBS, SamplingParams
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.limits import MAX_MESSAGES, MAX_PROMPTS, MAX_TOOLS
from hloserve.serving.prompt.prompts import Chat, Prompt
from hloserve.serving.server.bodies import Body, ModelBody, Object
from hloserve.serving.server.openai.unsupported import refuse_unsupported

_FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items costs an error object for each
TokenIds = Annotated[list[Annotated[int, Field(strict=True)]], _FAIL_FAST]
Strings = Annotated[list[str], _FAIL_FAST]
Batch = Annotated[list[str | TokenIds], Field(fail_fast=True, max_length=MAX_PROMPTS)]


class Message(Body):
    role: str = Field(examples=["user"])
    content: str | list[Any] | None = None
    tool_calls: list[Any] | None = None


Messages = Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class JsonSchema(Body):
    schema_: Object = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Object | None = Field(None, alias="schema")  # where llama.cpp and others take it

    def structure(self) -> Object | None:
        """A schema is enforced wherever it stands."""
        given = [self.schema_, self.json_schema and self.json_schema.schema_]
        schemas = [schema for schema in given if schema]
        if len(schemas) > (self.type != "text"):
            raise HloserveError("response_format takes one schema, and none if its type is text")
        if self.type == "json_schema" and given == [None, None]:
            raise HloserveError("response_format.json_schema is missing")
        if schemas or self.type == "json_schema":
            return {"json": schemas[0] if schemas else {}}
        return {"json_object": True} if self.type == "json_object" else None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChatFields(Body):
    messages: Messages = []
    tools: Annotated[list[Object], Field(fail_fast=True, max_length=MAX_TOOLS)] = []
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    documents: Annotated[list[Object], Field(fail_fast=True, max_length=MAX_MESSAGES)] = []

    def chat(self) -> Chat:
        variables: Object = {"documents": self.documents} if self.documents else {}
        variables |= self._thinking()
        return Chat(
            [dict(message) for message in self.messages],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )

    def _thinking(self) -> Object:
        """The template's variables for reasoning, from the forms that other servers take too."""
        effort, enabled = self.reasoning_effort, None
        match self.model_extra:
            case {"reasoning": {"effort": str(nested)}}:
                effort = effort or nested
        match self.model_extra:
            case {"think": bool(flag)} | {"reasoning": {"enabled": bool(flag)}}:
                enabled = flag
            case {"thinking": {"type": "enabled" | "disabled" as kind}}:
                enabled = kind == "enabled"
        variables: Object = {}
        if effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        enabled = enabled if self.enable_thinking is None else self.enable_thinking
        return variables if enabled is None else variables | {"enable_thinking": enabled}


class GenerationRequest(ModelBody):
    """The fields that both endpoints share. `SamplingParams` checks their ranges."""

    max_tokens_if_unset: ClassVar[int | None] = None

    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Object = Field({}, max_length=MAX_LOGIT_BIASES, examples=[{"42": -100}])
    bad_words: Strings = []
    stop: str | Strings = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    echo: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = Field(None, examples=[{"choice": ["yes", "no"]}])
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    priority: int = 0
    kv_transfer_params: Object = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_unsupported(self.model_extra or {})
        if self.best_of not in (None, 1, self.n):
            raise HloserveError("best_of is not supported; ask for n choices, with logprobs")
        if self.stream and self.prompt_logprobs is not None:
            raise HloserveError("prompt_logprobs cannot be streamed; set stream to false")
        return self

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        given: Object = {f.name: getattr(self, f.name, None) for f in fields(SamplingParams)}
        if not all(key.removeprefix("-").isdecimal() and len(key) < 20 for key in self.logit_bias):
            raise HloserveError('logit_bias must map token ids to numbers, as in {"42": -100}')
        given["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()} or None
        given["stop"] = self.stop or ()
        given["structured_outputs"] = self._structure()
        if self.max_completion_tokens is not None:
            if self.max_completion_tokens < 1:
                raise HloserveError("max_completion_tokens must be at least 1")
            given["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**given | self._logprob_fields())

    def _logprob_fields(self) -> Object:
        raise NotImplementedError

    def _structure(self) -> StructuredOutputs | None:
        names = ("json", "regex", "choice", "grammar")
        asked = [{n: value} for n in names if (value := getattr(self, f"guided_{n}")) is not None]
        asked += [self.structured_outputs] if self.structured_outputs else []
        if structure := self.response_format and self.response_format.structure():
            asked.append(structure)
        if len(asked) > 1:
            raise HloserveError("give only one of response_format, structured_outputs and guided_*")
        return StructuredOutputs.of(asked[0]) if asked else None


class CompletionRequest(GenerationRequest):
    max_tokens_if_unset = 16  # as at OpenAI

    prompt: str | TokenIds | Batch
    logprobs: int | None = None

    def prompts(self) -> Sequence[Prompt]:
        prompt: Any = self.prompt
        is_batch = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
        return prompt if is_batch else [prompt]

    def _logprob_fields(self) -> Object:
        scores_prompt = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        if not scores_prompt or self.prompt_logprobs is not None:
            return {}
        return {"prompt_logprobs": self.logprobs or 0}


class ChatRequest(GenerationRequest, ChatFields):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def prompts(self) -> Sequence[Prompt]:
        if self.echo:
            raise HloserveError("echo is not supported in chat; use /v1/completions")
        return [self.chat()]

    def _logprob_fields(self) -> Object:
        if not 0 <= self.top_logprobs <= (MAX_LOGPROBS if self.logprobs else 0):
            raise HloserveError(f"top_logprobs must be 0 to {MAX_LOGPROBS}, with logprobs true")
        return {"logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeRequest(ModelBody, ChatFields):
    prompt: str | TokenIds | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelBody):
    tokens: TokenIds
