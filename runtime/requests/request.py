"""What goes into the engine."""

import functools
import reprlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from hloserve.common.errors import HloserveError, too_long
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.runtime.requests.tiles import Tile, check_tiles

MAX_SALT_LENGTH = 1024


class Constraint(Protocol):
    """Limits one choice's tokens, as a grammar does.

    The engine's thread alternates the two calls. It shows only final tokens, never a draft, so
    nothing is ever rolled back. An exception ends that request alone.
    """

    def allowed_tokens(self) -> np.ndarray | None:
        """An int32 mask where bit `i % 32` of word `i // 32` allows token `i`; `None` for all.

        Tokens past the mask's end are refused.
        """

    def accept(self, token_id: int) -> None:
        """Takes the chosen token, unless that is a stop token."""


class StopCheck(Protocol):
    """Watches one choice's final tokens for a stop string, under the same rules."""

    def __call__(self, token_id: int, may_stop: bool, /) -> bool:
        """Whether the choice ends with this token. `may_stop` is false within `min_tokens`."""


class BadWordIds(tuple[tuple[int, ...], ...]):
    """Words that many requests may share, and that are then checked only once."""

    @functools.cached_property
    def extremes(self) -> list[tuple[int, ...]]:
        """The empty words, and those with the lowest and the highest id."""
        if not self or not all(self):
            return [word for word in self if not word]
        return [min(self, key=min), max(self, key=max)]


@dataclass(frozen=True)
class Request:
    prompt_token_ids: Sequence[int]
    params: SamplingParams = field(default_factory=SamplingParams)
    eos_token_ids: Collection[int] = ()
    cache_salt: str | None = None  # requests share cached blocks only under the same salt
    priority: int = 0  # a lower one starts sooner, and is preempted later
    lora: str | None = None  # the name of one of the session's `lora_modules`
    tiles: Sequence[Tile] = ()  # of the prompt's images

    # The token forms of `params.bad_words`, `.structured_outputs` and `.stop`. A factory gets the
    # index of a choice, on the engine's thread, when that choice first needs it.
    bad_word_ids: Sequence[Sequence[int]] = ()
    make_constraint: Callable[[int], Constraint] | None = None
    make_stop_check: Callable[[int], StopCheck] | None = None

    export_kv: bool = False  # end with a lease on the prompt's blocks, for a decode worker
    kv_lease: Any = None  # such a lease, untrusted; if it fails, the prompt is computed here


def check_request(request: Request, vocab_size: int, max_model_len: int, pool_tokens: int) -> None:
    """Raises for a request that the engine could not serve as asked."""
    _check_length(request, max_model_len, pool_tokens)
    params, salt = request.params, request.cache_salt
    _check_ids("prompt", request.prompt_token_ids, vocab_size)
    check_tiles(request.tiles, len(request.prompt_token_ids))
    for name in ("stop_token_ids", "logit_bias"):  # `SamplingParams` has checked all but the range
        _check_ids(name, [max(getattr(params, name) or [0])], vocab_size)
    words = request.bad_word_ids
    for word in words.extremes if isinstance(words, BadWordIds) else words:
        if not len(word):
            raise HloserveError("bad_words has an entry with no tokens; remove it")
        _check_ids("bad_words", word, vocab_size)
    if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH):
        raise HloserveError(
            f"cache_salt is {reprlib.repr(salt)}; it must be a string of at most "
            f"{MAX_SALT_LENGTH:,} characters"
        )
    if type(request.priority) is not int:
        raise HloserveError(f"priority is {reprlib.repr(request.priority)}; give a whole number")
    for name, hook in (
        ("stop", request.make_stop_check),
        ("bad_words", request.bad_word_ids),
        ("structured_outputs", request.make_constraint),
    ):
        if getattr(params, name) and not hook:
            raise HloserveError(f"{name} needs a tokenizer, which the engine lacks; use LLM")


def _check_length(request: Request, max_model_len: int, pool_tokens: int) -> None:
    length, params = len(request.prompt_token_ids), request.params
    if not length:
        raise HloserveError("prompt is empty; give at least one token")
    least = 0 if params.max_tokens == 0 else max(1, params.min_tokens)
    if length + least > max_model_len:
        reply = f"min_tokens is {least:,}" if least > 1 else "the reply needs room"
        raise too_long(f"prompt has {length:,} tokens and {reply}", max_model_len)
    needed = min(length + (params.max_tokens or least), max_model_len)
    if needed > pool_tokens:
        raise HloserveError(
            f"prompt and max_tokens come to {needed:,} tokens, but the KV pool holds "
            f"{pool_tokens:,}; shorten them or raise --num_blocks"
        )


def _check_ids(name: str, token_ids: Iterable[Any], vocab_size: int) -> None:
    for token_id in token_ids:
        is_whole = type(token_id) is int or (
            isinstance(token_id, Integral) and not isinstance(token_id, bool)
        )
        if not (is_whole and 0 <= token_id < vocab_size):
            raise HloserveError(
                f"{name} has the token id {reprlib.repr(token_id)}; ids are whole numbers from 0 "
                f"to {vocab_size - 1:,}"
            )
