import pytest

from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import parse_reply
from hloserve.serving.dialects.table import THOUGHT_FORMS


def parse(pieces, state, row="think"):
    return parse_reply(pieces, Dialect(THOUGHT_FORMS[row]), None, state)[:2]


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


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ("gemma", "<|channel>thought\nhm\n<channel|>yes"),
        ("cohere", "<|START_THINKING|>hm<|END_THINKING|><|START_TEXT|>yes<|END_TEXT|>"),
        ("muse", " to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>yes"),
        (
            "harmony",
            "<|channel|>analysis<|message|>h<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>y<|end|>"
            "<|start|>assistant<|channel|>analysis<|message|>m<|end|>"
            "<|start|>assistant<|channel|>final<|message|>es",
        ),
    ],
)
def test_framing_is_dropped(row, text):
    assert parse(text, Thinking.POSSIBLE, row) == ("hm", "yes")
