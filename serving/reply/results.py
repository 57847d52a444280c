"""What a caller gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hloserve.runtime.requests.outputs import FinishReason, Timings
from hloserve.serving.dialects.tool_parser import ToolCall


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probability of a token, before temperature, penalties and masks."""

    token_id: int
    token: str
    bytes: bytes
    logprob: float
    top: tuple[Logprob, ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True, slots=True)
class Choice:
    """One reply to a prompt, or a streamed piece of one. The last piece has a `finish_reason`."""

    prompt_index: int
    index: int  # among the prompt's `n` choices
    text: str
    token_ids: tuple[int, ...]  # with the token that ended the reply, which `text` leaves out
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] | None = None
    prompt_logprobs: tuple[Logprob | None, ...] | None = None  # the first token has none
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token; `None` for EOS
    timings: Timings | None = None
    kv_lease: dict[str, Any] | None = field(default=None, repr=False)
    reasoning_tokens: int = 0  # how many of `token_ids` are reasoning or its tags; pieces add up


@dataclass(frozen=True)
class Result(Choice):
    """Everything made for one prompt. The fields of `Choice` are those of the first choice."""

    prompt_token_ids: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, prompt_token_ids: Sequence[int], choices: Iterable[Choice]) -> Result:
        ordered = tuple(sorted(choices, key=lambda choice: choice.index))
        first = {name: getattr(ordered[0], name) for name in Choice.__dataclass_fields__}
        return cls(**first, prompt_token_ids=tuple(prompt_token_ids), choices=ordered)
