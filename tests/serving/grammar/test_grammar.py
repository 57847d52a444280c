import numpy as np
import pytest

from hloserve import HloserveError, StructuredOutputs
from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.grammar.compiler import GrammarCompiler
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.prompt.prompts import ChatPrompt
from hloserve.serving.prompt.tools import plan_tool_use
from tests.checkpoints import END_OF_TURN, VOCAB_SIZE
from tests.serving.templates import CLOCK, WEATHER

OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TICK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CHAIN = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(15_000)) + 'r15000: "a"'
STRICT = {"function": WEATHER["function"] | {"strict": True}}


@pytest.fixture(scope="module")
def allows(tokenizer):
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, [END_OF_TURN], tokenizer.special_ids)

    def check(text, structure=None, tools=None, thinking=Thinking.OVER, row="hermes"):
        prompt = ChatPrompt("", thinking, Dialect(THOUGHT_FORMS["think"], CALL_FORMS[row]), tools)
        structure = structure and StructuredOutputs.of(structure)
        matcher = compiler.compile_reply(structure, prompt, Preparation()).fork()
        for token_id in [*tokenizer.encode(text), END_OF_TURN]:
            if not np.unpackbits(matcher.allowed_tokens().view(np.uint8), bitorder="little")[
                token_id
            ]:
                return False
            matcher.accept(token_id)
        return True

    return check


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ({"json_object": True}, '{"a": [1, "é"]}', "[1]"),
        ({"json": {"type": "integer", "maximum": 5}}, "4", "6"),
        ({"json": '{"$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}}}'}, "null", "1"),
        (
            {"json": {"properties": {f"p{i}": {"type": "null"} for i in range(300)}}},
            '{"p299": null}',
            '{"p0": 1}',
        ),
        ({"regex": r'\d+/"[a-c]'}, '12/"b', '12/"'),
        ({"regex": "(?s:.*)"}, "<think>", "a<|im_start|>"),
        ({"choice": ["yes", '😀 "no"\n', ""]}, '😀 "no"\n', "ye"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))", "((x)"),
        ({"grammar": 'root ::= "a"+ [0-9]'}, "aa1", "1"),
    ],
)
def test_structure_allows_only_what_fits(allows, structure, good, bad):
    assert (allows(good, structure), allows(bad, structure)) == (True, False)


def test_control_token_spelled_by_a_grammar_comes_as_text(tokenizer):
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, [END_OF_TURN], tokenizer.special_ids)
    structure = StructuredOutputs(choice=["<|im_start|>"])
    matcher = compiler.compile_reply(structure, ChatPrompt(""), Preparation())
    mask = matcher.fork().allowed_tokens().view(np.uint8)
    assert np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist() == [ord("<")]


def test_reasoning_is_free_and_the_answer_is_not(allows):
    structure = {"choice": ["yes"]}
    assert allows("<think>\nno?\n</think>\n\nyes", structure, thinking=Thinking.POSSIBLE)
    assert allows("yes", structure, thinking=Thinking.POSSIBLE)
    assert allows("no?</think>yes", structure, thinking=Thinking.OPEN)
    assert not allows("<think></think>no", structure, thinking=Thinking.POSSIBLE)
    assert not allows("yes", structure, thinking=Thinking.OPEN)


@pytest.mark.parametrize(
    ("tools", "choice", "good", "bad"),
    [
        ([WEATHER, CLOCK], "required", f"{OSLO}\n{TICK}", "Hello"),
        ([WEATHER, CLOCK], "required", TICK, OSLO.replace("Oslo", "Rome")),
        ([WEATHER, CLOCK], CLOCK, TICK, OSLO),
        ([WEATHER, CLOCK], CLOCK, TICK, f"{TICK}\n{TICK}"),
        ([STRICT], "auto", "Hello", f"Hello {TICK}"),
        ([STRICT], "auto", f"Hello {OSLO}", OSLO.replace("city", "town")),
    ],
)
def test_tool_choice_is_enforced(allows, tools, choice, good, bad):
    use = plan_tool_use(tools, choice)
    assert (allows(good, tools=use), allows(bad, tools=use)) == (True, False)


def test_bare_calls_are_enforced(allows):
    call = '{"name": "weather", "parameters": {"city": "北京"}}'
    required, strict = (plan_tool_use([STRICT], c) for c in ("required", None))
    assert [allows(text, tools=required, row="llama") for text in (call, "Hi")] == [True, False]
    assert [allows(text, tools=strict, row="llama") for text in (call, "Hi", "{}")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "loose",
    [
        {"type": "object", "propertyNames": {"pattern": "^a"}},
        {"oneOf": [{"type": "string"}, {"maxLength": 3}], "format": "path"},
        {"type": "string", "pattern": "(?=a)"},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(allows, loose):
    parameters = WEATHER["function"]["parameters"]
    parameters = parameters | {"properties": parameters["properties"] | {"more": loose}}
    function = {"name": "weather", "parameters": parameters}
    use = plan_tool_use([{"function": function}], "required")
    assert [allows(text, tools=use) for text in (OSLO, OSLO.replace("Os", "O"))] == [True, False]
    with pytest.raises(HloserveError, match="cannot be enforced"):
        allows(OSLO, tools=plan_tool_use([{"function": function | {"strict": True}}]))


def test_call_drafted_in_a_thought_is_free_under_a_strict_tool(allows):
    use = plan_tool_use([STRICT])
    assert allows(f"<think>{TICK}?</think>\n\n{OSLO}", tools=use, thinking=Thinking.POSSIBLE)


def test_reply_with_tools_and_a_structure_is_either(allows):
    use = plan_tool_use([WEATHER], "auto")
    results = [allows(text, {"json_object": True}, use) for text in (OSLO, "{}", "Hi")]
    assert results == [True, True, False]


@pytest.mark.parametrize(
    ("structure", "named"),
    [
        ({"regex": "("}, "cannot be enforced"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json": {"description": "a" * 300_000}}, "limit"),
        ({"json": "{"}, "not valid JSON"),
        ({"grammar": "nonsense"}, "neither Lark nor GBNF"),
        ({"grammar": CHAIN}, "nests too deep"),
        ({"choice": []}, "list of strings"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"structural_tag": "a"}, "not supported"),
    ],
)
def test_bad_structure_is_refused_by_name(allows, structure, named):
    with pytest.raises(HloserveError, match=named):
        allows("", structure)
