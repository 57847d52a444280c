"""Turns generated tokens into text that is final as soon as it is returned."""

import codecs
from collections.abc import Collection, Sequence

from hloserve.serving.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4
_CONTINUING_BYTES = range(0x80, 0xC0)


class Detokenizer:
    """Decodes token by token, holding back the bytes of a character until it is whole.

    A character that `context` leaves unfinished belongs to the text that finishes it. With no
    context, the space that a tokenizer puts before a text is dropped.
    """

    def __init__(
        self, tokenizer: Tokenizer, hidden_ids: Collection[int] = (), context: Sequence[int] = ()
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer.drops_first_space and not len(context)
        self._length = 0  # of the text that `locate` has seen
        for token_id in context[-_MAX_CHARACTER_BYTES:]:
            self._decoder.decode(self._token_bytes(token_id))

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._token_bytes(token_id)
        if self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def locate(self, token_id: int) -> int:
        """As `push`, but returns where the token starts in the text."""
        data = b"" if token_id in self._hidden_ids else self._token_bytes(token_id)
        if data and data[0] not in _CONTINUING_BYTES:
            self._length += len(self.flush())  # a character that was begun will never be whole
        start = self._length
        self._length += len(self.push(token_id))
        return start

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
