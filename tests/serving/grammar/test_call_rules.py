"""Each row's grammar against its parser. These skip the trial, which needs a process."""

import json
import random

import llguidance
import pytest
from pydantic import BaseModel, ConfigDict, Field

from hloserve import HloserveError
from hloserve.serving.dialects.forms import Call, Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.grammar.reply_grammar import reply_grammar
from hloserve.serving.grammar.trial import _Bytes
from hloserve.serving.prompt.tools import plan_tool_use

BYTES = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()), slices=[])


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Tree(Strict):
    kids: list[Tree] = Field([], max_length=2)
    on: bool


class Arguments(Strict):
    code: str = Field(pattern="^[0-9]{2}$")
    count: int | None = Field(None, ge=1, le=9)
    note: str = Field("", max_length=6)
    tree: Tree | None = None


MODELS = {"get": Arguments, "get_all": Strict}
TOOLS = [
    {"function": {"name": name, "parameters": model.model_json_schema(), "strict": True}}
    for name, model in MODELS.items()
]
GOOD = {"code": "07", "count": 3, "note": "a<\nb"}


def start(row, choice, thinking=Thinking.POSSIBLE, tools=TOOLS):
    dialect = Dialect(THOUGHT_FORMS.get(row, THOUGHT_FORMS["think"]), CALL_FORMS[row])
    use = plan_tool_use(tools, choice)
    matcher = llguidance.LLMatcher(BYTES, reply_grammar(None, use, dialect, thinking), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, dialect, use


def allows(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def written(form, *calls):
    """Python's own quotes are read, but a grammar asks for JSON's."""
    return form.write([Call(*call) for call in calls]).replace("'", '"')


@pytest.mark.parametrize("row", CALL_FORMS)
def test_strict_tool_allows_text_and_every_spelling_of_a_call_that_fits(row):
    matcher, dialect, _ = start(row, "auto")
    thought = f"{dialect.thought.opening}hm{dialect.thought.closing}"
    assert allows(matcher, "Hello") and allows(matcher, f"{thought}Hello")
    for form in dialect.calls.spellings:
        calls = [("get", GOOD), ("get_all", {})][
            : 1 if form.is_single or form != dialect.calls else 2
        ]
        assert allows(matcher, written(form, *calls))
        assert allows(matcher, f"{thought}\n{written(form, *calls)}")
        for bad in ({"count": 3}, GOOD | {"code": "7"}, GOOD | {"count": 10}):
            assert not allows(matcher, written(form, ("get", bad)))


@pytest.mark.parametrize("row", CALL_FORMS)
def test_whatever_a_required_grammar_allows_parses_into_calls_that_fit(row):
    first, dialect, use = start(row, "required", Thinking.OVER)
    draw = random.Random(row)
    for _ in range(3):
        matcher, tokens = first.deep_copy(), []
        while not matcher.is_accepting():
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            allowed = [i for i in range(128) if mask >> i & 1] or [(mask & -mask).bit_length() - 1]
            tokens.append(draw.choice(allowed))
            matcher.consume_token(tokens[-1])
        text = bytes(tokens).decode()
        parsed = parse_reply([text], dialect, use, Thinking.OVER)
        assert parsed.calls and not parsed.text, text
        for call in parsed.calls:
            MODELS[call.name].model_validate(json.loads(call.arguments))


@pytest.mark.parametrize("row", ["qwen_xml", "gemma"])
def test_what_cannot_be_spelled_out_is_refused_only_if_strict(row):
    parameters = {"properties": {"day": {"type": "string", "format": "date"}, "any": {}}}
    function = {"name": "get", "parameters": parameters}
    matcher, dialect, _ = start(row, "required", tools=[{"function": function}])
    assert allows(matcher, dialect.calls.write([Call("get", {"day": "today"})]))
    assert allows(matcher, dialect.calls.write([Call("get", {"any": {"k": [1, "a"]}})]))
    with pytest.raises(HloserveError, match="format cannot be enforced"):
        start(row, "auto", tools=[{"function": function | {"strict": True}}])


FANNING = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 400} for i in range(7)}


@pytest.mark.parametrize(
    ("row", "value", "named"),
    [
        ("gemma", {"$ref": "#/$defs/d0"}, "limit"),
        ("qwen_xml", {"type": "array", "items": {"$ref": "#"}}, r"must point into \$defs"),
        ("python", {"maximum": float("nan")}, "the tool 'get'"),
    ],
)
def test_schema_that_cannot_be_spelled_out_is_refused_by_name(row, value, named, monkeypatch):
    monkeypatch.setattr("hloserve.serving.limits.MAX_GRAMMAR_CHARS", 10_000)
    definitions = FANNING | {"d7": {"enum": list(range(999))}}
    parameters = {"properties": {"a": value}, "$defs": definitions}
    with pytest.raises(HloserveError, match=named):
        start(
            row,
            "auto",
            tools=[{"function": {"name": "get", "parameters": parameters, "strict": True}}],
        )
