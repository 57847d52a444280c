"""Tells a line's request from the user's own columns, and those from misspelt fields."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

import pydantic

from hloserve.cli.batch.endpoints import endpoint_of
from hloserve.common.errors import HloserveError
from hloserve.serving.llm import LLM
from hloserve.serving.server.bodies import describe_errors
from hloserve.serving.server.generation.schemas import GenerationRequest
from hloserve.serving.server.openai.schemas import ChatRequest, CompletionRequest
from hloserve.serving.server.retrieval.schemas import REQUESTS, EmbeddingRequest, RetrievalRequest


class TextRequest(CompletionRequest):
    """A line with a `prompt` and no `url`. Its text goes through the chat template."""


_KINDS: dict[str, type[GenerationRequest]] = {"prompt": TextRequest, "messages": ChatRequest}
_FIELDS = frozenset(name for kind in _KINDS.values() for name in kind.model_fields)
_ENVELOPE = ("body", "method", "url")  # of a line in OpenAI's batch format


def own_columns(line: Mapping[str, Any], reserved: Collection[str]) -> dict[str, Any]:
    """What is no part of the request. A `reserved` name gets `input_` in front."""
    columns = _beside_body(line) | ({} if has_url(line) else _body(line))
    kept = {}
    for name, value in columns.items():
        if name not in _FIELDS:
            free = name
            while free in reserved or (free != name and free in columns):
                free = f"input_{free}"
            kept[free] = value
    return kept


def read_request(
    line: Mapping[str, Any], defaults: Mapping[str, Any], has_adapters: bool = False
) -> GenerationRequest:
    fields = {name: value for name, value in _body(line).items() if value is not None}
    if misplaced := sorted(_beside_body(line).keys() & _FIELDS):
        raise HloserveError(f'{misplaced[0]} is beside "body", where it has no effect; move it in')
    if has_url(line):
        key, kind = line["url"], endpoint_of(line).request
    elif len(keys := fields.keys() & _KINDS) == 1:
        kind = _KINDS[key := keys.pop()]
    else:
        raise HloserveError('a request needs either "prompt" or "messages"')
    for name in fields.keys() - kind.model_fields.keys():
        if name in _FIELDS:
            raise HloserveError(f'{name} has no effect with "{key}"; remove or rename it')
        # With no adapters, a line's model changes nothing, so nothing is lost by misspelling it.
        if (meant := _misspelt_field(name, kind)) and (has_adapters or meant != "model"):
            raise HloserveError(f"{name} is no field; write {meant}, or rename your own column")
    return _validated(kind, {**defaults, **fields, "stream": False})


def read_retrieval(line: Mapping[str, Any], llm: LLM) -> RetrievalRequest | None:
    """None for a line that asks for text. To an embedder, a `prompt` is a text to embed."""
    body = _body(line)
    if has_url(line) and (kind := REQUESTS.get(str(line["url"]))):
        return _validated(kind, body)
    if llm.generates or has_url(line) or body.keys() & _FIELDS - {"model", "prompt"}:
        llm.check_generates()
        return None
    if not isinstance(body.get("prompt"), str):
        raise HloserveError('a request needs a text as "prompt", or a "url" and a "body"')
    own = {name: body[name] for name in body.keys() & EmbeddingRequest.model_fields.keys()}
    return _validated(EmbeddingRequest, own | {"input": body["prompt"]})


def _validated[R: pydantic.BaseModel](kind: type[R], fields: Mapping[str, Any]) -> R:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise HloserveError(describe_errors(error.errors())[0]) from None


def has_url(line: Mapping[str, Any]) -> bool:
    """Whether it is a line of an OpenAI batch file."""
    return isinstance(line.get("body"), dict) and line.get("url") is not None


def _body(line: Mapping[str, Any]) -> dict[str, Any]:
    return line["body"] if isinstance(line.get("body"), dict) else dict(line)


def _beside_body(line: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(line.get("body"), dict):
        return {}
    return {name: value for name, value in line.items() if name not in _ENVELOPE}


@functools.lru_cache(1024)  # every line has the same columns
def _misspelt_field(name: str, kind: type[GenerationRequest]) -> str | None:
    given = _letters(name)
    for slips, field in itertools.product(range(3), kind.model_fields):
        known = _letters(field)
        if slips <= _most_slips(given, known) and _is_within(slips, given, known):
            return field
    return None


def _most_slips(given: str, known: str) -> int:
    """`step` is no misspelling of `stop`, nor is `prompt2` one of `prompt`."""
    is_another_word = len(known) <= 4 and (len(given) < 3 or set(given) - set(f"{known}s"))
    if is_another_word or re.search(r"\d", given):
        return 0
    return 2 if len(known) >= 10 else 1


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _is_within(slips: int, a: str, b: str) -> bool:
    """A slip adds, drops or changes a letter, or swaps two."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if a == b or not slips:
        return a == b
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_is_within(slips - 1, *rest) for rest in rests)
