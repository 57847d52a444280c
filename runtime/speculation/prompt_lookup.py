"""Drafts by copying what followed the last few tokens when they came before."""

from array import array
from collections.abc import Mapping

from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.speculation.proposer import Drafts, Guess

# The lengths of match that are tried, with the chance that each is taken to have at first.
MATCH_LENGTHS = {2: 0.25, 3: 0.4, 5: 0.6, 9: 0.8, 17: 0.9}
WINDOW = 32_768  # tokens searched, which bounds the time that a step spends here


class PromptLookup:
    round_cost = 0.0

    def __init__(self) -> None:
        self._found: dict[ChoiceState, tuple[int, int]] = {}

    def guess(self, drafts: Drafts) -> Mapping[ChoiceState, Guess]:
        guesses = {}
        for choice, draft in drafts.items():
            token_ids = choice.sequence.token_ids
            if not draft:
                self._found[choice] = look_up(token_ids)
            distance, matched = self._found[choice]
            if matched:
                # A match that runs into the end of the text is a repetition, which may go on.
                token_id = token_ids[len(draft) % distance - distance]
                length = max(each for each in MATCH_LENGTHS if each <= matched + len(draft))
                guesses[choice] = Guess(token_id, length, MATCH_LENGTHS[length])
        return guesses

    def forget(self, choice: ChoiceState) -> None:
        self._found.pop(choice, None)

    def close(self) -> None:
        """It holds nothing."""


def look_up(token_ids: array) -> tuple[int, int]:
    """How far back the latest occurrence of the longest match ends, and its length, or 0."""
    token_ids = token_ids[-WINDOW:]
    text, width = token_ids.tobytes(), token_ids.itemsize
    end = len(text) - width  # of the part to search; a longer match ends no later than a shorter
    found = 0, 0
    for length in MATCH_LENGTHS:
        tail = text[-length * width :]
        start = text.rfind(tail, 0, end)
        while start > 0 and start % width:  # it began inside a token
            start = text.rfind(tail, 0, start + len(tail) - 1)
        if start < 0:
            break
        end = start + len(tail)
        found = len(token_ids) - end // width, length
    return found
