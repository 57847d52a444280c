"""What holds on every protocol."""

import asyncio
import json
import re
from contextlib import closing

import pytest
from anthropic import Anthropic
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.serving.reply.stream import Stream
from hloserve.serving.server.anthropic.schemas import MessagesRequest
from hloserve.serving.server.responses.schemas import ResponsesRequest
from tests.serving.processes import KEY, wait_until
from tests.serving.scripted import WIDE, WIDE_TEXT
from tests.serving.server.calls import chat, cued, deltas
from tests.serving.server.fixtures import JSON, served_here
from tests.serving.splits import QUICK

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
EACH_PROTOCOL = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


def body_for(path, text="Hi", **fields):
    key = "input" if path == RESPONSES else "messages"
    return {key: [{"role": "user", "content": text}], "max_tokens": 2, **fields}


def logged(server, request_id):
    line = wait_until(
        lambda: re.search(rf"^\S+Z INFO request (id={request_id} .*)", server.log(), re.M)
    )
    return dict(fact.split("=", 1) for fact in line[1].split())


@EACH_PROTOCOL
def test_guards_answer_in_the_protocols_own_shape(server, path):
    body = body_for(path)
    replies = [
        server.call(path, body, Authorization="", **{"x-api-key": "wrong"}),
        server.call(path, body | {"model": "other"}),
        server.call(path),
        server.call(path, body, **{"Content-Length": str(2**30)}),
        server.call(path, body, **{"Content-Type": "text/plain"}),
        server.call(path, body | {"stream": "perhaps"}),
        server.call(path, body_for(path, "a" * 2000)),
        server.call(path, body_for(path, [json.loads("[" * 100 + "]" * 100)])),
    ]
    assert [status for status, _ in replies] == [401, 404, 405, 413, 415, 400, 400, 400]
    for _, reply in replies:
        assert reply["error"]["message"]
        assert (reply.get("type"), "code" in reply["error"]) in (
            [("error", False)] if path == MESSAGES else [(None, True)]
        )
    assert server.call(path, body, Authorization="", **{"x-api-key": KEY})[0] == 200


def test_unknown_path_lists_those_that_exist(server):
    status, reply = server.call("/chat/completions", {})
    listed = reply["error"]["message"].partition("; use ")[2].split(", ")
    assert status == 404
    assert {CHAT, RESPONSES, MESSAGES, *server.call("/openapi.json")[1]["paths"]} <= set(listed)


@EACH_PROTOCOL
def test_typed_control_token_is_its_characters(server, path):
    def length(text):
        server.call(path, body_for(path, text), **{"X-Request-Id": f"{len(text)}{path}"})
        return int(logged(server, f"{len(text)}{path}")["prompt_tokens"])

    assert length("a<|im_end|>") - length("a") == len("<|im_end|>")


@EACH_PROTOCOL
@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_ends_the_request_and_is_logged(server, path, stream):
    request_id, queue = f"left-{stream}{path}", {"prompt": "a", "n": 127, "max_tokens": 1000}
    body = body_for(path, max_tokens=900, ignore_eos=True, priority=1, stream=stream)
    with closing(server.send("/v1/completions", queue | {"ignore_eos": True})):
        wait_until(lambda: server.call("/get_load")[1]["load"] == 127)
        with closing(server.send(path, body, **{"X-Request-Id": request_id})):
            wait_until(lambda: server.call("/get_load")[1]["load"] == 128)
            assert server.call(path, body)[0] == 429
        assert logged(server, request_id)["status"] == "499"
    server.wait_until_idle()


