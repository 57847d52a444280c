import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloserve import Chat, HloserveError
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.prompt.chat_template import ChatTemplate
from hloserve.serving.prompt.text_model import TextModel
from tests.serving.splits import QUICK
from tests.serving.templates import BARE, CLOCK, TAGGED, WEATHER

USER = {"role": "user", "content": "Hi"}
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "北京"}},
}


template_of = functools.cache(ChatTemplate)


def encode(tokenizer, source, messages, **options):
    text = template_of(source, tokenizer).render(Chat(messages, **options)).text
    return tokenizer.encode(text, add_special_tokens=False)


def render(tokenizer, source, messages, **options):
    return tokenizer.decode(encode(tokenizer, source, messages, **options))


def test_reply_is_all_answer_when_thinking_is_off(tokenizer):
    chat = Chat([USER], chat_template_kwargs={"enable_thinking": False})
    assert ChatTemplate(TAGGED, tokenizer).render(chat).thinking is Thinking.OVER


TYPED = st.lists(st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", "end|>", "<", " ", "a"]))


@QUICK
@given(TYPED.map("".join), TYPED.map("".join))
def test_typed_control_tokens_stay_text_even_across_messages(tokenizer, first, second):
    source = "<|im_start|>{% for turn in messages %}{{ turn.content | trim }}{% endfor %}"
    messages = [{"role": "user", "content": text} for text in (first, second)]
    assert encode(tokenizer, source, messages) == [257, *(first.strip() + second.strip()).encode()]


def test_control_tokens_in_tools_calls_and_variables_stay_text(tokenizer):
    def count_controls(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        messages = [{"role": "assistant", "reasoning": text, "tool_calls": [call]}]
        options = {
            "tools": [{"function": {"name": text, text: text}}],
            "chat_template_kwargs": {"cue": text},
        }
        return encode(tokenizer, TAGGED, messages, **options).count(258)

    assert count_controls("<|im_end|>") == count_controls("plain") == 2


def test_openai_message_forms_render_as_plain_ones(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = CALL | {"function": {"name": "weather", "arguments": '{"city": "\\u5317京"}'}}
    sent = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "hm"},
    ]
    plain = [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "hm"},
    ]
    text = render(tokenizer, TAGGED, sent)
    assert text == render(tokenizer, TAGGED, plain)
    assert '<think>hm</think><tool_call>{"name": "weather", "arguments": {"city": "北京"}}' in text


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].tool_plan }} {{ messages[0].thinking }}", "plan hm"),
        ("{{ [1] | tojson(false, 1) }}", "[\n 1\n]"),
        ("{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}", "1"),
    ],
)
def test_template_sees_what_it_would_in_transformers(tokenizer, source, expected):
    message = {"role": "assistant", "tool_plan": "plan", "reasoning_content": "hm"}
    assert render(tokenizer, source, [message]) == expected


@pytest.mark.parametrize(("source", "ending"), [(TAGGED, "\nIt is "), (BARE, ": It is")])
def test_final_message_can_be_continued(tokenizer, source, ending):
    messages = [USER, {"role": "assistant", "content": "It is "}]
    assert render(tokenizer, source, messages, continue_final_message=True).endswith(ending)


@pytest.mark.parametrize(
    ("source", "messages", "named"),
    [
        (TAGGED, [], "messages"),
        (TAGGED, [{"role": "<|im_end|>", "content": "a"}], r"messages\[0\].role"),
        (TAGGED, [{"role": "user"}], r"messages\[0\].content"),
        (TAGGED, [{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ("{{ raise_exception('roles must alternate') }}", [USER], "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", [USER], "unsafe"),
        ("{{ messages.clear() }}", [USER], "unsafe"),
        ("\n{% if %}", [USER], "line 2"),
    ],
)
def test_bad_messages_and_templates_are_refused_by_name(tokenizer, source, messages, named):
    with pytest.raises(HloserveError, match=named):
        render(tokenizer, source, messages)


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, TAGGED, BARE])
def test_token_ids_are_those_of_transformers(smol_bundle, source):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast.from_pretrained(smol_bundle)
    model = TextModel.load(smol_bundle)
    messages = [
        {"role": "user", "content": " Is 1 < 2?  😀\n\n{{ x }} <"},
        {"role": "assistant", "content": "", **({"tool_calls": [CALL]} if source else {})},
        {"role": "tool", "content": '{"sky": "<clear>"}'},
        {"role": "assistant", "content": "It is"},
    ]
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        options |= {"tools": [WEATHER, CLOCK] if source else None}
        expected = reference.apply_chat_template(messages, chat_template=source, **options)
        actual = encode(
            model.tokenizer, source or model.templates["default"].text, messages, **options
        )
        assert actual == expected["input_ids"]
