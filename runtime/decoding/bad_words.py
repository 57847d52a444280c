"""Finds the tokens that would finish a forbidden word."""

from array import array
from collections.abc import Iterable, Sequence


class BadWords:
    """Only the words whose last token but one was just written are looked at."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._single: list[int] = []
        self._endings: dict[bytes, list[int]] = {}  # by the tokens that lead up to them
        self._lead_lengths: dict[int, set[int]] = {}  # by a lead's last token
        for word in words:
            if len(word) == 1:
                self._single.append(word[0])
                continue
            self._endings.setdefault(array("i", word[:-1]).tobytes(), []).append(word[-1])
            self._lead_lengths.setdefault(word[-2], set()).add(len(word) - 1)

    def after(self, token_ids: array) -> list[int]:
        banned = self._single.copy()
        for length in self._lead_lengths.get(token_ids[-1], ()):
            banned += self._endings.get(token_ids[-length:].tobytes(), ())
        return banned
