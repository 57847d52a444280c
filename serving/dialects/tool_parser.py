"""Finds the calls in a reply's text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hloserve.serving.dialects.calls import CallReader
from hloserve.serving.dialects.cursor import Cursor, Reading, Unreadable
from hloserve.serving.dialects.forms import Call, CallForm, Schema, first_tag, pieces

_FENCE = "```"
_FENCED = CallForm("{call}", is_tagged=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. None is streamed in pieces, since its end may show that it is no call."""

    index: int
    id: str
    name: str
    arguments: str  # a JSON object


class Markup(NamedTuple):
    """Text that belongs to calls, and those that it completes."""

    text: str
    calls: list[Call]


class ToolParser:
    """Cuts text into plain runs and `Markup`, and drops `marks`. What cannot be read is plain."""

    def __init__(
        self,
        forms: tuple[CallForm, ...],
        schemas: Mapping[str, Schema],
        marks: tuple[str, ...] = (),
        takes_fence: bool = False,
    ) -> None:
        self._anchored = [form for form in forms if form.is_anchored]
        self._triggers = {form.trigger: form for form in forms if not form.is_anchored}
        self._schemas, self._marks, self._takes_fence = schemas, marks, takes_fence
        self._cursor = Cursor()
        self._found: list[str | Markup] = []
        self._has_calls = False
        self._reading = self._read()

    def push(self, text: str, final: bool = False, is_cut: bool = False) -> list[str | Markup]:
        """Returns what `text` settles. `is_cut` says that the model was not done."""
        self._cursor.feed(self._reading, text, final, is_cut)
        found, self._found = self._found, []
        return found

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._anchored or self._takes_fence:
            yield from cursor.spaces()
            self._plain()
            yield from self._attempt(self._start())
        while tag := (yield from cursor.until((*self._triggers, *self._marks), self._plain)):
            if tag in self._triggers:
                yield from self._attempt(self._section(self._triggers[tag]))
            else:
                yield from cursor.take(tag)
                cursor.passed()

    def _attempt(self, reading: Reading[None]) -> Reading[None]:
        """A call that was cut off stays text only if there is more to it, and no other to show."""
        cursor = self._cursor
        try:
            yield from reading
        except Unreadable:
            if cursor.is_cut:
                yield from cursor.until((), len)
                text = cursor.passed()
                is_empty = text.strip() in self._triggers
                self._found.append(Markup(text, []) if self._has_calls or is_empty else text)
        self._plain()

    def _start(self) -> Reading[None]:
        """What counts only at the start: a reply that is one code fence, and the anchored forms."""
        cursor = self._cursor
        if self._takes_fence and (yield from cursor.take(_FENCE)):
            yield from cursor.span(r"\w")
            yield from cursor.spaces()
            if tag := (yield from cursor.peek(*self._triggers)):
                yield from self._section(self._triggers[tag])
                yield from cursor.expect(_FENCE)
                return self._markup([])
            calls = yield from CallReader(cursor, _FENCED, self._schemas).read()
            yield from cursor.expect(_FENCE)
            yield from cursor.spaces()
            if len(calls) == 1 and (yield from cursor.at_end()) and not cursor.is_cut:
                self._markup(calls)
            return None
        for form in self._anchored:
            starts = (form.trigger,) if form.trigger else self._call_starts(form)
            if (yield from cursor.peek(*starts)):
                return (yield from self._section(form))
        return None

    def _section(self, form: CallForm) -> Reading[None]:
        cursor, reader = self._cursor, CallReader(self._cursor, form, self._schemas)
        for tag in pieces(form.opening):
            yield from cursor.expect(str(tag))
        closing, may_close = first_tag(form.closing), form.is_tagged
        while True:
            yield from cursor.spaces()
            if closing and may_close and (yield from cursor.peek(closing)):
                yield from reader.close(pieces(form.closing))
                return self._markup([])
            self._markup((yield from reader.read()))
            if not form.opening and first_tag(form.call):
                return None  # the next call has a trigger of its own
            yield from cursor.spaces()
            if (yield from cursor.take(form.separator.strip())):
                yield from cursor.spaces()
                if form.is_tagged or (yield from cursor.at_end()):
                    self._markup([])
            if not (closing or (yield from cursor.peek(*self._call_starts(form)))):
                return None
            may_close = True

    def _call_starts(self, form: CallForm) -> tuple[str, ...]:
        if form.call.startswith("{name}"):
            return tuple(self._schemas)
        return (first_tag(form.call) or "{",)

    def _plain(self, _: str = "") -> None:
        if text := self._cursor.passed():
            self._found.append(text)

    def _markup(self, calls: list[Call]) -> None:
        self._has_calls |= bool(calls)
        self._found.append(Markup(self._cursor.passed(), calls))
