"""Reads a bracketed value: JSON, Python's literals, or Gemma's."""

import json
import re
from contextlib import suppress
from typing import Any

from hloserve.serving.dialects.cursor import Cursor, Reading, Unreadable
from hloserve.serving.dialects.forms import JSON, Literals

_PYTHON = Literals(is_python=True)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_SCALAR = re.compile(r"true|false|null|-?[0-9][0-9.eE+-]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def read_literal(cursor: Cursor, syntax: Literals, may_stay_open: bool = False) -> Reading[Any]:
    """Turns the value into JSON token by token, and lets `json` judge the whole.

    With `may_stay_open`, a tag may stand in for the last brace, which models forget.
    """
    quotes: tuple[str, ...] = ('"', "'") if syntax.is_python else ('"',)
    quotes = (syntax.quote, *quotes) if syntax.quote else quotes
    word_chars = r"[^{}\[\],:<\n]" if syntax.quote else r"[\w.+-]"
    assigns = (":", syntax.assign.strip())
    tokens: list[str] = []
    closers: list[tuple[str, str]] = []  # as written, and in JSON
    while closers or not tokens:
        yield from cursor.spaces()
        if opener := (yield from cursor.take(*_CLOSERS if syntax.is_python else "{[")):
            is_object = opener == "{" or (opener == syntax.brackets[0] and not tokens)
            closers.append((_CLOSERS[opener], "}" if is_object else "]"))
            tokens.append("{" if is_object else "[")
        elif not closers:
            raise Unreadable
        elif (yield from cursor.take(closers[-1][0])):
            if tokens[-1] == "," and syntax != JSON:
                tokens.pop()
            tokens.append(closers.pop()[1])
        elif mark := (yield from cursor.take(",", *assigns)):
            tokens.append("," if mark == "," else ":")
        elif quote := (yield from cursor.take(*quotes)):
            tokens.append((yield from _string(cursor, quote, syntax)))
        elif word := (yield from cursor.span(word_chars)).strip():
            yield from cursor.spaces()
            is_key = syntax.has_bare_keys and (yield from cursor.peek(*assigns))
            word = _WORDS.get(word, word) if syntax.is_python and not is_key else word
            if not (is_key or _SCALAR.fullmatch(word)):
                raise Unreadable
            tokens.append(json.dumps(word) if is_key else word)
        elif may_stay_open and len(closers) == 1 and tokens[-1] == "}":
            if not (yield from cursor.peek("<")):
                raise Unreadable
            tokens.append(closers.pop()[1])
        else:
            raise Unreadable
    try:
        return json.loads(" ".join(tokens), strict=False)  # a raw newline in a string is mended
    except ValueError, RecursionError:
        raise Unreadable from None


def parse_value(text: str) -> Any:
    """One whole value, as JSON or as Python prints it. Raises `ValueError` for anything else."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False, parse_constant=int)  # `int` refuses NaN
    cursor, values = Cursor(), []

    def read() -> Reading[None]:
        values.extend((yield from read_literal(cursor, _PYTHON)))
        if not (yield from cursor.at_end()):
            raise Unreadable

    cursor.feed(read(), f"[{text}]", final=True)
    (value,) = values
    return value


def _string(cursor: Cursor, quote: str, syntax: Literals) -> Reading[str]:
    """Reads past the closing quote, and returns the string as JSON."""
    runs: list[str] = []
    stops = (quote,) if quote == syntax.quote else (quote, "\\")
    while (tag := (yield from cursor.until(stops, runs.append))) == "\\":
        runs += [(yield from cursor.char()), (yield from cursor.char())]
    if not tag:
        raise Unreadable
    yield from cursor.take(quote)
    text = "".join(runs)
    if quote == syntax.quote:
        return json.dumps(text)
    return json.dumps(_ESCAPE.sub(_unescape, text)) if syntax.is_python else f'"{text}"'


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[0])
