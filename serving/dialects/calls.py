"""Reads one call, as a row of the table describes it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hloserve.serving import limits
from hloserve.serving.dialects.cursor import Cursor, Reading, Unreadable
from hloserve.serving.dialects.forms import (
    JSON,
    NAME_CHARS,
    Call,
    CallForm,
    Hole,
    Parameters,
    Schema,
    first_tag,
    pieces,
    to_json,
)
from hloserve.serving.dialects.literals import parse_value, read_literal
from hloserve.serving.dialects.schemas import argument_types, as_schema, typed

_MAX_RESCUED_KEYS = 32


class CallReader:
    """`schemas` are those of the given tools. Its readings raise `Unreadable`."""

    def __init__(self, cursor: Cursor, form: CallForm, schemas: Mapping[str, Schema]) -> None:
        self._cursor, self._form, self._schemas = cursor, form, schemas

    def read(self) -> Reading[list[Call]]:
        """One call, unless a `{call}` is a list of them."""
        cursor, form, steps = self._cursor, self._form, pieces(self._form.call)
        body = next(i for i, step in enumerate(steps) if step in (Hole("call"), Hole("arguments")))
        name = (yield from self._fields(steps[:body])).get("name", "")
        tail = [step for step in steps[body + 1 :] if isinstance(step, str)]
        if steps[body] == Hole("call"):
            value = yield from read_literal(cursor, JSON, may_stay_open=bool(tail))
            calls = [self._unpacked(item) for item in (value if type(value) is list else [value])]
            yield from cursor.span(r"[\s}]" if tail else "(?!)")  # models add a brace too many
        elif isinstance(form.syntax, Parameters):
            calls = [self._checked(name, (yield from self._parameters(form.syntax, name, tail)))]
        else:
            calls = [self._checked(name, (yield from read_literal(cursor, form.syntax)))]
        if not calls:
            raise Unreadable
        yield from self.close(tail)
        return calls

    def close(self, tags: Sequence[str | Hole]) -> Reading[None]:
        """Models leave closing tags out at the end of a reply, and before another call."""
        cursor = self._cursor
        for tag in tags:
            yield from cursor.spaces()
            if not (yield from cursor.take(str(tag))):
                is_over = (yield from cursor.at_end()) and not cursor.is_cut
                if not (is_over or (yield from cursor.peek(self._form.trigger))):
                    raise Unreadable

    def _fields(self, steps: Sequence[str | Hole]) -> Reading[dict[str, str]]:
        """Reads tags, and the short holes between them."""
        cursor, found = self._cursor, {}
        for step, following in zip(steps, (*steps[1:], None), strict=False):
            end = following if isinstance(following, str) else "\n"
            if isinstance(step, str):
                yield from cursor.expect(step)
            elif step.kind == "name":
                yield from cursor.spaces()
                name = yield from cursor.span(f"(?!{re.escape(end[0])}){NAME_CHARS}")
                found["name"] = self._known(name.removeprefix(step.text))
            else:
                runs: list[str] = []
                yield from cursor.until((end, "\n", self._form.trigger or end), runs.append)
                found[step.kind] = "".join(runs).strip()
        return found

    def _parameters(self, syntax: Parameters, name: str, tail: list[str]) -> Reading[Any]:
        schema, arguments = self._schemas.get(name, {}), dict[str, Any]()
        while True:
            yield from self._cursor.spaces()
            if (yield from self._cursor.peek(tail[0])):
                return arguments
            fields = yield from self._fields(pieces(syntax.before))
            key = fields["key"]
            arguments[key] = None
            missing = [k for k in as_schema(schema.get("properties")) if k not in arguments]
            text = yield from self._value(syntax, missing[:_MAX_RESCUED_KEYS], tail)
            if stated := fields.get("type") or fields.get("is_string"):
                types = {"string" if stated in ("string", "true") else "other"}
            else:
                types = argument_types(schema, key)
            arguments[key] = typed(text, types)

    def _value(self, syntax: Parameters, missing: list[str], tail: list[str]) -> Reading[str]:
        """A closing tag ends a value only if the call goes on after it: values hold tags too."""
        cursor, closing = self._cursor, first_tag(syntax.after)
        ends, runs = [closing], list[str]()
        if syntax.after.startswith("\n"):  # so a line of the call shows a forgotten closing tag
            lines = [*(syntax.opening(key, "") for key in missing), "\n".join(tail)]
            ends += [f"\n{line}" for line in lines]
        while (end := (yield from cursor.until(tuple(ends), runs.append))) == closing:
            between = (yield from cursor.take(closing)) + (yield from cursor.spaces())
            if (yield from cursor.peek(first_tag(syntax.before), tail[0])):
                break
            runs.append(between)
        if not end:
            raise Unreadable
        text = "".join(runs)
        text = text.removeprefix("\n") if syntax.before.endswith("\n") else text
        text = text.removesuffix("\n") if syntax.after.startswith("\n") else text
        start, stop = syntax.verbatim
        is_enclosed = text.startswith(start) and text.endswith(stop)
        return text.removeprefix(start).removesuffix(stop) if is_enclosed else text

    def _unpacked(self, value: Any) -> Call:
        envelope = self._form.envelope
        if not isinstance(value, dict) or not (envelope.name_key or len(value) == 1):
            raise Unreadable
        if not envelope.name_key:
            return self._checked(*value.popitem())
        keys = [key for key in (envelope.arguments_key, "arguments", "parameters") if key in value]
        if not (keys or (self._form.is_tagged and len(value) == 1)):
            raise Unreadable
        return self._checked(value.get(envelope.name_key), value[keys[0]] if keys else None)

    def _known(self, name: Any) -> str:
        if not (name and isinstance(name, str) and (self._form.is_tagged or name in self._schemas)):
            raise Unreadable
        return name

    def _checked(self, name: Any, arguments: Any) -> Call:
        """A call must be one that a client can parse, and can send back."""
        try:
            arguments = parse_value(arguments) if isinstance(arguments, str) else arguments
            call = Call(self._known(name), {} if arguments is None else arguments)
            limits.check_values("calls", [{"tool_calls": [{"function": call}]}])
            to_json(call).encode()  # an escape can spell half a character, and 1e999 is infinite
        except ValueError:
            raise Unreadable from None
        if not isinstance(call.arguments, dict):
            raise Unreadable
        return call
