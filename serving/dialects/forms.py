"""What a row of the table can say. The parser, the grammar and the prompts all follow from it.

A row shows its text with holes, as for `str.format`:

    {name}       the tool's name; `{name:PREFIX}` writes a prefix that a reply may leave out
    {arguments}  the arguments, in the row's `syntax`
    {call}       a JSON object that holds both, as the row's `envelope` says
    {index}      the call's number
    {any:TEXT}   is written as TEXT, and read as anything up to the next tag

Text is written exactly. On reading, whitespace is free at line ends, at holes and between tags.
"""

import functools
import json
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

Schema = Mapping[str, Any]
NAME_CHARS = r"""[^\s<>\[\]{}()"',]"""

_GAP = re.compile(r"\n|(?<=>)(?=[<\[])|(?<=\])(?=[<\[])")
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Hole(NamedTuple):
    kind: str
    text: str = ""


@functools.cache
def parts(notation: str) -> tuple[str | Hole, ...]:
    """The exact text and the holes."""
    found: list[str | Hole] = []
    for text, kind, default, _ in string.Formatter().parse(notation):
        found += [text] if text else []
        found += [Hole(kind, default or "")] if kind else []
    return tuple(found)


@functools.cache
def pieces(notation: str) -> tuple[str | Hole, ...]:
    """As `parts`, with the text cut wherever whitespace is free."""
    cut = ([p] if isinstance(p, Hole) else map(str.strip, _GAP.split(p)) for p in parts(notation))
    return tuple(piece for group in cut for piece in group if piece)


def first_tag(notation: str) -> str:
    """The piece that the text starts with, or "" if it starts with a hole."""
    return next((piece for piece in pieces(notation)[:1] if isinstance(piece, str)), "")


def fill(notation: str, **values: str) -> str:
    return "".join(
        part if isinstance(part, str) else part.text + values.get(part.kind, "")
        for part in parts(notation)
    )


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True)
class Literals:
    """Arguments as one bracketed value: JSON, or a notation that differs only as stated."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    has_bare_keys: bool = False
    is_python: bool = False  # either quote, Python's escapes, `True` and `None`
    quote: str = ""  # if set, it encloses strings, which have no escapes, and keys are sorted

    def write(self, arguments: Mapping[str, Any]) -> str:
        keys = sorted(arguments) if self.quote else arguments
        items = (
            (key if self.has_bare_keys else to_json(key))
            + self.assign
            + self.write_value(arguments[key])
            for key in keys
        )
        return self.brackets[0] + self.comma.join(items) + self.brackets[1]

    def write_value(self, value: Any) -> str:
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        if self.quote and isinstance(value, dict):
            return self.write(value)
        return repr(value) if self.is_python else to_json(value)


JSON = Literals()


@dataclass(frozen=True)
class Parameters:
    """Each argument in tags of its own: a string as it is, and any other value as JSON.

    The holes are `{key}` and `{value}`. The tool's schema says which values are strings, unless
    the tags do: `{type}` is a JSON type's name, and `{is_string}` is true or false.
    """

    notation: str
    verbatim: tuple[str, str] = ("", "")  # may enclose a string

    @property
    def before(self) -> str:
        return self.notation.partition("{value}")[0]

    @property
    def after(self) -> str:
        return self.notation.partition("{value}")[2]

    def opening(self, key: str, kind: str) -> str:
        return fill(self.before, key=key, type=kind, is_string=to_json(kind == "string"))

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.opening(key, json_type(value))
            + (value if isinstance(value, str) else to_json(value))
            + self.after
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class Envelope:
    """The keys of a `{call}`. With no `name_key`, the name is the key of the arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    index_key: str = ""

    @property
    def notation(self) -> str:
        if not self.name_key:
            return '{{"{name}": {arguments}}}'
        index = f'"{self.index_key}": "{{index}}", ' if self.index_key else ""
        keys = f'{index}"{self.name_key}": "{{name}}", "{self.arguments_key}": {{arguments}}'
        return "{{" + keys + "}}"


@dataclass(frozen=True)
class CallForm:
    """A way to write calls: `opening`, each `call` with `separator` between, and `closing`."""

    call: str
    syntax: Literals | Parameters = JSON
    opening: str = ""
    separator: str = ""
    closing: str = ""
    envelope: Envelope = Envelope()
    is_anchored: bool = False  # it counts only at the start of an answer
    is_tagged: bool = True  # else an answer may look the same, so it must name a given tool
    is_single: bool = False  # a turn has one call, so a grammar allows no more
    marks: tuple[str, ...] = ()  # framing that is dropped from the answer; it may hold `{name}`
    headers: tuple[str, ...] = ()  # the same, but only before the answer
    variants: tuple[CallForm, ...] = ()  # what the same models also write

    def also(self, **changes: Any) -> CallForm:
        return replace(self, variants=(*self.variants, replace(self, variants=(), **changes)))

    @property
    def spellings(self) -> tuple[CallForm, ...]:
        return (self, *self.variants)

    @property
    def trigger(self) -> str:
        return first_tag(self.opening or self.call)

    @property
    def spelled_out(self) -> str:
        """`call`, with no `{call}` in it."""
        return self.call.replace("{call}", self.envelope.notation)

    def written_name(self, name: str) -> str:
        return to_json(name)[1:-1] if "{call}" in self.call else name

    def write(self, calls: Sequence[Call]) -> str:
        texts = (
            fill(
                self.spelled_out,
                name=self.written_name(name),
                index=str(index),
                arguments=self.syntax.write(arguments),
            )
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.separator.join(texts) + self.closing

    def can_name(self, name: str) -> bool:
        ends = re.findall(r"\{name[^}]*\}([^{\s])", self.call)
        is_plain = re.fullmatch(f"{NAME_CHARS}+", name) and not any(end in name for end in ends)
        return "{call}" in self.call or bool(is_plain)


@dataclass(frozen=True)
class ThoughtForm:
    """A way to write reasoning before the answer."""

    opening: str
    closing: str
    marks: tuple[str, ...] = ()  # as in `CallForm`
    headers: tuple[str, ...] = ()
    reopening: str = ""  # starts more reasoning, later in the reply


@dataclass(frozen=True)
class Dialect:
    """How one model writes its replies."""

    thought: ThoughtForm | None = None
    calls: CallForm | None = None

    @property
    def _forms(self) -> list[ThoughtForm | CallForm]:
        return [form for form in (self.thought, self.calls) if form]

    def marks(self, names: Collection[str]) -> tuple[str, ...]:
        marks = (mark for form in self._forms for mark in form.marks)
        return tuple(
            mark.replace("{name}", name)
            for mark in marks
            for name in (names if "{name}" in mark else [""])
        )

    def headers(self, names: Collection[str]) -> tuple[str, ...]:
        """All that may stand before the answer."""
        return (*self.marks(names), *(header for form in self._forms for header in form.headers))

    def texts(self, with_calls: bool) -> Iterator[str]:
        """The rows' text. A special token that is part of it must reach the parser."""
        yield from self.headers([""])
        if self.thought:
            yield from (self.thought.opening, self.thought.closing, self.thought.reopening)
        for form in self.calls.spellings if self.calls and with_calls else ():
            yield from (form.opening, form.call, form.separator, form.closing)
            yield form.syntax.quote if isinstance(form.syntax, Literals) else form.syntax.notation
            yield from form.syntax.verbatim if isinstance(form.syntax, Parameters) else ()
