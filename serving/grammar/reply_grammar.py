"""Writes the grammar of a whole reply: free reasoning, then a structured answer or calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import llguidance

from hloserve.serving.dialects.forms import CallForm, Dialect, Hole, Schema, first_tag, parts
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import ToolUse
from hloserve.serving.dialects.schemas import as_list, as_schema
from hloserve.serving.grammar.arguments import ArgumentRules
from hloserve.serving.grammar.lark import ANYTHING, Lark, either, literal
from hloserve.serving.grammar.structured_outputs import StructuredOutputs

_NEWLINES = r"/\n{0,2}/"


def reply_grammar(
    structure: StructuredOutputs | None, tools: ToolUse | None, dialect: Dialect, thinking: Thinking
) -> str:
    lark, form = Lark(), dialect.thought if thinking is not Thinking.OVER else None
    headers = [f"/ ?/ {literal(text)}" for text in dialect.headers(tools.schemas if tools else ())]
    calls = _Calls(lark, dialect.calls, tools) if tools and dialect.calls else None
    if calls and tools and not (structure or tools.required):
        openings = [form.opening] if form and thinking is Thinking.POSSIBLE else []
        answer, gap = calls.or_text(openings, headers), ""
    else:
        answers = [calls.alone()] if calls else []
        if structure and not (tools and tools.required):
            answers.append(_structure(lark, structure))
        lead = f"{lark.lexeme(either(headers))}{{0,2}}" if headers else ""
        answer, gap = f"{lead} {either(answers)}", _NEWLINES
    if not form:
        return lark.text(answer)
    thought = lark.rule(f"{ANYTHING} {literal(form.closing)}", is_lazy=True)
    if thinking is Thinking.OPEN:
        return lark.text(f"{thought} {gap} {answer}")
    opening = lark.lexeme(rf"/[ \n]?/ {literal(form.opening)}")
    return lark.text(f"({opening} {thought} {gap})? {answer}")


def loosenings(tools: ToolUse | None) -> Iterator[ToolUse | None]:
    """The tools, and then with ever less of the schemas that are not strict."""
    yield tools
    if tools and tools.schemas.keys() - tools.strict:
        for loosen in (_shape, lambda _: {"type": "object"}):
            schemas = {k: v if k in tools.strict else loosen(v) for k, v in tools.schemas.items()}
            yield replace(tools, schemas=schemas)


def _shape(schema: Any) -> Schema:
    """Only the keywords that say which keys and types there are."""
    schema = as_schema(schema)
    shape = {key: schema[key] for key in ("type", "enum") if schema.get(key)}
    if "items" in schema:
        shape["items"] = _shape(schema["items"])
    if properties := as_schema(schema.get("properties")):
        shape["properties"] = {key: _shape(value) for key, value in properties.items()}
        shape["required"] = [key for key in properties if key in as_list(schema.get("required"))]
        shape["additionalProperties"] = schema.get("additionalProperties") is not False
    return shape


def _structure(lark: Lark, structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        grammar = f"start: /{llguidance.regex_to_lark(structure.regex, '')}/"
    elif structure.choice is not None:
        grammar = "start: ANY\nANY: " + " | ".join(literal(c) or '""' for c in structure.choice)
    elif structure.grammar is not None:
        grammar = structure.grammar
    else:
        return lark.json(structure.schema())
    return lark.part({"lark_grammar": grammar})


class _Calls:
    """The rules for calls, in every spelling that the parser reads."""

    def __init__(self, lark: Lark, form: CallForm, tools: ToolUse) -> None:
        self._lark, self._form, self._tools = lark, form, tools
        tail = first_tag(form.call.partition("{arguments}")[2])
        self._arguments = {
            name: lark.rule(
                ArgumentRules(lark, name, schema, name in tools.strict).rule(form.syntax, tail)
            )
            for name, schema in tools.schemas.items()
        }

    def alone(self) -> str:
        form = self._form
        return f"{self._call(form, form.opening)} {self._rest(form)}"

    def or_text(self, openings: Sequence[str], headers: Sequence[str]) -> str:
        """Text is free up to a trigger, but cannot start as a thought or an anchored call does."""
        lark, choices, starts = self._lark, [], list(openings)
        anchored = [form for form in self._form.spellings if form.is_anchored]
        for form in anchored:
            heads = [self._head(form, form.opening, name) for name in self._tools.schemas]
            start = form.trigger or ("{" if "{call}" in form.call else "")
            starts += [start] if start else [str(head[0]) for head in heads]
            choices.append(f"{self._call(form, form.opening, gap=True)} {self._rest(form)}")
        spaces = either([r"/\s/", *headers])
        banned = f"& ~({spaces}* {either(map(literal, starts))} {ANYTHING})" if starts else ""
        text = lark.lexeme(f"{ANYTHING} {banned}")
        for form in self._form.spellings:
            if not form.is_anchored:
                lead = lark.rule(f"{text} {literal(form.trigger)}", is_lazy=True)
                call = self._call(form, form.opening, written=form.trigger)
                choices.append(f"{lead} {call} {self._rest(form)}")
        return either([*choices, text])

    def _rest(self, form: CallForm) -> str:
        """What follows the first call."""
        repeated = form if form.opening else self._form
        has_more = self._tools.parallel and not form.is_single
        more = f"{self._call(repeated, form.separator)}*" if has_more else ""
        return f"{more} {literal(form.closing)}"

    def _call(self, form: CallForm, before: str, written: str = "", gap: bool = False) -> str:
        """One call, after the text `before`, less the start that is `written` already."""
        tail = literal(form.spelled_out.partition("{arguments}")[2].replace("}}", "}"))
        choices = []
        for name, arguments in self._arguments.items():
            first, *rest = self._head(form, before, name)
            head = [r"/\s{0,2}/" if gap else "", literal(str(first).removeprefix(written))]
            head += [literal(part) if isinstance(part, str) else "/[0-9]{1,3}/" for part in rest]
            choices.append(f"{self._lark.lexeme(' '.join(head))} {arguments}")
        return self._lark.rule(f"{either(choices)} {tail}")

    @staticmethod
    def _head(form: CallForm, before: str, name: str) -> list[str | Hole]:
        """The text up to the arguments, in which only an `{index}` stays a hole."""
        head: list[str | Hole] = [before]
        for part in parts(form.spelled_out.partition("{arguments}")[0]):
            if isinstance(part, str):
                head[-1] = f"{head[-1]}{part}"
            elif part.kind == "index":
                head += [part, ""]
            else:
                filling = form.written_name(name) if part.kind == "name" else ""
                head[-1] = f"{head[-1]}{part.text}{filling}"
        return head
