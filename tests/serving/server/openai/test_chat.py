import json

import openai
import pytest
from pydantic import BaseModel

from tests.serving.scripted import ANSWER, CALL, THINK, THOUGHT, WIDE, WIDE_TEXT
from tests.serving.server.calls import chat, deltas
from tests.serving.templates import CLOCK, WEATHER

USER = {"role": "user", "content": "Hi"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def test_wide_characters_stream_whole_and_join_to_the_unstreamed_text(server):
    whole = chat(server, WIDE)
    chunks = list(chat(server, WIDE, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == "".join(deltas(chunks)) == WIDE_TEXT
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]][-1] == "stop"
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.completion_tokens == 5


def test_logprobs_of_half_characters_have_their_own_bytes(server):
    entries = chat(server, WIDE, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == f"{WIDE_TEXT}<|im_end|>".encode()
    assert all(entry.token == entry.top_logprobs[0].token != "" for entry in entries)
    chunks = chat(server, WIDE, logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [
        (None, THOUGHT, ANSWER),
        ("END OF", THOUGHT, "It is 2. END IS near, "),
        ("two\nthree", THOUGHT, ANSWER),
        ("+1 is", THOUGHT, ANSWER),
        ("</think>", THOUGHT, ""),
        ("It is 2", THOUGHT, ""),
    ],
)
def test_stop_string_moves_no_text_between_reasoning_and_content(server, stop, reasoning, content):
    choice = chat(server, THINK, stop=stop).choices[0]
    assert (choice.message.reasoning, choice.message.content or "") == (reasoning, content)
    assert choice.stop_reason == (None if content == ANSWER else stop)
    chunks = list(chat(server, THINK, stop=stop, stream=True))
    assert ("".join(deltas(chunks, "reasoning")), "".join(deltas(chunks))) == (reasoning, content)


@pytest.mark.parametrize("fields", [NO_THINKING, {"reasoning_effort": "none"}])
def test_answer_is_in_content_when_thinking_is_off(server, fields):
    message = chat(server, **fields).choices[0].message
    assert (message.content.strip(), getattr(message, "reasoning", None)) == (ANSWER, None)


def test_parallel_tool_calls_are_the_same_streamed_and_not(server):
    choice = chat(server, CALL, tools=[WEATHER, CLOCK]).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("weather", '{"city": "北京"}'), ("clock", "{}")]
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")

    chunks = list(chat(server, CALL, tools=[WEATHER, CLOCK], stream=True))
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    pieces = [call for calls in deltas(chunks, "tool_calls") for call in calls]
    for index, (name, arguments) in enumerate(calls):
        first, *rest = own = [piece for piece in pieces if piece.index == index]
        assert first.id and first.function.name == name
        assert not any(piece.id or piece.function.name for piece in rest)
        assert "".join(piece.function.arguments for piece in own) == arguments


def test_calls_that_the_client_returns_are_taken_as_history(server):
    options = {"model": "tiny", "extra_body": {"chat_template_kwargs": {"cue": CALL}}}
    with server.client.chat.completions.stream(messages=[USER], tools=[CLOCK], **options) as stream:
        message = stream.get_final_completion().choices[0].message
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    reply = chat(server, WIDE, messages=[USER, message, answer], return_token_ids=True)
    prompt = server.call("/detokenize", {"tokens": reply.prompt_token_ids})[1]["prompt"]
    assert '{"name": "weather", "arguments": {"city": "北京"}}' in prompt


def test_tool_choice_none_leaves_calls_as_text(server):
    message = chat(server, CALL, tools=[WEATHER], tool_choice="none").choices[0].message
    assert message.tool_calls is None
    assert "<tool_call>" in message.content


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", **WEATHER}])
def test_forced_call_follows_the_reasoning_and_fits_its_schema(server, tool_choice):
    fields = {"tools": [WEATHER], "tool_choice": tool_choice, "parallel_tool_calls": False}
    message = chat(server, THINK, **fields).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "北京"})
    assert (call.function.name, message.reasoning, message.content) == ("weather", THOUGHT, None)


def test_client_parses_a_structured_reply(server):
    class Light(BaseModel):
        on: bool

    class Room(BaseModel):
        light: Light

    reply = server.client.chat.completions.parse(
        model="tiny", messages=[USER], response_format=Room, n=3, extra_body=NO_THINKING
    )
    assert [type(choice.message.parsed.light.on) for choice in reply.choices] == [bool] * 3


def test_logprobs_under_a_mask_are_valid_json(server):
    body = {"messages": [USER], "logprobs": True, "top_logprobs": 20, **NO_THINKING}
    _, reply = server.call("/v1/chat/completions", body | {"guided_choice": ["yes", "no"]})
    assert reply["choices"][0]["message"]["content"] in ("yes", "no")
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 20


def test_final_message_is_continued(server):
    messages = [USER, {"role": "assistant", "content": WIDE}]
    reply = chat(server, messages=messages, continue_final_message=True, max_completion_tokens=3)
    assert (reply.choices[0].message.content[:4], reply.choices[0].finish_reason) == (
        "Hi 😀",
        "length",
    )


def test_tokenize_gives_the_prompt_that_chat_uses(server):
    reply = chat(server, tools=[WEATHER], max_tokens=1, return_token_ids=True)
    _, counted = server.call("/tokenize", {"messages": [USER], "tools": [WEATHER]})
    tokens = reply.prompt_token_ids
    assert counted == {"tokens": tokens, "count": len(tokens), "max_model_len": 1024}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages.0.role"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice names 'weather'"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\]"),
        ({"functions": [CLOCK["function"]]}, "functions"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"chat_template_kwargs": {"deep": json.loads("[" * 100 + "]" * 100)}}, "nest over 64"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_bad_chat_request_gets_a_400_that_names_the_field(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        chat(server, **fields)


def test_reasoning_has_both_names_and_is_counted(server):
    whole = chat(server, THINK)
    chunks = list(chat(server, THINK, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.reasoning_content == THOUGHT
    assert "".join(deltas(chunks, "reasoning_content")) == THOUGHT
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.completion_tokens_details.reasoning_tokens == 5
