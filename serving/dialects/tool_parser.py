"""Finds tool calls in a reply, and streams their arguments."""

import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from hloserve.serving.dialects.tool_style import ToolStyle
from hloserve.serving.text.detokenizer import unfinished_start

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call, or a streamed piece of one: only the first piece has an `id` and a `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON text


class _JsonDepth:
    """Follows the nesting of JSON text, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False

    def push(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = char == "\\"
        else:
            self.depth += (char in "{[") - (char in "}]")


class ToolParser:
    """Gives the same result however the text is split. What is not a call stays text.

    Each state is a method that takes text, and returns what it leaves for the next state.
    """

    def __init__(self, style: ToolStyle, names: Collection[str], parallel: bool = True) -> None:
        self._style, self._tagged = style, bool(style.opening)
        self._names = names
        self._parallel = parallel
        self._state: Callable[[str], str] = self._in_text if self._tagged else self._before_object
        self._held = ""  # text that is dropped if it turns out to belong to a call
        self._object = ""
        self._json = _JsonDepth()
        self._num_calls = 0
        self._text: list[str] = []
        self._calls: list[ToolCall] = []

    def push(self, text: str, final: bool = False) -> tuple[str, list[ToolCall]]:
        """Returns the plain text and the pieces of calls that `text` settles."""
        while text:
            text = self._state(text)
        if final and self._state not in (self._in_arguments, self._after_object):
            rest = self._held + self._object
            self._text.append(rest if rest.strip("; \t\r\n") or not self._num_calls else "")
        result = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return result

    def _in_text(self, text: str) -> str:
        if not self._tagged:
            self._text.append(text)
            return ""
        text = self._held + text
        before, tag, rest = text.partition(self._style.opening)
        settled = (
            before if tag else text[: unfinished_start(text, [self._style.opening])]
        ).rstrip()
        self._text.append(settled)
        self._held = before[len(settled) :] + tag
        if tag:
            self._state = self._before_object
        return rest

    def _before_object(self, text: str) -> str:
        rest = text.lstrip("; \t\r\n" if self._num_calls else None)
        self._held += text[: len(text) - len(rest)]
        if rest.startswith("{"):
            self._json, self._state = _JsonDepth(), self._in_object
        elif rest:
            self._give_up()
        return rest

    def _in_object(self, text: str) -> str:
        """Streams once the name is known; a call in another order waits for its end."""
        taken, rest, is_broken = self._scan(text, self._may_decide)
        self._object += taken
        if is_broken:
            self._give_up()
        elif self._json.depth == 0:
            self._parse_object()
        elif header := _HEADER.fullmatch(self._object):
            self._start_call(header[1], "{", self._in_arguments)
        return rest

    def _may_decide(self, char: str) -> bool:
        return self._json.depth == 0 or (char == "{" and self._json.depth == 2)

    def _in_arguments(self, text: str) -> str:
        taken, rest, is_broken = self._scan(text, lambda _: self._json.depth == 1)
        self._emit(None, taken)
        if is_broken or self._json.depth == 1:
            self._state = self._after_object
        return rest

    def _scan(self, text: str, is_last: Callable[[str], bool]) -> tuple[str, str, bool]:
        """Splits off JSON text, and says whether a tag cut it short: models leave objects open."""
        for index, char in enumerate(text):
            if char == "<" and not self._json.in_string:
                return text[:index], text[index:], True
            self._json.push(char)
            if not self._json.in_string and is_last(char):
                return text[: index + 1], text[index + 1 :], False
        return text, "", False

    def _after_object(self, text: str) -> str:
        """Skips the rest of the call's object, and its closing tag."""
        for index, char in enumerate(text):
            if self._json.depth > 0 and (char != "<" or self._json.in_string):
                self._json.push(char)
                continue
            self._json.depth = 0
            if not self._tagged:
                self._state = self._before_object
                return text[index:]
            self._held += char
            tag = self._held.lstrip("} \t\r\n")
            if tag == self._style.closing or not self._style.closing.startswith(tag):
                self._held, self._state = "", self._in_text
                return tag.removeprefix(self._style.closing) + text[index + 1 :]
        return ""

    def _parse_object(self) -> None:
        try:
            call = json.loads(self._object)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            f"{name}{text}".encode()  # an escape can spell half a character
        except (ValueError, RecursionError):
            name = None
        is_call = self._tagged or (name and {"arguments", "parameters"} & call.keys())
        if isinstance(name, str) and is_call:
            self._start_call(name, text, self._after_object)
        else:
            self._give_up()

    def _start_call(self, name: str, arguments: str, state: Callable[[str], str]) -> None:
        if not self._tagged and name not in self._names:  # an answer that happens to be JSON
            self._give_up()
            return
        self._held, self._object, self._state = "", "", state
        self._num_calls += 1
        self._emit(name, arguments)

    def _emit(self, name: str | None, arguments: str) -> None:
        if (name is not None or arguments) and (self._parallel or self._num_calls == 1):
            call_id = None if name is None else f"call_{secrets.token_hex(12)}"
            self._calls.append(ToolCall(self._num_calls - 1, call_id, name, arguments))

    def _give_up(self) -> None:
        self._text.append(self._held + self._object)
        self._held, self._object, self._state = "", "", self._in_text
