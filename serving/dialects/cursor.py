"""Lets a parser be written as if it had the whole text, while the text comes in pieces.

A reading is a generator that yields while the text so far cannot settle its result. So no result
depends on where the text was cut. Nothing is read twice, so the cost is linear in the text.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]


class Unreadable(ValueError):
    """The text is not what a row describes."""


@functools.lru_cache(1024)
def _any_of(tags: tuple[str, ...]) -> tuple[re.Pattern[str], int]:
    ordered = sorted(tags, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)"), max(map(len, tags), default=0)


def _unfinished_start(text: str, tags: tuple[str, ...]) -> int:
    """Where the longest end of `text` that could grow into a tag starts; else `len(text)`."""
    start = len(text)
    for tag in tags:
        index = text.find(tag[0], max(0, len(text) - len(tag) + 1), start)
        while index >= 0 and not tag.startswith(text[index:]):
            index = text.find(tag[0], index + 1, start)
        if index >= 0:
            start = index
    return start


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False  # a reading sees this only once it has had to wait at the end
        self.is_cut = False  # the writer was not done
        self._text, self._at = "", 0
        self._passed: list[str] = []

    def feed(self, reading: Reading[None], text: str, final: bool, is_cut: bool = False) -> None:
        """Runs `reading` as far as `text` lets it."""
        if text:
            self._text, self._at = self._text[self._at :] + text, 0
            next(reading, None)
        if final:
            self.has_ended, self.is_cut = True, is_cut
            next(reading, None)

    def passed(self) -> str:
        """The text that was read since the last call."""
        text = "".join(self._passed)
        self._passed.clear()
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._at == len(self._text)

    def peek(self, *tags: str) -> Reading[str]:
        """The longest of `tags` that comes next, or ""."""
        pattern, longest = _any_of(tags)
        while not self.has_ended and len(self._text) - self._at < longest:
            rest = self._text[self._at :]
            if not any(tag.startswith(rest) and tag != rest for tag in tags):
                break
            yield
        match = pattern.match(self._text, self._at)
        return match[0] if match else ""

    def take(self, *tags: str) -> Reading[str]:
        tag = yield from self.peek(*tags)
        return self._advance(self._at + len(tag))

    def expect(self, tag: str) -> Reading[None]:
        yield from self.spaces()
        if not (yield from self.take(tag)):
            raise Unreadable

    def span(self, char_class: str) -> Reading[str]:
        """Reads while the characters fit a regular expression for one character."""
        pattern, runs = re.compile(f"(?:{char_class})*+"), []
        while match := pattern.match(self._text, self._at):
            runs.append(self._advance(match.end()))
            if self._at < len(self._text) or self.has_ended:
                break
            yield
        return "".join(runs)

    def spaces(self) -> Reading[str]:
        return self.span(r"\s")

    def char(self) -> Reading[str]:
        if (yield from self.at_end()):
            raise Unreadable
        return self._advance(self._at + 1)

    def until(self, tags: tuple[str, ...], put: Callable[[str], object]) -> Reading[str]:
        """Hands the text before the first of `tags` to `put`. Returns that tag unread, or ""."""
        pattern, longest = _any_of(tags)
        while True:
            settled = len(self._text)
            if not self.has_ended:
                tail = max(self._at, settled - longest)
                settled = tail + _unfinished_start(self._text[tail:], tags)
            match = pattern.search(self._text, self._at)
            if match and match.start() < settled:
                put(self._advance(match.start()))
                return match[0]
            put(self._advance(settled))
            if self.has_ended:
                return ""
            yield

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._passed.append(text)
        return text
