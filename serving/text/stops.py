"""Finds stop strings in a reply, at a cost for each character that does not follow their size."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_HIDDEN = "\ud800"  # stands for a character that is matched but not shown; no reply holds one


@dataclass(slots=True, eq=False)
class _Prefix:
    """The longest end of the text so far that starts a stop string."""

    length: int
    stops: Sequence[str]  # those that it starts
    shorter: _Prefix | None = None  # the next longest such end
    found: str | None = None  # the longest stop string that ends here
    after: dict[str, _Prefix] = field(default_factory=dict)


class StopStrings:
    """An Aho-Corasick automaton that grows only where replies go, so it costs nothing to start.

    A request's choices share it, on any thread: a race only builds the same state twice.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.start = _Prefix(0, stops)
        self._mentions: dict[str, bool] = {}

    def mention(self, token: str) -> bool:
        """Whether a stop string holds the whole of this token."""
        if token not in self._mentions:
            self._mentions[token] = any(token in stop for stop in self.start.stops)
        return self._mentions[token]

    def step(self, prefix: _Prefix, char: str) -> _Prefix:
        unknown: list[_Prefix] = []
        known: _Prefix | None = prefix
        while known and char not in known.after:
            unknown.append(known)
            known = known.shorter
        result = known.after[char] if known else self.start
        for each in reversed(unknown):
            if stops := [stop for stop in each.stops if stop.startswith(char, each.length)]:
                length = each.length + 1
                found = next((stop for stop in stops if len(stop) == length), result.found)
                result = _Prefix(length, stops, result, found)
            each.after[char] = result
        return result


class StopCutter:
    """Cuts one reply at the first stop string to end, and holds back what might become one."""

    def __init__(self, stops: StopStrings, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._prefix = stops.start
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, may_stop: bool = True, is_hidden: bool = False) -> str:
        """A hidden token is never shown, and counts only if a stop string mentions it."""
        if self.found is not None or (is_hidden and not self._stops.mention(text)):
            return ""
        if not self._stops.start.stops:
            return text
        pending = self._held + (_HIDDEN * len(text) if is_hidden else text)
        for end, char in enumerate(text, len(self._held) + 1):
            self._prefix = self._stops.step(self._prefix, char)
            if may_stop and (found := self._prefix.found):
                self.found, self._held = found, ""
                return _shown(pending[: end - len(found)]) + (found if self._keep_stop else "")
        cut = len(pending) - self._prefix.length
        self._held = pending[cut:]
        return _shown(pending[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return _shown(held)


def _shown(text: str) -> str:
    return text.replace(_HIDDEN, "")
