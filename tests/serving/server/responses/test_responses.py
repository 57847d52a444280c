import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from hloserve.serving.server.responses.schemas import ResponsesRequest
from hloserve.serving.server.responses.store import Store
from hloserve.serving.server.responses.tools import custom_input
from tests.serving.scripted import ANSWER, CALL, THINK, THOUGHT, WIDE, WIDE_TEXT
from tests.serving.server.calls import cued, prompt_text
from tests.serving.templates import CLOCK, WEATHER

TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
NO_THINKING = {"reasoning": {"effort": "none"}}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


def respond(server, cue, stream=False, **fields):
    fields = {"model": "tiny", "input": "Hi", **cued(cue), **fields}
    if not stream:
        reply = server.client.responses.with_raw_response.create(**fields)
        return Response.model_validate_json(reply.text)
    with server.client.responses.stream(**fields) as events:
        return list(events)[-1].response


def prompt_of(llm, **fields):
    return prompt_text(llm, ResponsesRequest(**fields))


@BOTH_WAYS
@pytest.mark.parametrize("history", ["items", "previous_response_id", "references"])
def test_tool_loop_ends_with_an_answer_and_its_second_step_hits_the_cache(server, stream, history):
    asked = [{"role": "user", "content": f"Weather and time, by {history}?"}]
    first = respond(server, CALL, stream, input=asked, tools=TOOLS, instructions="Be kind")
    calls = first.output[1:]
    assert first.output_text == "Sure."
    assert [(c.name, c.arguments) for c in calls] == [
        ("weather", '{"city": "北京"}'),
        ("clock", "{}"),
    ]

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Ok"} for c in calls
    ]
    items = [*asked, *first.output, *results]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    fields = {
        "items": {"input": items},
        "previous_response_id": {"input": results, "previous_response_id": first.id},
        "references": {"input": [*asked, *references, *results]},
    }[history]
    same = {"tools": TOOLS, "instructions": "Be kind"}
    second = respond(server, WIDE, stream, **fields, **same)
    assert (second.output_text, second.status) == (WIDE_TEXT, "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
    counted = server.client.responses.input_tokens.count(input=items, **same, **cued(WIDE))
    assert counted.input_tokens == second.usage.input_tokens


@pytest.mark.parametrize(
    ("cue", "kind"), [(THINK, "function"), (CALL, "function"), (CALL, "custom")]
)
def test_events_fit_the_clients_types_and_their_deltas_add_up_to_the_items(server, cue, kind):
    tools = [{"type": kind, "name": name} for name in ("weather", "clock")]
    body = {"input": "Hi", "tools": tools, "stream": True, **cued(cue)["extra_body"]}
    blocks = server.call("/v1/responses", body)[1].strip().split("\n\n")
    events = [json.loads(block.partition("data: ")[2]) for block in blocks]
    for number, (block, event) in enumerate(zip(blocks, events, strict=True)):
        assert (block.split()[1], event["sequence_number"]) == (event["type"], number)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == output
    assert len(output) == (2 if cue == THINK else 3)
    for item in output:
        whole = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert (
            "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == whole
        )


@BOTH_WAYS
def test_reasoning_is_an_item_and_is_counted(server, llm, stream):
    response = respond(server, THINK, stream)
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    items = [{"role": "user", "content": "Hi"}, *(item.to_dict() for item in response.output)]
    assert f"<think>{THOUGHT}</think>{ANSWER}" in prompt_of(llm, input=items)


@BOTH_WAYS
def test_response_that_is_cut_short_is_incomplete(server, stream):
    response = respond(server, THINK, stream, max_output_tokens=8)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_client_parses_a_structured_reply(server):
    class Light(BaseModel):
        on: bool

    reply = server.client.responses.parse(
        model="tiny", input="Hi", text_format=Light, **NO_THINKING
    )
    assert isinstance(reply.output_parsed.on, bool)


def test_custom_tool_in_a_namespace_gets_a_text_that_fits_its_regex(server, llm):
    form = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|no"}
    inner = [{"type": "custom", "name": "dial", "format": form}]
    tools = [{"type": "namespace", "name": "phone", "description": "", "tools": inner}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = respond(server, "", **fields, **NO_THINKING).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "phone", "dial")
    assert call.input == "no" or (len(call.input), call.input.isdigit()) == (3, True)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Busy"}
    shown = json.dumps({"name": "phone__dial", "arguments": {"input": call.input}})
    assert shown in prompt_of(llm, input=[call.to_dict(), result])


@pytest.mark.parametrize("arguments", ['{"patch": "a"}', r'{"input": "\ud800"}', '{"input": "a'])
def test_custom_tool_gets_other_arguments_as_they_are(arguments):
    assert custom_input(arguments) == arguments


def test_stored_response_is_read_and_deleted_and_passes_on_no_instructions(server):
    responses = server.client.responses
    kept = respond(server, WIDE, instructions="a" * 200)
    assert responses.retrieve(kept.id).output_text == WIDE_TEXT
    assert respond(server, WIDE, previous_response_id=kept.id).usage.input_tokens < 200
    responses.delete(kept.id)
    for gone in (kept, respond(server, WIDE, store=False)):
        with pytest.raises(openai.NotFoundError, match="not stored"):
            respond(server, WIDE, previous_response_id=gone.id)


def test_store_is_bounded_in_memory_and_time():
    now_s = [0]
    store = Store(max_bytes=10_000, clock=lambda: now_s[0])
    for name in "abc":
        store.put({"id": name}, [{"content": name * 4000}])
    with pytest.raises(Exception, match="404"):
        store.conversation("a")
    now_s[0] = 3599
    assert store.conversation("b") == [{"content": "b" * 4000}]
    now_s[0] = 3601
    with pytest.raises(Exception, match="404"):
        store.conversation("c")


def test_opening_instructions_are_one_system_message_and_later_ones_stay_in_place(llm):
    roles = ["developer", "user", "assistant", "developer", "user"]
    items = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    turns = prompt_of(llm, instructions="I", input=items).split("<|im_start|>")[1:-1]
    shown = ["system\nI\n\n0", "user\n1", "assistant\n2", "user\n3\n\n4"]
    assert [turn.removesuffix("<|im_end|>\n") for turn in turns] == shown


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] is the hosted tool 'web_search'"),
        ({"tools": [{"type": "namespace", "name": "a" * 250, "tools": TOOLS}]}, "over 256"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"input": [{"type": "computer_call", "id": "a"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": []}, "input is empty"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        respond(server, "", **fields)
