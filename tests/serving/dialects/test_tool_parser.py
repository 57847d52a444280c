import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.serving.dialects.tool_parser import ToolParser
from hloserve.serving.dialects.tool_style import ToolStyle
from hloserve.serving.reply.results import merge_calls
from tests.serving.splits import QUICK, split_text

TAGGED, BARE = ToolStyle
CALL = '{"name": "f", "arguments": {"a": [1]}}'
PARSED = ("f", '{"a": [1]}')
TRICKY = r'{"a": "}\"</tool_call>\\"}'


def parse(pieces, style, parallel=True):
    parser = ToolParser(style, ["f"], parallel)
    results = [*map(parser.push, pieces), parser.push("", final=True)]
    calls = [call for _, calls in results for call in calls]
    merged = merge_calls(calls)
    assert [call.index for call in calls if call.id and call.name] == list(range(len(merged)))
    return "".join(text for text, _ in results), [(call.name, call.arguments) for call in merged]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "style", "expected"),
    [
        (f"Sure.\n\n{tagged(CALL)}\n{tagged(CALL)}\n", TAGGED, ("Sure.", [PARSED, PARSED])),
        (f"{tagged(CALL)} done", TAGGED, (" done", [PARSED])),
        (tagged('{"arguments": {"a": [1]}, "name": "f"}'), TAGGED, ("", [PARSED])),
        (tagged('{"name": "f"}'), TAGGED, ("", [("f", "{}")])),
        (tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), TAGGED, ("", [("f", TRICKY)])),
        ('<tool_call>{"name": "f", "arguments": {"a', TAGGED, ("", [("f", '{"a')])),
        (f"<tool_call>{CALL}<tool_call>{CALL}", TAGGED, ("", [PARSED, PARSED])),
        (tagged(CALL[:-1]) + tagged(CALL), TAGGED, ("", [PARSED, PARSED])),
        (' {"name": "f", "parameters": {"a": [1]}}', BARE, ("", [PARSED])),
        (f"{CALL}; {CALL}\n", BARE, ("", [PARSED, PARSED])),
        ('{"type": "function", "name": "f", "parameters": {"a": [1]}}', BARE, ("", [PARSED])),
    ],
)
def test_calls_are_found(text, style, expected):
    assert parse([text], style) == parse(text, style) == expected


@pytest.mark.parametrize(
    ("text", "style"),
    [
        ("a < b <tool \n", TAGGED),
        ("use the <tool_call> tag", TAGGED),
        (tagged("{oops}"), TAGGED),
        (tagged(r'{"name": "\ud800"}'), TAGGED),
        ('<tool_call>{"na', TAGGED),
        (CALL, TAGGED),
        (f"For example {CALL}", BARE),
        ('{"name": "Ada", "parameters": {}}', BARE),
        ('{"name": "f", "age": 3}', BARE),
    ],
)
def test_what_is_not_a_call_stays_text(text, style):
    assert parse([text], style) == parse(text, style) == (text, [])


def test_arguments_stream_before_the_call_ends():
    _, calls = ToolParser(TAGGED, ["f"]).push('<tool_call>{"name": "f", "arguments": {"a": ')
    assert [(call.name, call.arguments) for call in merge_calls(calls)] == [("f", '{"a": ')]


def test_only_the_first_call_is_kept_without_parallel_calls():
    assert parse(tagged(CALL) * 2, TAGGED, parallel=False) == ("", [PARSED])


FRAGMENTS = ["<tool_call>", "</tool_call>", CALL, CALL[:28], '{"name": "f"}', *'{}"\\\n ;<a']


@settings(QUICK, max_examples=400)
@given(split_text(FRAGMENTS), st.sampled_from(ToolStyle))
def test_result_is_the_same_however_the_text_is_split(pieces, style):
    text = "".join(pieces)
    result = parse([text], style)
    assert parse(pieces, style) == parse(text, style) == result
    assert result[1] or result[0] == text
