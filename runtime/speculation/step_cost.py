"""What a step of some tokens costs on this machine, learnt from the steps that run."""

import math
from collections import Counter

MAX_TOKENS = 256  # of a step that is measured
SETTLED = 8  # steps of one size
KEEP_PER_STEP = 0.999  # of an error, so that a size that once looked dear is tried again


class StepCost:
    """A step waits for the weights, whatever its size, until its arithmetic takes longer.

    Where that happens depends on the machine, the weights' format and, with experts, the model.
    """

    def __init__(self, free_tokens: float) -> None:
        self._free_tokens = free_tokens  # a first guess of where
        self._errors: dict[int, float] = {}  # of that guess, as a logarithm, by size
        self._counts: Counter[int] = Counter()
        self.unit_s = 0.0  # a step of one token

    def of(self, num_tokens: int) -> float:
        """The time of a step, in those of a single token."""
        return self._guess(num_tokens) / self._guess(1) * math.exp(self._error(num_tokens))

    def observe(self, num_tokens: int, seconds: float) -> None:
        """A size first learns its own error, and only then follows the machine's changing speed."""
        if num_tokens > MAX_TOKENS:
            return
        self.unit_s = self.unit_s or seconds / self.of(num_tokens)
        surprise = math.log(seconds / (self.unit_s * self.of(num_tokens)))
        surprise = min(surprise, 0.4)  # one stalled step must not move them far
        if num_tokens == 1:
            self.unit_s *= math.exp(surprise / 3)
            self._errors = {n: error * KEEP_PER_STEP for n, error in self._errors.items()}
            return
        self._counts[num_tokens] += 1
        count = min(self._counts[num_tokens], SETTLED)
        self._errors[num_tokens] = self._error(num_tokens) + surprise / count
        if count == SETTLED:
            self.unit_s *= math.exp(surprise / SETTLED)

    def _guess(self, num_tokens: int) -> float:
        share = num_tokens / self._free_tokens
        return max(1 + share / 4, 1 / 4 + share)

    def _error(self, num_tokens: int) -> float:
        """A size that has not run is like the next smaller one that has."""
        if num_tokens in self._errors:
            return self._errors[num_tokens]
        return self._errors.get(max((n for n in self._errors if n < num_tokens), default=1), 0.0)
