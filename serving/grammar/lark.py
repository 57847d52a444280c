"""Collects the rules of a grammar in llguidance's Lark."""

import json
from collections.abc import Iterable
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving import limits
from hloserve.serving.dialects.forms import Schema

ANYTHING = "/(?s:.*)/"

# JSON comes on one line. Given free whitespace, small models write it until max_tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    """llguidance's lexer is greedy and never goes back. So where one alternative's text starts as
    another's does, each must be a single lexeme up to where they differ.
    """

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._size = 0

    def declare(self) -> str:
        """A name for `rule`, for one that refers to itself."""
        name = f"r{len(self._rules)}"
        self._rules[name] = ""
        return name

    def rule(self, body: str, name: str | None = None, is_lazy: bool = False) -> str:
        name = name or self.declare()
        self._rules[name] = name + ("[lazy]: " if is_lazy else ": ") + (body.strip() or '""')
        self.grow(len(body))
        return name

    def lexeme(self, body: str) -> str:
        return self.rule(body, f"T{len(self._rules)}") if body.strip() else ""

    def part(self, grammar: dict[str, Any]) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, **grammar})
        try:
            self.grow(len(json.dumps(grammar)))
        except (TypeError, RecursionError) as error:
            raise HloserveError(f"the schema is not JSON: {error}") from None
        return f"@{name}"

    def json(self, schema: Schema, is_strict: bool = True) -> str:
        options = _JSON_LAYOUT if is_strict else _JSON_LAYOUT | _LENIENT
        return self.part({"json_schema": {"x-guidance": options, **schema}})

    def text(self, start: str) -> str:
        rules = "\n".join([f"start: {start}", *self._rules.values()])
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._parts]})

    def grow(self, size: int) -> None:
        """Counts characters, or work that stands for them, against the limit."""
        self._size += size
        if self._size > limits.MAX_GRAMMAR_CHARS:
            raise HloserveError(
                f"the schema or grammar passes the limit of {limits.MAX_GRAMMAR_CHARS:,} characters"
            )
