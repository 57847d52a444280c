import anthropic
import pytest
from anthropic.types import Message
from pydantic import BaseModel

from hloserve import HloserveError
from hloserve.serving.server.anthropic.schemas import MessagesRequest
from tests.serving.processes import KEY
from tests.serving.scripted import ANSWER, CALL, THINK, THOUGHT, WIDE, WIDE_TEXT
from tests.serving.server.calls import cued, prompt_text
from tests.serving.templates import WEATHER

USER = {"role": "user", "content": "Hi"}
TOOLS = [
    {"name": "weather", "input_schema": WEATHER["function"]["parameters"]},
    {"name": "clock", "input_schema": {"type": "object"}},
]
THINKING = {"thinking": {"type": "adaptive"}}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, timeout=120
    ) as client:
        yield client


def ask(client, cue, stream=False, **fields):
    fields = {"model": "tiny", "max_tokens": 32_000, "messages": [USER], **cued(cue), **fields}
    if not stream:
        return Message.model_validate(client.messages.with_raw_response.create(**fields).json())
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def text(text):
    return {"type": "text", "text": text}


@BOTH_WAYS
def test_tool_loop_ends_with_an_answer_and_its_second_step_hits_the_cache(client, stream):
    messages = [{"role": "user", "content": f"Weather and time, {stream}?"}]
    first = ask(client, CALL, stream, messages=messages, tools=TOOLS)
    said, *calls = first.content
    assert (said.text, first.stop_reason) == ("Sure.", "tool_use")
    assert [(c.name, c.input) for c in calls] == [("weather", {"city": "北京"}), ("clock", {})]

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Fine"} for c in calls]
    messages += [{"role": "assistant", "content": first.content}, USER | {"content": results}]
    second = ask(client, WIDE, stream, messages=messages, tools=TOOLS)
    assert ([b.text for b in second.content], second.stop_reason) == ([WIDE_TEXT], "end_turn")
    before, after = (
        m.usage.input_tokens + m.usage.cache_read_input_tokens for m in (first, second)
    )
    assert second.usage.cache_read_input_tokens > before - 48
    counted = client.messages.count_tokens(
        model="tiny", messages=messages, tools=TOOLS, **cued(WIDE)
    )
    assert counted.input_tokens == after


@BOTH_WAYS
def test_reasoning_is_a_thinking_block_and_is_counted(client, stream):
    message = ask(client, THINK, stream, **THINKING)
    thought, answer = message.content
    assert (thought.thinking, answer.text) == (THOUGHT, ANSWER)
    assert thought.signature
    assert message.usage.output_tokens_details.thinking_tokens == 5
    hidden = ask(client, THINK, stream, thinking={"type": "adaptive", "display": "omitted"})
    assert (hidden.content[0].thinking, hidden.content[1].text) == ("", ANSWER)


def test_sdks_tool_runner_goes_on_without_the_thread_that_it_asks_for(client):
    cities = []

    @anthropic.beta_tool
    def weather(city: str):
        cities.append(city)
        return "Fine"

    tools = [weather, anthropic.beta_tool(lambda: "Noon", name="clock")]
    fields = {"model": "tiny", "max_tokens": 99, "messages": [USER], "max_iterations": 2}
    first, second = client.beta.messages.tool_runner(tools=tools, **fields, **cued(CALL))
    assert cities[0] == "北京"
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 48


def test_budget_closes_the_reasoning(client):
    message = ask(client, THINK, thinking={"type": "enabled", "budget_tokens": 2})
    assert (
        THOUGHT.startswith(message.content[0].thinking) and message.content[0].thinking != THOUGHT
    )
    assert message.content[1].text == ANSWER


def test_model_thinks_only_if_it_is_asked_to(llm):
    prompts = [prompt_text(llm, MessagesRequest(messages=[USER], **f)) for f in ({}, THINKING)]
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [True, False]


@BOTH_WAYS
def test_each_end_has_its_stop_reason(client, stream):
    stopped = ask(client, THINK, stream, stop_sequences=["END OF"], **THINKING)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END OF")
    assert ask(client, WIDE, stream, max_tokens=2).stop_reason == "max_tokens"
    long = [{"role": "user", "content": "a" * 980}]
    full = ask(client, "", stream, messages=long, **cued(WIDE, ignore_eos=True))
    assert full.stop_reason == "model_context_window_exceeded"


@BOTH_WAYS
def test_call_that_is_cut_short_is_no_tool_use(client, stream):
    message = ask(client, CALL, stream, tools=TOOLS, max_tokens=4)
    assert message.stop_reason == "max_tokens"
    assert [block.type for block in message.content] == ["text"]


def test_forced_tool_and_output_format_hold(client):
    class Light(BaseModel):
        on: bool

    (call,) = ask(client, "", tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    assert call.input["city"] in ("Oslo", "北京")
    reply = client.messages.parse(model="tiny", max_tokens=99, messages=[USER], output_format=Light)
    assert isinstance(reply.parsed_output.on, bool)


def test_last_assistant_message_is_continued(client):
    messages = [USER, {"role": "assistant", "content": WIDE}]
    assert ask(client, "", messages=messages).content[0].text == WIDE_TEXT


def test_system_message_can_last_one_turn_and_set_the_effort():
    passing = {"role": "system", "clear_at": "next_user_message"}
    messages = [USER, passing | {"content": "Old"}, USER, passing | {"content": "New"}]
    messages.append({"role": "system", "output_config": {"effort": "low"}})
    (chat,) = MessagesRequest(messages=messages, output_config={"effort": "max"}).prompts()
    assert [turn["content"] for turn in chat.messages] == ["Hi\n\nHi\n\nNew"]
    assert chat.chat_template_kwargs["reasoning_effort"] == "low"


def test_billing_line_and_later_system_messages_leave_the_prefix_as_it_was(llm):
    call = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("No")], "is_error": True}
    messages = [USER, {"role": "system", "content": "9 left"}]
    later = [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, call]}]
    later += [USER | {"content": [result]}, {"role": "system", "content": [text("8 left")]}]
    first, second = (
        prompt_text(
            llm,
            MessagesRequest(
                system=[text(f"x-anthropic-billing-header: cch={len(turns)};"), text("Be kind")],
                messages=turns,
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                **THINKING,
            ),
        )
        for turns in (messages, messages + later)
    )
    assert second.startswith(first) and "billing" not in first
    assert second.count("<|im_start|>system") == 1
    for shown in ("system\nBe kind<", "Hi\n\n9 left", "<think>Hm<", "Error: No\n\n8 left"):
        assert shown in second


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, r"tools\[0\].*web_search"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, r"content\[0\].*'image'"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"n": 2}, "n is not"),
        ({"stop": "a", "stop_sequences": ["b"]}, "stop_sequences"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, fields, named):
    with pytest.raises(ValueError, match=named) as refusal:
        prompt_text(llm, MessagesRequest(**{"messages": [USER], **fields}))
    assert refusal.type is HloserveError or "HloserveError" in repr(refusal.value.errors())


def test_client_raises_its_own_errors(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, "", messages=[USER | {"content": "a" * 2000}])
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        ask(client.with_options(api_key="wrong"), "")
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert refusal.value.request_id
