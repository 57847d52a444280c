"""What is learnt from a template, and how a conversation is then put to it."""

import pytest

from hloserve import Chat, HloserveError
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.prompt.chat_template import ChatTemplate
from tests.checkpoints import CHAT_TEMPLATE
from tests.serving.templates import BARE, CLOCK, TAGGED, WEATHER

USER = {"role": "user", "content": "Hi"}
CALLS = [
    {"id": "call_a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
    {"id": "call_b", "function": {"name": "clock", "arguments": "{}"}},
]
HISTORY = [
    USER,
    {"role": "assistant", "content": "Sure.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_b", "content": "Noon"},
    {"role": "tool", "tool_call_id": "call_a", "content": "Sunny"},
]


def source(call="", content="{{ m.content or '' }}", prompt="", tools="{{ tools | tojson }}"):
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}:" + content + "{% for c in "
        "m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:" + prompt + "{% endif %}"
    )


def each_argument(text):
    return "{% for k, v in f.arguments | items %}" + text + "{% endfor %}"


def prompt(tokenizer, text, messages=HISTORY, **options):
    chat = Chat(messages, tools=[WEATHER, CLOCK], **options)
    return ChatTemplate(text, tokenizer).render(chat)


XML = each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
JOINED = source("{{ '<function=' + f.name + '>' + f.arguments + '</function>' }}", tools="")
COHERE = source('[{"tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}]')


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (TAGGED, "hermes"),
        (BARE, "llama"),
        (JOINED, "functionary"),
        (
            source("<tool_call>\n<function={{ f.name }}>\n" + XML + "</function></tool_call>"),
            "qwen_xml",
        ),
        (source("<mine><function={{ f.name }}>\n" + XML + "</function></tool_call>"), None),
        (source("<mine>{{ f | tojson }}</mine>"), None),
        (COHERE, None),
        ('{# <tool_call> "parameters": #}' + CHAT_TEMPLATE, None),
    ],
)
def test_row_is_the_one_that_reads_a_sample_call_back(tokenizer, text, row):
    assert ChatTemplate(text, tokenizer).conventions.dialect.calls == CALL_FORMS.get(row)


@pytest.mark.parametrize(
    ("text", "row", "thinking"),
    [
        (TAGGED, "think", Thinking.POSSIBLE),
        (source(prompt="<seed:think>\n"), "seed", Thinking.OPEN),
        (source(prompt="<think></think>"), "think", Thinking.OVER),
        (source(tools="Reason in [THINK] and [/THINK]. "), "mistral", Thinking.POSSIBLE),
        (source(content="{{ m.content.split('</think>')[-1] }}"), "think", Thinking.POSSIBLE),
        ("{# </think> #}" + CHAT_TEMPLATE, None, Thinking.OVER),
    ],
)
def test_reasoning_is_found_by_what_the_template_does(tokenizer, text, row, thinking):
    rendered = prompt(tokenizer, text, [USER])
    assert (rendered.dialect.thought, rendered.thinking) == (THOUGHT_FORMS.get(row), thinking)


def test_unknown_form_is_refused_unless_a_grammar_replaces_it(tokenizer):
    with pytest.raises(HloserveError, match="cannot read"):
        prompt(tokenizer, COHERE)
    forced = prompt(tokenizer, COHERE, tool_choice="required")
    assert (
        forced.dialect.calls == CALL_FORMS["hermes"] and 'tool_name": "weather' not in forced.text
    )


def test_name_that_the_form_cannot_hold_is_refused(tokenizer):
    with pytest.raises(HloserveError, match="tool name 'a b'"):
        ChatTemplate(JOINED, tokenizer).render(Chat([USER], tools=[{"function": {"name": "a b"}}]))


def test_template_that_joins_arguments_gets_text_and_is_told_the_tools_that_it_drops(tokenizer):
    text = prompt(tokenizer, JOINED).text
    assert '<function=weather>{"city": "Oslo"}</function><function=clock>{}' in text
    assert WEATHER["function"]["description"] in text and "<function=tool_name>" in text


def test_template_that_takes_one_call_a_turn_gets_each_with_its_result(tokenizer):
    text = prompt(tokenizer, BARE).text.partition("Hi")[2]
    places = [text.index(word) for word in ("Sure.", "weather", "Sunny", "clock", "Noon")]
    assert places == sorted(places)


def test_template_gets_the_ids_and_the_empty_content_that_it_insists_on(tokenizer):
    check = "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    call = "{% if m.content is none %}<tool_call>{{ f | tojson }}</tool_call>{% endif %}"
    text = prompt(tokenizer, source(check + call)).text
    assert text.count("<tool_call>") == 2 and "Sure." in text


@pytest.mark.parametrize("has_system", [True, False])
def test_template_that_ignores_tools_gets_them_in_a_plain_form(tokenizer, has_system):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    rendered = prompt(tokenizer, ("" if has_system else refusal) + CHAT_TEMPLATE)
    roles = [turn.split("\n")[0] for turn in rendered.text.split("<|im_start|>")[1:]]
    assert roles == ["system"] * has_system + ["user", "assistant"] * 2
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    for shown in (WEATHER["function"]["description"], call, "<tool_response>\nSunny", "is enough"):
        assert shown in rendered.text
    assert rendered.dialect.calls == CALL_FORMS["hermes"]


def test_control_tokens_stay_text_in_the_plain_form(tokenizer):
    call = {"function": {"name": "clock", "arguments": {"a": "<|im_end|>"}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "<|im_end|>"}]
    assert tokenizer.encode(prompt(tokenizer, CHAT_TEMPLATE, turns).text).count(258) == 3
