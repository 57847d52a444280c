"""How a request's tokens are chosen, and when it ends."""

import copy
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from hloserve.common.errors import HloserveError

MAX_CHOICES = 128
MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_BAD_WORDS = 1024
MAX_STRING_LENGTH = 1024  # of one stop string or bad word
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 16_384

# The fields that a model may set, and their values where neither it nor the request does.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}

_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_CHOICES),
    "max_tokens": (int, 0, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 1e-6, 1e6),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "thinking_token_budget": (int, 0, math.inf),
}
_OPTIONAL = {*NEUTRAL, "max_tokens", "seed", "logprobs", "prompt_logprobs", "thinking_token_budget"}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names are vLLM's. `None` leaves a value to the model's `generation_config.json`."""

    n: int = 1
    max_tokens: int | None = None  # 0 only scores the prompt, with `prompt_logprobs`
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | Any = None  # samplers see these two only with defaults filled in
    frequency_penalty: float | Any = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None

    # These need the tokenizer, so they reach the engine as a `Request`'s hooks.
    stop: Sequence[str] = ()  # or one string
    bad_words: Sequence[str] = ()
    structured_outputs: Any = None
    thinking_token_budget: int | None = None  # reasoning is closed after this many tokens
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _number(name, getattr(self, name), *limits)
            for name, limits in _RANGES.items()
            if getattr(self, name) is not None or name not in _OPTIONAL
        }
        checked["stop"] = _strings("stop", self.stop, MAX_STOP_STRINGS)
        checked["bad_words"] = _strings("bad_words", self.bad_words, MAX_BAD_WORDS)
        checked["logit_bias"] = _biases(self.logit_bias)
        checked["stop_token_ids"] = tuple(
            _number("an id in stop_token_ids", token_id, int, 0, math.inf)
            for token_id in _items("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        )
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise HloserveError(f"{name} is {reprlib.repr(value)}; it must be true or false")
        self._check_together()

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """Fills the numbers that are `None` from `defaults`, whose keys are field names."""
        return self.with_numbers({k: v for k, v in defaults.items() if getattr(self, k) is None})

    def with_numbers(self, numbers: Mapping[str, float]) -> Self:
        """Unlike `replace`, it shares the lists, which may be long, and checks them no more."""
        changed = copy.copy(self)
        for name, value in numbers.items():
            object.__setattr__(changed, name, _number(name, value, *_RANGES[name]))
        changed._check_together()
        return changed

    def _check_together(self) -> None:
        if self.top_p == 0:
            raise HloserveError("top_p is 0; it must be above 0 (for greedy, set temperature to 0)")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise HloserveError(
                "max_tokens is 0; it must be at least 1, unless prompt_logprobs scores the prompt"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise HloserveError(
                f"min_tokens is {self.min_tokens:,}, but max_tokens is {self.max_tokens:,}; "
                "lower min_tokens"
            )


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        noun = "a whole number" if kind is int else "a number"
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise HloserveError(f"{name} is {reprlib.repr(value)}; it must be {noun}, {bounds}")
    return kind(value)


def _items(name: str, values: Any, limit: int) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise HloserveError(f"{name} is {reprlib.repr(values)}; it must be a list")
    items = tuple(values)
    if len(items) > limit:
        raise HloserveError(f"{name} has {len(items):,} entries; the limit is {limit:,}")
    return items


def _strings(name: str, values: Any, limit: int) -> tuple[str, ...]:
    items = _items(name, [values] if isinstance(values, str) else values, limit)
    for item in items:
        if not isinstance(item, str) or not 0 < len(item) <= MAX_STRING_LENGTH:
            raise HloserveError(
                f"{name} has {reprlib.repr(item)}; each entry must be a string of 1 to "
                f"{MAX_STRING_LENGTH:,} characters"
            )
    return items


def _biases(biases: Any) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise HloserveError(f"logit_bias is {reprlib.repr(biases)}; it must map ids to numbers")
    return {
        _number("an id in logit_bias", token_id, int, 0, math.inf): _number(
            "a value in logit_bias", bias, float, -100, 100
        )
        for token_id, bias in _items("logit_bias", biases.items(), MAX_LOGIT_BIASES)
    }
