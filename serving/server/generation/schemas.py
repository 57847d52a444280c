"""The fields that a generation request has in every protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import MAX_LOGIT_BIASES, SamplingParams
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.limits import MAX_MESSAGES, MAX_TOOLS
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.server.bodies import Body, ModelBody, Object
from hloserve.serving.server.generation.unsupported import UNSUPPORTED, refuse_unsupported

_FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items costs an error object for each
TokenIds = Annotated[list[Annotated[int, Field(strict=True)]], _FAIL_FAST]
Strings = Annotated[list[str], _FAIL_FAST]
Tools = Annotated[list[Object], Field(fail_fast=True, max_length=MAX_TOOLS)]

# Other servers' names, each with ours and the values that mean "not set". A later one wins.
_ALIASES: dict[str, tuple[str, tuple[int, ...]]] = {
    "repeat_penalty": ("repetition_penalty", ()),
    "n_predict": ("max_tokens", (-1, -2)),
    "max_new_tokens": ("max_tokens", ()),
    "thinking_budget": ("thinking_token_budget", (-1,)),
    "reasoning_budget": ("thinking_token_budget", (-1,)),
}


class JsonSchema(Body):
    schema_: Object = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Object | None = Field(default=None, alias="schema")  # where llama.cpp has it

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


class TemplateFields(Body):
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    documents: Annotated[list[Object], Field(fail_fast=True, max_length=MAX_MESSAGES)] = []

    def template_variables(self) -> Object:
        variables: Object = {"documents": self.documents} if self.documents else {}
        return variables | self._thinking() | self.chat_template_kwargs

    def _effort(self) -> str | None:
        match self.model_extra:
            case {"reasoning": {"effort": str(nested)}}:
                return self.reasoning_effort or nested
        return self.reasoning_effort

    def _thinking(self) -> Object:
        """The template's variables for reasoning, from the forms that other servers take too."""
        effort, enabled = self._effort(), None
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
    """`SamplingParams` checks the ranges."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = UNSUPPORTED
    max_tokens_if_unset: ClassVar[int | None] = None
    lowers_max_tokens: ClassVar[bool] = False  # to what fits, where others refuse the request

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    thinking_token_budget: int | None = None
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

    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = Field(None, examples=[{"choice": ["yes", "no"]}])
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    repeat_penalty: float | None = None
    n_predict: int | None = None
    max_new_tokens: int | None = None
    thinking_budget: int | None = None
    reasoning_budget: int | None = None
    grammar: str = ""
    json_schema: Object | str | None = None

    stream: bool = False
    cache_salt: str | None = None
    priority: int = 0
    kv_transfer_params: Object = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_unsupported(self.model_extra or {}, self.unsupported)
        return self

    def prompts(self) -> Sequence[Prompt]:
        """It may take as long as the body is large, so the event loop does not call it."""
        raise NotImplementedError

    def num_prompts(self) -> int:
        return 1

    def sampling_params(self) -> SamplingParams:
        names = type(self).model_fields.keys() & {field.name for field in fields(SamplingParams)}
        given: Object = {name: getattr(self, name) for name in names}
        if not all(key.removeprefix("-").isdecimal() and len(key) < 20 for key in self.logit_bias):
            raise HloserveError('logit_bias must map token ids to numbers, as in {"42": -100}')
        given["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()} or None
        given["stop"] = self.stop or ()
        given["structured_outputs"] = self._structure()
        match self.model_extra:
            case {"thinking": {"budget_tokens": budget}} if budget is not None:
                given["thinking_token_budget"] = budget
        for alias, (name, unset) in _ALIASES.items():
            if (value := getattr(self, alias)) not in (None, *unset):
                given[name] = value
        if self.max_completion_tokens is not None:
            if self.max_completion_tokens < 1:
                raise HloserveError("max_completion_tokens must be at least 1")
            given["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**given | self._own_params())

    def _own_params(self) -> Object:
        """The fields of `SamplingParams` that the protocol spells in a way of its own."""
        return {}

    def _formats(self) -> Mapping[str, ResponseFormat | None]:
        """By the name of the field that holds each."""
        return {"response_format": self.response_format}

    def _structure(self) -> StructuredOutputs | None:
        given = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
        given |= {"json_schema": "json"} | ({"grammar": "grammar"} if self.grammar else {})
        asked: Object = {
            name: {kind: value}
            for name, kind in given.items()
            if (value := getattr(self, name)) is not None
        }
        asked |= {name: form and form.structure() for name, form in self._formats().items()}
        asked["structured_outputs"] = self.structured_outputs
        names = [name for name, structure in asked.items() if structure]
        if len(names) > 1:
            raise HloserveError(f"give only one of {' and '.join(names)}")
        return StructuredOutputs.of(asked[names[0]]) if names else None
