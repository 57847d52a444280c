"""A request in progress, and each of its `n` choices."""

import hashlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.runtime.decoding.bad_words import BadWords
from hloserve.runtime.requests.outputs import FinishReason, Output, Timings, TokenLogprobs
from hloserve.runtime.requests.request import Constraint, Request, StopCheck
from hloserve.runtime.requests.sampling_params import NEUTRAL
from hloserve.runtime.sampling.sampler import NO_TOKEN, Draw, bias_arrays
from hloserve.runtime.scheduling.sequence import TokenSequence


class ChoiceGroup:
    """What a request's choices share."""

    def __init__(
        self,
        request: Request,
        on_output: Callable[[Output], None],
        max_tokens: int,
        root: bytes,
        bad_words: BadWords | None = None,
        caller: object = None,
        adapter: tuple[int, bytes] = (0, b""),
    ) -> None:
        self.adapter_id, self.adapter_digest = adapter
        self.bad_words, self.caller = bad_words, caller
        # A copy, so that the caller's later changes cannot undo the checks.
        self.request = replace(request, prompt_token_ids=tuple(request.prompt_token_ids))
        self.on_output, self.max_tokens, self.root = on_output, max_tokens, root
        self.params = params = request.params.with_defaults(NEUTRAL)
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        eos_token_ids = () if params.ignore_eos else request.eos_token_ids
        self.stop_token_ids = frozenset((*params.stop_token_ids, *eos_token_ids))
        self.has_hooks = bool(
            request.make_constraint or request.make_stop_check or request.bad_word_ids
        )
        self.bias = bias_arrays(params)
        self.arrived_s = time.perf_counter()
        self.cached_tokens: int | None = None  # known once it first runs
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.kv_lease = request.kv_lease  # until it has been tried
        self.choices = [ChoiceState(self, index) for index in range(params.n)]


class ChoiceState:
    """One reply. Choice 0 computes the prompt; the others start after it, and share its blocks."""

    def __init__(self, group: ChoiceGroup, index: int) -> None:
        self.group, self.index = group, index
        self.sequence: TokenSequence  # from `start`
        self.started = False
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.scheduled_s: float | None = None
        self.new_logprobs: list[TokenLogprobs] = []
        self.features: dict[bytes, np.ndarray] = {}  # of its next tiles, by their digests
        self.hooks_s = 0.0  # spent on its tokens by the host, since the engine last asked
        self.done = False  # its last output has gone
        self._key = int.from_bytes(hashlib.sha256(f"{group.seed} {index}".encode()).digest()[:8])
        self._new_token_ids: list[int] = []
        self._first_token_s: float | None = None
        self._stop_token_id: int | None = None
        self._has_output = False
        self._constraint: Constraint | None = None
        self._stop_check: StopCheck | None = None

    def start(self) -> TokenSequence:
        group, request = self.group, self.group.request
        scores = group.params.prompt_logprobs is not None and self.index == 0
        self.sequence = TokenSequence(
            request.prompt_token_ids,
            group.root,
            scores,
            request.priority,
            group.caller,
            request.tiles,
        )
        self.started = True
        return self.sequence

    @property
    def num_generated(self) -> int:
        return len(self.sequence.token_ids) - self.group.num_prompt_tokens

    @property
    def has_news(self) -> bool:
        return bool(self._new_token_ids or self.finish_reason)

    def draw(self, row: int) -> Draw:
        """Describes the next token. It calls the request's hooks, so it may raise anything."""
        make_constraint = self.group.request.make_constraint
        if make_constraint and self._constraint is None:
            self._constraint = make_constraint(self.index)
        mask = None if self._constraint is None else self._constraint.allowed_tokens()
        if mask is not None:
            mask = np.frombuffer(mask.tobytes(), np.uint8)  # the hook may reuse its array
            if not mask.size:
                raise HloserveError("the constraint's mask is empty; allow at least one token")
        return self.draw_after(self.sequence.token_ids, row, mask)

    def draw_after(self, token_ids: Any, row: int, mask: np.ndarray | None = None) -> Draw:
        """Describes the token after `token_ids`, which may end in a draft."""
        group = self.group
        banned = group.bad_words.after(token_ids) if group.bad_words else []
        if len(token_ids) - group.num_prompt_tokens < group.params.min_tokens:
            banned += group.stop_token_ids
        return Draw(
            row,
            group.params,
            self._key,
            token_ids,
            group.num_prompt_tokens,
            banned,
            mask,
            group.bias,
        )

    def accept(self, token_id: int) -> None:
        """Appends a final token, and sees whether it ends the choice. It calls hooks too."""
        group = self.group
        if token_id == NO_TOKEN:
            raise HloserveError(
                "no token can come next: the model's logits are not finite, or "
                "structured_outputs, bad_words and min_tokens together forbid every token"
            )
        self.sequence.token_ids.append(token_id)
        self._new_token_ids.append(token_id)
        self._first_token_s = self._first_token_s or time.perf_counter()
        if token_id in group.stop_token_ids:
            self.finish_reason, self._stop_token_id = "stop", token_id
            return
        if self._constraint is not None:
            self._constraint.accept(token_id)
        if group.request.make_stop_check and self._stop_check is None:
            self._stop_check = group.request.make_stop_check(self.index)
        may_stop = self.num_generated > group.params.min_tokens
        if self._stop_check is not None and self._stop_check(token_id, may_stop):
            self.finish_reason = "stop"
        elif self.num_generated >= group.max_tokens:
            self.finish_reason = "length"

    def record(self, scored: TokenLogprobs, of_prompt: bool) -> None:
        if math.isnan(scored.logprob):
            self.fail(HloserveError("the model's logits are not finite; check its weights"))
        else:
            (self.group.prompt_logprobs if of_prompt else self.new_logprobs).append(scored)

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error
        self._new_token_ids, self.new_logprobs = [], []

    def take_output(self, kv_lease: dict[str, Any] | None = None) -> Output:
        group, timings = self.group, None
        if self.finish_reason:
            self.done = True
            now = time.perf_counter()
            timings = Timings(group.arrived_s, self.scheduled_s, self._first_token_s, now)
        with_prompt = group.params.prompt_logprobs is not None and not self._has_output
        output = Output(
            index=self.index,
            token_ids=tuple(self._new_token_ids),
            logprobs=None if group.params.logprobs is None else tuple(self.new_logprobs),
            prompt_logprobs=tuple(group.prompt_logprobs) if with_prompt else None,
            cached_tokens=group.cached_tokens or 0,
            finish_reason=self.finish_reason,
            stop_token_id=self._stop_token_id,
            timings=timings,
            kv_lease=kv_lease,
            error=self.error,
        )
        self._new_token_ids, self.new_logprobs, self._has_output = [], [], True
        return output
