"""Turns generated tokens into text that is final as soon as it is returned."""

import codecs
from collections.abc import Collection, Sequence

from hloserve.serving.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


def unfinished_start(text: str, needles: Collection[str]) -> int:
    """Where the longest end of `text` that could grow into a needle starts; else `len(text)`."""
    start = len(text)
    for needle in needles:
        index = text.find(needle[0], max(0, len(text) - len(needle) + 1), start)
        while index >= 0 and not needle.startswith(text[index:]):
            index = text.find(needle[0], index + 1, start)
        if index >= 0:
            start = index
    return start


class Detokenizer:
    """Decodes token by token, holding back the bytes of a character until it is whole.

    A character that `context` leaves unfinished belongs to the text that finishes it.
    """

    def __init__(
        self, tokenizer: Tokenizer, hidden_ids: Collection[int] = (), context: Sequence[int] = ()
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token_id in context[-_MAX_CHARACTER_BYTES:]:
            self._decoder.decode(self._token_bytes(token_id))

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        return self._decoder.decode(self._token_bytes(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Cuts text at the first stop string to end, and holds back what might become one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        if self.found is not None:
            return ""
        seen = len(self._held)  # a match must end in the new text
        text = self._held + text
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        cut = unfinished_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
