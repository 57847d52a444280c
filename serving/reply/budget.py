"""Closes a thought that has used up its `thinking_token_budget`."""

import numpy as np

from hloserve.runtime.requests.request import Constraint
from hloserve.serving.reply.reader import ReplyText


class ThinkingBudget:
    """A `Constraint` that forces the closing tag's tokens, and otherwise leaves it to `grammar`."""

    def __init__(
        self, text: ReplyText, budget: int, closing_ids: list[int], grammar: Constraint | None
    ) -> None:
        self._text, self._closing_ids, self._grammar = text, closing_ids, grammar
        self._num_left = budget
        self._num_forced = 0
        self._is_forcing = False

    def allowed_tokens(self) -> np.ndarray | None:
        mask = self._grammar.allowed_tokens() if self._grammar else None
        self._is_forcing = self._text.is_thinking and self._num_left <= 0
        if not self._is_forcing:
            return mask
        word, bit = divmod(self._closing_ids[self._num_forced % len(self._closing_ids)], 32)
        if mask is not None and not mask[word] >> bit & 1:  # a character must be finished first
            self._is_forcing = False
            return mask
        forced = np.zeros(word + 1, np.uint32)
        forced[word] = 1 << bit
        return forced.view(np.int32)

    def accept(self, token_id: int) -> None:
        if self._grammar:
            self._grammar.accept(token_id)
        self._num_left -= self._text.is_thinking
        self._num_forced = self._num_forced + 1 if self._is_forcing else 0
        self._text.push(token_id, may_stop=False)
