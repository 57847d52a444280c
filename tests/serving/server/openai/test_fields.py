"""Fields that a server may be tempted to drop, and the limits on what they ask for."""

import json

import pytest

from hloserve import HloserveError
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.generation.jobs import build_jobs
from hloserve.serving.server.openai.schemas import ChatRequest
from tests.serving.scripted import THINK
from tests.serving.server.calls import USES_COMPLETIONS, complete

pytestmark = USES_COMPLETIONS

MESSAGES = [{"role": "user", "content": "Hi"}]
IM_START = 257


def request_for(llm, **fields):
    body = ChatRequest(messages=MESSAGES, **fields)
    return build_jobs(llm.jobs, body, body.sampling_params(), Preparation())[0].request


def test_hidden_special_token_is_a_stop_string(server):
    (choice,) = complete(server, stop=["<|im_start|>"], logit_bias={IM_START: 100}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", "<|im_start|>")


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {97: 100, 98: 100, IM_START: 100, 0xE4: 100}, "seed": 1},
        {"prompt": THINK, "stop": "END IS near, END OF", "temperature": 0},
        {"prompt": "e\u0301 <|im_end|>b", "logit_bias": {97: 100}, "echo": True},
    ],
)
def test_every_offset_indexes_the_returned_text(server, fields):
    (whole,) = complete(server, logprobs=0, **fields).choices
    chunks = complete(server, logprobs=0, stream=True, **fields)
    offsets = whole.logprobs.text_offset
    assert [i for chunk in chunks for i in chunk.choices[0].logprobs.text_offset] == offsets
    assert offsets == sorted(offsets)
    assert offsets[-1] <= len(whole.text)
    for token, offset in zip(whole.logprobs.tokens, offsets, strict=True):
        if token != "<|im_start|>" and not token.startswith("bytes:"):
            assert token.startswith(whole.text[offset : offset + len(token)])


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_schema_beside_the_type_is_enforced(server, kind):
    reply = complete(
        server, response_format={"type": kind, "schema": {"const": {"a": 1}}}, ignore_eos=False
    )
    assert json.loads(reply.choices[0].text) == {"a": 1}


@pytest.mark.parametrize(
    "form", [{"type": "text"}, {"type": "json_schema", "json_schema": {"schema": {"const": 2}}}]
)
def test_schema_that_would_be_dropped_is_refused(llm, form):
    with pytest.raises(HloserveError, match="one schema"):
        request_for(llm, response_format=form | {"schema": {"const": 1}})


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"enable_thinking": False, "reasoning_effort": "high"},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
    ],
)
def test_thinking_is_turned_off_in_any_form(llm, fields):
    prompt = llm.tokenizer.decode(request_for(llm, **fields).prompt_token_ids)
    assert prompt.endswith("<think></think>")


def test_priority_reaches_the_engine(llm):
    assert (request_for(llm).priority, request_for(llm, priority=-2).priority) == (0, -2)


@pytest.mark.parametrize(
    "body", [{"prompt": "a" * 1024}, {"prompt": "a" * 99_000}, {"prompt": "a", "max_tokens": 1024}]
)
def test_request_past_the_context_has_the_code_and_words_that_clients_know(server, body):
    status, reply = server.call("/v1/completions", body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert reply["error"]["message"].startswith("This model's maximum context length is 1024 ")


def test_other_codes_are_strings_or_null(server):
    calls = [
        server.call("/v1/completions", {"prompt": ""}),
        server.call("/v1/models/other"),
        server.call("/v1/models", Authorization=""),
    ]
    codes = [None, "model_not_found", "invalid_api_key"]
    assert [reply["error"]["code"] for _, reply in calls] == codes


@pytest.mark.parametrize("stream", [False, True])
def test_replys_logprobs_are_bounded(llm, stream):
    heavy = {"n": 128, "logprobs": True, "top_logprobs": 100, "stream": stream}
    with pytest.raises(HloserveError, match="1,048,576 logprobs, which allows 81 tokens"):
        request_for(llm, max_tokens=200, **heavy)
    assert request_for(llm, **heavy).params.max_tokens == 81
    assert request_for(llm, **heavy | {"n": 1}).params.max_tokens is None


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"n_predict": -1, "max_tokens": 7, "grammar": ""}, {"max_tokens": 7}),
        ({"max_new_tokens": 7}, {"max_tokens": 7}),
        ({"grammar": 'root ::= "a"'}, {"guided_grammar": 'root ::= "a"'}),
        ({"json_schema": {"const": 1}}, {"guided_json": {"const": 1}}),
        ({"reasoning_budget": 0}, {"thinking_token_budget": 0}),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, {"thinking_token_budget": 3}),
    ],
)
def test_other_servers_names_mean_ours(theirs, ours):
    params = [ChatRequest(messages=MESSAGES, **f).sampling_params() for f in (theirs, ours, {})]
    assert params[0] == params[1] != params[2]


def test_two_structures_are_refused_by_name(llm):
    with pytest.raises(HloserveError, match="only one of json_schema and grammar"):
        request_for(llm, grammar='root ::= "a"', json_schema={})
