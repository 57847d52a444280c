"""What guesses next tokens. A wrong guess costs time, and never changes an output."""

import bisect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.sampling.sampler import NO_TOKEN, Draw, Query, Sampler

Drafts = Mapping[ChoiceState, Sequence[int]]

# A model's lead for its token over the next best, in nats, and the chance of each band at first.
_LEADS = (-1, 0, 0.25, 0.5, 1, 2, 4)
_CHANCES = (0.5, 0.55, 0.5, 0.6, 0.75, 0.9, 0.95, 0.97)


class Guess(NamedTuple):
    token_id: int
    kind: Hashable  # guesses of one kind are right about equally often
    chance: float  # that it is right, until some of its kind have been checked


class Proposer(Protocol):
    @property
    def round_cost(self) -> float | None:
        """About what `guess` takes, in steps of the model; None while it cannot guess."""

    def guess(self, drafts: Drafts) -> Mapping[ChoiceState, Guess]:
        """The token after each choice's draft so far. It may leave any choice out.

        A step's first call for a choice has an empty draft, and each later one adds the last guess.
        """

    def forget(self, choice: ChoiceState) -> None: ...

    def close(self) -> None: ...


def draw_guesses(
    sampler: Sampler, logits: Any, draws: Mapping[ChoiceState, Draw]
) -> dict[ChoiceState, Guess]:
    """Samples with each choice's own parameters and key, so that the guesses tend to match."""
    token_ids = sampler.sample(logits, list(draws.values()))
    drawn = {c: token for c, token in zip(draws, token_ids, strict=True) if token != NO_TOKEN}
    scores = sampler.score(logits, [Query(draws[c].row, token, 2) for c, token in drawn.items()])
    guesses = {}
    for (choice, token_id), scored in zip(drawn.items(), scores, strict=True):
        rival = next((logprob for other, logprob in scored.top if other != token_id), 0)
        band = bisect.bisect(_LEADS, scored.logprob - rival)
        is_greedy = not draws[choice].params.temperature
        guesses[choice] = Guess(token_id, (is_greedy, band), _CHANCES[band])
    return guesses
