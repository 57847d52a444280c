"""Separates the reasoning at the start of a reply from the answer."""

import enum
from collections.abc import Collection

from hloserve.serving.dialects.cursor import Cursor, Reading
from hloserve.serving.dialects.forms import Dialect, ThoughtForm


class Thinking(enum.Enum):
    """Where a reply starts."""

    POSSIBLE = enum.auto()  # the model may open a thought
    OPEN = enum.auto()
    OVER = enum.auto()

    @classmethod
    def after(cls, prompt: str, form: ThoughtForm | None) -> Thinking:
        end = prompt.rstrip()
        if form is None or end.endswith(form.closing):
            return cls.OVER
        return cls.OPEN if end.endswith(form.opening) else cls.POSSIBLE


class Part(enum.Enum):
    THOUGHT = enum.auto()
    CLOSING = enum.auto()  # the tag that ends a thought
    ANSWER = enum.auto()  # with any calls still in it


Parts = list[tuple[Part, str]]


class ReasoningParser:
    """Drops the tags of a thought, the newlines beside them, and the headers of the answer."""

    def __init__(self, dialect: Dialect, thinking: Thinking, names: Collection[str] = ()) -> None:
        self.is_thinking = thinking is Thinking.OPEN
        self._form, self._headers = dialect.thought, dialect.headers(names)
        self._reopenings = (self._form.reopening,) if self._form and self._form.reopening else ()
        self._is_through = thinking is Thinking.OVER and not (self._headers or self._reopenings)
        self._cursor = Cursor()
        self._parts: Parts = []
        self._newlines = 0  # at the end of the thought so far
        self._reading = self._read(thinking)

    def push(self, text: str, final: bool = False) -> Parts:
        """Returns what `text` settles."""
        if self._is_through:
            return [(Part.ANSWER, text)]
        self._cursor.feed(self._reading, text, final)
        self._cursor.passed()
        parts, self._parts = self._parts, []
        return parts

    def _read(self, thinking: Thinking) -> Reading[None]:
        cursor, form = self._cursor, self._form
        may_open, follows_tag = thinking is not Thinking.OVER, False
        while True:
            spaces = yield from cursor.spaces()
            openings = (form.opening,) if form and may_open else ()
            tag = yield from cursor.take(*openings, *(() if self.is_thinking else self._headers))
            if form and (self.is_thinking or tag in openings):
                yield from self._thought(form, "" if tag else spaces.lstrip("\n"))
                may_open = bool(self._reopenings)
            elif not tag:
                self._answer(spaces.lstrip("\n") if follows_tag else spaces)
                self._is_through = not self._reopenings
                if not (yield from cursor.until(self._reopenings, self._answer)):
                    return
                yield from cursor.take(*self._reopenings)
                self.is_thinking = True
            follows_tag = True

    def _thought(self, form: ThoughtForm, start: str) -> Reading[None]:
        self.is_thinking = True
        yield from self._cursor.span(r"\n")
        self._think(start)
        if (yield from self._cursor.until((form.closing,), self._think)):
            self._parts.append((Part.CLOSING, (yield from self._cursor.take(form.closing))))
        self.is_thinking, self._newlines = False, 0

    def _think(self, text: str) -> None:
        if kept := text.rstrip("\n"):
            self._parts.append((Part.THOUGHT, "\n" * self._newlines + kept))
            self._newlines = 0
        self._newlines += len(text) - len(kept)

    def _answer(self, text: str) -> None:
        if text:
            self._parts.append((Part.ANSWER, text))
