import json
import random
from itertools import pairwise

import pytest

from hloserve.serving.dialects.forms import Call, Dialect, parts
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import ToolUse, parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS

PROPERTIES = {
    "a": {"type": "array"},
    "n": {"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]},
    "s": {"type": "string"},
    "z": {"type": ["string", "null"]},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"count": {"type": "integer"}}}, "g-2": {}}
HARD = {"a": [1.5, True, None, {"k": "v"}], "n": 7, "s": ' 1\n"é" \\ <b>{[(\'\n', "z": "12"}
CALL = '{"name": "f", "arguments": {"a": [1]}}'
PARSED = ("f", {"a": [1]})


def parse(pieces, row="hermes", thought="think", thinking=Thinking.POSSIBLE, is_cut=False, **use):
    dialect = Dialect(THOUGHT_FORMS[thought], CALL_FORMS[row])
    parsed = parse_reply(pieces, dialect, ToolUse(SCHEMAS, **use), thinking, is_cut)
    assert [call.index for call in parsed.calls] == list(range(len(parsed.calls)))
    return *parsed[:2], [(call.name, json.loads(call.arguments)) for call in parsed.calls]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def xml(body):
    return tagged(f"<function=f>\n{body}\n</function>")


@pytest.mark.parametrize("row", CALL_FORMS)
def test_row_reads_what_it_writes_and_never_half_a_call(row):
    calls = [Call("f", HARD), Call("g-2", {})]
    for form in CALL_FORMS[row].spellings:
        written = calls[: 1 if form.is_single else 2]
        assert parse([form.write(written)], row) == ("", "", written)
    text = CALL_FORMS[row].write([Call("f", {"s": "ab"})])
    for end in range(len(text)):
        found = parse([text[:end]], row, is_cut=True)[2]
        assert found == [] or (found == [("f", {"s": "ab"})] and end > text.index("ab") + 2)


@pytest.mark.parametrize("row", CALL_FORMS)
def test_result_is_the_same_however_the_reply_is_cut(row):
    draw, form = random.Random(row), CALL_FORMS[row]
    for _ in range(40):
        thought = row if row in THOUGHT_FORMS else draw.choice(list(THOUGHT_FORMS))
        dialect = Dialect(THOUGHT_FORMS[thought], form)
        whole = draw.choice(form.spellings).write([Call("f", {"s": "a", "n": 1})])
        tags = [p for text in dialect.texts(True) for p in parts(text) if isinstance(p, str)]
        at = draw.randrange(len(whole))
        groups = [whole], [whole[:at], whole[at:]], tags, [*'{}"\\\n ;<a', "```", CALL]
        text = "".join(draw.choice(draw.choice(groups)) for _ in range(draw.randrange(7)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.choice([2, 20, 200])))
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        options = row, thought, draw.choice(list(Thinking)), draw.random() < 0.3
        assert parse(pieces, *options) == parse([text], *options), text


