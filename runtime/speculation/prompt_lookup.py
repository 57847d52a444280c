"""Drafts by copying what followed the last few tokens when they came before."""

import itertools
from array import array
from collections.abc import Mapping, Sequence

from hloserve.runtime.decoding.state import ChoiceState

MATCH_LENGTHS = (2, 3, 5, 9)  # the longest that occurs wins
WINDOW = 32_768  # tokens searched, which bounds the time that a step spends here


class PromptLookup:
    round_cost = 0.0

    def propose(self, lengths: Mapping[ChoiceState, int]) -> Mapping[ChoiceState, Sequence[int]]:
        return {choice: look_up(choice.sequence.token_ids, n) for choice, n in lengths.items()}

    def forget(self, choice: ChoiceState) -> None:
        """It keeps nothing."""

    def close(self) -> None:
        """It keeps nothing."""


def look_up(token_ids: array, count: int) -> list[int]:
    """Continues the latest occurrence of the longest match, or returns nothing."""
    token_ids = token_ids[-WINDOW:]
    text, width = token_ids.tobytes(), token_ids.itemsize
    end = len(text) - width  # of the part to search; a longer match ends no later than a shorter
    follower = len(token_ids)
    for length in MATCH_LENGTHS:
        tail = text[-length * width :]
        start = text.rfind(tail, 0, end)
        while start > 0 and start % width:  # it began inside a token
            start = text.rfind(tail, 0, start + len(tail) - 1)
        if start < 0:
            break
        end = start + len(tail)
        follower = end // width
    # A match that runs into the end of the text is a repetition, which is assumed to go on.
    return list(itertools.islice(itertools.cycle(token_ids[follower : follower + count]), count))
