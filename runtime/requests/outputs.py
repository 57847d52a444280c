"""What comes out of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The model's own log-probabilities, before temperature, penalties and masks. All finite."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first


@dataclass(frozen=True, slots=True)
class Timings:
    """Moments on the clock of `time.perf_counter`, each stamped once. `None` if never reached."""

    arrived_s: float
    scheduled_s: float | None
    first_token_s: float | None
    finished_s: float


@dataclass(frozen=True, slots=True)
class Output:
    """What one choice has made since its previous output. Its last has a `finish_reason`."""

    index: int
    token_ids: tuple[int, ...]  # a stop token is included
    logprobs: tuple[TokenLogprobs, ...] | None = None  # one a token, if asked for
    # On a choice's first output, if asked for: one for each prompt token after the first.
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None
    cached_tokens: int = 0  # prompt tokens that the request's first choice did not compute

    finish_reason: FinishReason | None = None
    stop_token_id: int | None = None  # the EOS or stop token that ended it
    timings: Timings | None = None
    kv_lease: dict[str, Any] | None = None  # on choice 0, for `export_kv` with a block to export
    error: Exception | None = None  # why `finish_reason` is "error"


def join_outputs(outputs: Sequence[Output]) -> Output:
    """Merges one choice's outputs, in order."""
    first, last = outputs[0], outputs[-1]
    logprobs = tuple(entry for output in outputs for entry in output.logprobs or ())
    return replace(
        last,
        token_ids=tuple(token_id for output in outputs for token_id in output.token_ids),
        logprobs=None if first.logprobs is None else logprobs,
        prompt_logprobs=first.prompt_logprobs,
    )


@dataclass(frozen=True)
class EngineStats:
    # At this moment. A request with `n` choices counts `n` times.
    running: int
    waiting: int
    used_blocks: int  # of all kinds; a state's slot counts as one
    num_blocks: int
    live_leases: int
    transfers_in_flight: int

    # Since the start.
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of `prompt_tokens`: from the prefix cache, a tier or a peer
    computed_tokens: int = 0  # all that the model ran: prompts, recomputation, decodes and drafts
    generated_tokens: int = 0
    encoded_image_tokens: int = 0  # that the vision program made
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    kv_sent_bytes: int = 0
    kv_received_bytes: int = 0
    kv_fallbacks: int = 0  # requests whose lease failed, so that their prompt was computed here
    kv_tier_tokens: int = 0  # restored from host memory or disk