@pytest.mark.parametrize(
    ("text", "row", "content", "calls"),
    [
        (f"Sure.\n\n{tagged(CALL)}\n{tagged(CALL)}\n", "hermes", "Sure.", [PARSED, PARSED]),
        (f"So {tagged(CALL)} done", "hermes", "So  done", [PARSED]),
        (tagged('{"arguments": {"a": [1]}, "name": "f"}'), "hermes", "", [PARSED]),
        (tagged('{"name": "f"}'), "hermes", "", [("f", {})]),
        (tagged(f"[{CALL}, {CALL}]"), "hermes", "", [PARSED, PARSED]),
        (tagged('{"name": "f", "arguments": "{\\"a\\": [1]}"}'), "hermes", "", [PARSED]),
        (tagged('{"name": "f", "arguments": {"s": "a\nb"}}'), "hermes", "", [("f", {"s": "a\nb"})]),
        (f"<tool_call>{CALL}<tool_call>{CALL}", "hermes", "", [PARSED, PARSED]),
        (tagged(CALL[:-1]) + tagged(CALL + "}"), "hermes", "", [PARSED, PARSED]),
        (f"```json\n{CALL}\n```\n", "qwen_xml", "", [PARSED]),
        (f"```xml\n{tagged(CALL)}\n```", "hermes", "", [PARSED]),
        (f"{CALL}; {CALL}\n", "llama", "", [PARSED, PARSED]),
        (' {"type": "function", "name": "f", "parameters": {"a": [1]}}', "llama", "", [PARSED]),
        ("[f(a=(1,), s='\\x41\\d',)]", "python", "", [("f", {"a": [1], "s": "A\\d"})]),
        ('[TOOL_CALLS]f[CALL_ID]123[ARGS]{"a": [1]}', "mistral", "", [PARSED]),
        (xml("<parameter=a>\n[True]\n</parameter>"), "qwen_xml", "", [("f", {"a": [True]})]),
        (xml("<parameter=s>\n5\n<parameter=n>\n5"), "qwen_xml", "", [("f", {"s": "5", "n": 5})]),
        (
            xml("<parameter=s>\n</parameter> ends it\n</parameter>"),
            "qwen_xml",
            "",
            [("f", {"s": "</parameter> ends it"})],
        ),
    ],
)
def test_calls_are_found(text, row, content, calls):
    assert parse([text], row) == parse(text, row) == ("", content, calls)


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("a < b <tool \n", "hermes"),
        ("use the <tool_call> tag", "hermes"),
        (tagged("{oops}"), "hermes"),
        (tagged(r'{"name": "\ud800"}'), "hermes"),
        (tagged('{"name": "f", "arguments": [1]}'), "hermes"),
        (tagged('{"name": "f", "arguments": {"n": 1e999}}'), "hermes"),
        (tagged('{"name": "f", "args": {"n": 1}}'), "hermes"),
        (tagged(CALL.replace("[1]", "[" * 62 + "]" * 62)), "hermes"),
        ('<tool_call>{"name": "f", "arguments": {"a', "hermes"),
        (CALL, "hermes"),
        (f"```json\n{CALL}\n```\nis an example", "hermes"),
        (f"```json\n{CALL.replace('f', 'other')}\n```", "hermes"),
        (f"For example {CALL}", "llama"),
        ('{"name": "Ada", "parameters": {}}', "llama"),
        ('{"name": "f", "age": 3}', "llama"),
        ("[]", "python"),
        ("[print(1)]", "python"),
        ("Action: none", "command_r"),
    ],
)
def test_what_is_not_a_call_stays_text(text, row):
    assert parse([text], row) == parse(text, row) == ("", text, [])


def test_call_in_a_thought_counts_only_if_the_reply_ends_with_it():
    call = tagged(CALL)
    assert parse(f"<think>hm\n{call}\n") == ("hm", "", [PARSED])
    assert parse(f"<think>hm\n{call}</think>no") == (f"hm\n{call}", "no", [])
    assert parse(f"<think>hm\n{call} or not") == (f"hm\n{call} or not", "", [])
    assert parse(f"<think>hm\n{call}", is_cut=True) == (f"hm\n{call}", "", [])


def test_call_that_is_cut_off_is_text_unless_another_came_whole():
    assert parse(f"<tool_call>{CALL}", is_cut=True) == ("", f"<tool_call>{CALL}", [])
    assert parse(f"{tagged(CALL)}<tool_call>{CALL}", is_cut=True) == ("", "", [PARSED])


def test_call_that_no_grammar_saw_is_text_when_calls_are_enforced():
    text = f"```\n{CALL}\n```"
    assert parse(text, enforced=True) == ("", text, [])


def test_only_the_first_call_is_kept_without_parallel_calls():
    assert parse(tagged(CALL) * 2, parallel=False) == ("", "", [PARSED])