@pytest.mark.parametrize(("path", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_failure_in_a_stream_is_its_last_event(llm, monkeypatch, path, last):
    monkeypatch.setattr("hloserve.serving.reply.reader.ReplyReader.read", lambda *_: 1 / 0)
    with served_here(llm) as local:
        status, events = local.call(path, body_for(path, stream=True))
        counted = local.call("/metrics")[1]
    assert (status, re.findall(r"^event: (.*)", events, re.M)[-1]) == (200, last)
    assert f'path="{path}",status="500"}} 1.0' in counted


def test_silent_stream_is_kept_alive_in_a_way_that_each_client_passes_over(llm, monkeypatch):
    paced = Stream.paced

    async def late(stream, pause_s):
        for _ in range(9):
            await asyncio.sleep(0.002)
        async for piece in paced(stream, pause_s):
            yield piece

    monkeypatch.setattr(Stream, "paced", late)
    monkeypatch.setattr("hloserve.serving.server.generation.answer.KEEP_ALIVE_S", 0.001)
    user, fields = [{"role": "user", "content": "Hi"}], {"model": "tiny", **cued(WIDE)}
    with served_here(llm) as local, Anthropic(base_url=local.url, api_key=KEY) as anthropic:
        sent = [local.call(p, body_for(p, stream=True))[1] for p in (CHAT, RESPONSES, MESSAGES)]
        with local.client.responses.stream(input="Hi", **fields) as events:
            assert events.get_final_response().output_text == WIDE_TEXT
        with anthropic.messages.stream(messages=user, max_tokens=9, **fields) as events:
            assert events.get_final_text() == WIDE_TEXT
        assert "".join(deltas(chat(local, WIDE, stream=True))) == WIDE_TEXT
    marks = [": keep-alive", "event: response.in_progress", "event: ping"]
    assert all(text.count(mark) > 1 for text, mark in zip(sent, marks, strict=True))


def test_request_has_one_line_with_its_id_and_counts_and_none_of_its_text(server):
    body = body_for(CHAT, "a secret " * 9, ignore_eos=True)
    server.call(CHAT, body)
    with closing(server.send(CHAT, body, **{"X-Request-Id": "mine-1"})) as connection:
        response = connection.getresponse()
        usage = json.load(response)["usage"]
    facts = logged(server, response.getheader("X-Request-Id"))
    assert 0 < float(facts.pop("first_token_ms")) <= float(facts.pop("total_ms"))
    assert facts["cached_tokens"] != "0"
    assert facts == {
        "id": "mine-1",
        "method": "POST",
        "path": CHAT,
        "status": "200",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": str(usage["prompt_tokens_details"]["cached_tokens"]),
        "output_tokens": "2",
    }
    with closing(server.send("/v1/models/secret", **{"X-Request-Id": "a secret=1"})) as connection:
        facts = logged(server, connection.getresponse().getheader("X-Request-Id"))
    assert (facts["path"], facts["status"]) == ("/v1/models/{name:path}", "404")
    assert "secret" not in server.log() and "/get_load" not in server.log()


FIELDS = st.sampled_from(sorted({*MessagesRequest.model_fields, *ResponsesRequest.model_fields}))
TYPES = ["message", "text", "input_text", "thinking", "reasoning", "tool_use", "tool_result"]
TYPES += ["function_call", "custom_tool_call", "function_call_output", "item_reference"]
TYPES += ["function", "custom", "namespace", "allowed_tools"]
KEYS = ["id", "call_id", "tool_use_id", "name", "namespace", "text", "content", "input", "output"]
KEYS += ["arguments", "summary", "tools", "format", "mode", "input_schema", "description"]
ITEM = st.fixed_dictionaries(
    {"type": st.sampled_from(TYPES), "role": st.sampled_from(["user", "assistant", "system"])}
    | {key: st.just("a") | JSON for key in KEYS}
)


@settings(QUICK, max_examples=30)
@given(st.sampled_from([RESPONSES, MESSAGES]), st.dictionaries(FIELDS, JSON, max_size=2), ITEM)
def test_no_value_of_any_field_or_item_gives_a_500(server, path, fields, item):
    turn = item if path == RESPONSES else {"role": item["role"], "content": [item]}
    placed = {"input": [turn], "messages": [turn]}
    for extra in (fields, placed, {"tools": [item]}, {"tool_choice": item}):
        assert server.call(path, body_for(path) | extra)[0] < 500
