import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloserve.serving.dialects.reasoning import ReasoningParser, Thinking
from tests.serving.splits import QUICK, split_text


def parse(pieces, state):
    parser = ReasoningParser(state)
    results = [*map(parser.push, pieces), parser.push("", final=True)]
    return tuple("".join(side) for side in zip(*results, strict=True))


@pytest.mark.parametrize(
    ("text", "state", "expected"),
    [
        ("<think>\nhm\n\nso\n</think>\n\nyes\n", Thinking.POSSIBLE, ("hm\n\nso", "yes\n")),
        ("hm</think>yes", Thinking.OPEN, ("hm", "yes")),
        ("<think>cut short </thi", Thinking.POSSIBLE, ("cut short </thi", "")),
        (" use <think> tags</think>", Thinking.POSSIBLE, ("", " use <think> tags</think>")),
        ("<thi", Thinking.POSSIBLE, ("", "<thi")),
        ("\n<think>a</think>", Thinking.OVER, ("", "\n<think>a</think>")),
    ],
)
def test_only_an_opening_block_is_reasoning(text, state, expected):
    assert parse(text, state) == expected


@QUICK
@given(split_text(["<think>", "</think>", "\n", " ", "a", "<", "</"]), st.sampled_from(Thinking))
def test_result_is_the_same_however_the_text_is_split(pieces, state):
    assert parse(pieces, state) == parse(["".join(pieces)], state)
