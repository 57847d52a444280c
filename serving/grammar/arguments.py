"""Turns a tool's schema into rules for its arguments, in a row's syntax.

llguidance compiles whatever is written as JSON. Only the rest is spelled out here.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llguidance

from hloserve.common.errors import HloserveError
from hloserve.serving.dialects.forms import (
    JSON,
    Literals,
    Parameters,
    Schema,
    first_tag,
    json_type,
    to_json,
)
from hloserve.serving.dialects.schemas import as_list, as_schema, referent
from hloserve.serving.grammar.lark import ANYTHING, Lark, either, literal

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_DEFINITIONS = ("$defs", "definitions")
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const"}
_UNSPELLED = {
    "string": {"format"},
    "array": {"prefixItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
    | {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"},
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", *_DEFINITIONS}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_FOREIGN_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_KEY_HOLE = "\0"
_MAX_DEPTH = 16  # of references and unions that lead to one value

Pair = Callable[[str | None, Schema], str]  # the rule for one key, or for any key, and its value


class ArgumentRules:
    """A strict schema is enforced or refused. Of any other, what cannot be enforced is left out."""

    def __init__(self, lark: Lark, name: str, root: Schema, is_strict: bool) -> None:
        self._lark, self._name, self._root, self._is_strict = lark, name, root, is_strict
        self._values: dict[int, tuple[str, Schema]] = {}

    def rule(self, syntax: Literals | Parameters, tail: str) -> str:
        """`tail` is the tag that follows the arguments."""
        if syntax == JSON:
            return self._lark.json(self._root, self._is_strict)
        try:
            self._root = json.loads(to_json(self._root))
            return self._spelled_out(syntax, tail)
        except (TypeError, ValueError, RecursionError) as error:
            raise HloserveError(f"the schema of the tool {self._name!r:.80}: {error}") from None

    def _spelled_out(self, syntax: Literals | Parameters, tail: str) -> str:
        root = referent(self._root.get("$ref"), self._root) or self._root
        self._leave_out(root, _COMBINING)
        if isinstance(syntax, Parameters):
            return self._members(root, lambda *pair: self._parameter(syntax, tail, *pair), "")
        return self._object(root, syntax)

    def _object(self, schema: Schema, syntax: Literals) -> str:
        def pair(key: str | None, value: Schema) -> str:
            name = self._lark.lexeme(f"{literal(key or '') or _ANY_KEY} {literal(syntax.assign)}")
            if syntax.quote:
                return f"{name} {self._quoted_value(value, syntax)}"
            is_boolean = value.get("type") == "boolean" and not _COMBINING & value.keys()
            return f"{name} " + ('("True" | "False")' if is_boolean else self._json(value))

        members = self._members(schema, pair, syntax.comma, is_sorted=bool(syntax.quote))
        return f"{literal(syntax.brackets[0])} {members} {literal(syntax.brackets[1])}"

    def _members(self, schema: Schema, pair: Pair, comma: str, is_sorted: bool = False) -> str:
        """The listed properties, in order. Other keys come only where none is listed."""
        self._leave_out(schema, _UNSPELLED["object"])
        lark, comma, others = self._lark, literal(comma), schema.get("additionalProperties", True)
        required = {str(key) for key in as_list(schema.get("required"))}
        listed = {k: v for k, v in as_schema(schema.get("properties")).items() if v is not False}
        listed |= dict.fromkeys(sorted(required - listed.keys()), others)
        if not listed and others is not False:
            one = lark.rule(pair(None, as_schema(others)))
            return f"({one} ({comma} {one})*)?"
        first = rest = ""  # the members from some key on: as the first ones, and after others
        for key in reversed(sorted(listed) if is_sorted else listed):
            one = lark.rule(pair(key, as_schema(listed[key])))
            skipping = "" if key in required else "| " + (first or '""')
            first = lark.rule(f"{one} {rest} {skipping}")
            rest = lark.rule(f"({comma} {one}){'' if key in required else '?'} {rest}")
        return first

    def _parameter(self, syntax: Parameters, tail: str, key: str | None, schema: Schema) -> str:
        tags = (first_tag(syntax.after), first_tag(syntax.before), tail, syntax.verbatim[0])
        choices = []
        for kind, branch in self._branches(schema):
            start, _, end = syntax.opening(_KEY_HOLE, kind).partition(_KEY_HOLE)
            opening = f"{literal(start)} {literal(key or '') or _ANY_KEY} {literal(end)}"
            if kind == "string":
                value = self._lark.lexeme(f"{self._string(branch, tags)} {literal(syntax.after)}")
            else:
                value = f"{self._json(branch)} {literal(syntax.after)}"
            choices.append(f"{self._lark.lexeme(opening)} {value}")
        return either(choices)

    def _quoted_value(self, schema: Schema, syntax: Literals) -> str:
        identity = id(referent(schema.get("$ref"), self._root) or schema) if schema else 0
        if identity not in self._values:
            name = self._lark.declare()
            self._values[identity] = name, schema  # keeps the id from being used again
            choices = [self._quoted(*branch, syntax) for branch in self._branches(schema)]
            self._lark.rule(either(choices), name)
        return self._values[identity][0]

    def _quoted(self, kind: str, schema: Schema, syntax: Literals) -> str:
        if "const" in schema:
            return literal(syntax.write_value(schema["const"]))
        if kind == "string":
            quote = literal(syntax.quote)
            return self._lark.lexeme(f"{quote} {self._string(schema, [syntax.quote])} {quote}")
        if kind == "object":
            return self._object(schema, syntax)
        if kind != "array":
            return self._json(schema)
        self._leave_out(schema, _UNSPELLED["array"])
        item = self._quoted_value(as_schema(schema.get("items")), syntax)
        least, most = _bound(schema, "minItems") or 0, _bound(schema, "maxItems")
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({literal(syntax.comma)} {item}){counts}"
        return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema, tags: Sequence[str]) -> str:
        """Part of a lexeme: a string as it is, which holds none of the tags that would end it."""
        if "const" in schema:
            return literal(schema["const"])
        self._leave_out(schema, _UNSPELLED["string"])
        least, most = _bound(schema, "minLength") or 0, _bound(schema, "maxLength")
        terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        terms.append(f"~({ANYTHING} {either(map(literal, filter(None, tags)))} {ANYTHING})")
        if isinstance(pattern := schema.get("pattern"), str):
            core = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
            start = "" if pattern.startswith("^") else ANYTHING
            end = "" if re.search(r"(?<!\\)\$$", pattern) else ANYTHING
            terms.append(f"({start} /(?:{llguidance.regex_to_lark(core, '')})/ {end})")
        return f"({' & '.join(terms)})"

    def _json(self, schema: Schema) -> str:
        is_referring = '"$ref"' in (text := to_json(schema))
        if _FOREIGN_REFERENCE.search(text):  # this part is compiled with only the definitions
            raise HloserveError("a $ref must point into $defs in this model's form of call")
        shared = {k: self._root[k] for k in _DEFINITIONS if is_referring and k in self._root}
        return self._lark.json({**schema, **shared}, self._is_strict)

    def _branches(self, schema: Schema, depth: int = 0) -> Iterator[tuple[str, Schema]]:
        """The schema's alternatives, each of one type. A listed value becomes a `const`."""
        self._lark.grow(16)  # unions of references can fan out without end
        kinds = as_list(schema.get("type")) or [schema.get("type")]
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in schema), "")
        parts = [referent(schema[key], self._root)] if key == "$ref" else as_list(schema.get(key))
        if parts and all(isinstance(part, dict) for part in parts) and depth < _MAX_DEPTH:
            self._leave_out(schema, schema.keys() - _NOTES - {key})
            self._leave_out(schema, {"oneOf", "allOf"} if len(parts) > 1 else set())
            for part in parts[:1] if key == "allOf" else parts:
                yield from self._branches(as_schema(part), depth + 1)
        elif values := [schema["const"]] if "const" in schema else as_list(schema.get("enum")):
            self._lark.grow(len(values))
            yield from ((json_type(value), {"const": value}) for value in values)
        else:
            self._leave_out(schema, _COMBINING)
            for kind in [kind for kind in kinds if kind in (*_TYPES, "integer")] or _TYPES:
                yield "number" if kind == "integer" else kind, {**schema, "type": kind}

    def _leave_out(self, schema: Schema, keywords: set[str]) -> None:
        if self._is_strict and (found := keywords & schema.keys()):
            raise HloserveError(
                f"{min(found)!s:.40} cannot be enforced there in this model's form of call; "
                "remove it, or set strict to false"
            )


def _bound(schema: Schema, keyword: str) -> int | None:
    value: Any = schema.get(keyword)
    return value if type(value) is int and value >= 0 else None
