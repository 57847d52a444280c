import json
import signal
import sys
import threading
from contextlib import closing

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hloserve
from hloserve.serving.server.openai.schemas import ChatRequest, CompletionRequest
from tests.serving.processes import KEY, Server, wait_until
from tests.serving.scripted import THINK, WIDE, WIDE_TEXT
from tests.serving.server.calls import USES_COMPLETIONS, chat, complete, token_ids
from tests.serving.server.fixtures import JSON, served_here
from tests.serving.splits import QUICK

pytestmark = USES_COMPLETIONS

# 128 choices of 1,000 tokens take far longer than any test waits.
ENDLESS = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True}
GENERATED = "vllm:generation_tokens_total"


@pytest.mark.parametrize(
    "path", ["/v1/models", "/metrics", "/version", "/openapi.json", "/nowhere"]
)
@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Basic {KEY}", "Bearer é"])
def test_key_guards_everything_but_health_and_load(server, path, header):
    status, body = server.call(path, Authorization=header)
    assert (status, body["error"]["type"]) == (401, "authentication_error")
    assert server.call("/health", Authorization=header)[0] == 200
    assert server.call("/get_load", Authorization=header) == (200, {"load": 0})


def test_models_and_version_are_listed(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
        ("tiny", 1024)
    ]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert server.call("/version")[1] == {"version": hloserve.__version__}
    with pytest.raises(openai.NotFoundError, match="use 'tiny'"):
        server.client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/nowhere", None, {}, 404),
        ("/v1/completions", None, {}, 405),
        ("/v1/completions", b"", {}, 400),
        ("/v1/completions", b"[1]", {}, 400),
        ("/v1/completions", b'{"prompt": "\xff"}', {}, 400),
        ("/v1/completions", rb'{"prompt": "\ud800"}', {}, 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', {}, 400),
        pytest.param("/v1/completions", b"[" * 100_000, {}, 400, id="nested"),
        pytest.param("/v1/completions", b"[]" * 600_000, {}, 413, id="brackets"),
        pytest.param("/v1/completions", b"1," * (2**20 + 1), {}, 413, id="values"),
        pytest.param("/v1/completions", rb'"\\":' * (2**17 + 1), {}, 413, id="fields"),
        ("/v1/completions", b"{}", {"Content-Type": "text/plain"}, 415),
        ("/v1/completions", b"{}", {"Content-Length": str(2**30)}, 413),
        ("/v1/completions", iter([b" " * 2**20] * 9), {}, 413),
        ("/tokenize", b"{}", {}, 400),
        ("/detokenize", b'{"tokens": [304]}', {}, 400),
    ],
)
def test_every_error_has_openais_shape(server, path, body, headers, status):
    actual, reply = server.call(path, body, **headers)
    assert (actual, sorted(reply["error"])) == (status, ["code", "message", "param", "type"])


def test_punctuation_in_a_text_counts_toward_no_limit(server):
    body = {"prompt": "a", "note": '\\"{[:,' * 2**17, "path": "\\", "other": "{" * 2**18}
    assert server.call("/tokenize", body)[1]["tokens"] == [97]


def test_usage_counts_the_drafts_that_the_engine_accepted(llm, eager_drafts):
    name = "vllm:spec_decode_num_accepted_tokens_total"

    def draft():
        before = server.metric(name)
        usage = complete(server, "a" * 40, logit_bias={97: 100}, max_tokens=200).usage
        accepted = usage.completion_tokens_details.accepted_prediction_tokens
        assert accepted == server.metric(name) - before
        return accepted

    with served_here(llm) as server:
        wait_until(draft)  # drafting pauses where it has not paid


def test_body_saved_with_a_byte_order_mark_is_read(server):
    assert server.call("/tokenize", b'\xef\xbb\xbf{"prompt": "a"}\r\n')[1]["tokens"] == [97]


FIELDS = st.sampled_from(sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields}))


@QUICK
@given(
    st.sampled_from(["/v1/completions", "/v1/chat/completions", "/tokenize"]),
    st.dictionaries(FIELDS, JSON, min_size=1, max_size=2),
)
def test_no_value_of_any_field_gives_a_500(server, path, fields):
    body = (
        {"prompt": "a"} if "chat" not in path else {"messages": [{"role": "user", "content": "a"}]}
    )
    assert server.call(path, body | {"max_tokens": 2} | fields)[0] < 500


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_stops_generation_and_frees_its_blocks(server, stream):
    before = server.metric(GENERATED)
    with closing(server.send("/v1/completions", ENDLESS | {"stream": stream})):
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc"))
    server.wait_until_idle()
    assert server.metric(GENERATED) - before < 128 * 1000 / 2


def test_full_queue_gives_a_429_with_retry_after(server):
    with closing(server.send("/v1/completions", ENDLESS)):
        wait_until(lambda: server.call("/get_load")[1] == {"load": 128})
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(server)
    server.wait_until_idle()
    assert refusal.value.response.headers["Retry-After"] == "1"


def test_reader_that_never_reads_stalls_nobody(server):
    before = server.metric(GENERATED)
    flood = ENDLESS | {"prompt": "a" * 100, "n": 64, "max_tokens": 1, "logprobs": 100}
    with closing(server.send("/v1/completions", flood | {"echo": True, "stream": True})):
        wait_until(lambda: server.metric(GENERATED) == before + 64)
        assert complete(server).usage.completion_tokens == 24
        assert server.call("/get_load")[1] == {"load": 64}
    server.wait_until_idle()


def test_metrics_count_tokens_hits_and_latencies(server):
    names = ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    names += ["generation_tokens_total", "prefix_cache_hits_total", "num_preemptions_total"]
    before = [server.metric(f"vllm:{name}") for name in names]
    for _ in range(2):
        complete(server, "m" * 33, max_tokens=5)
    after = [server.metric(f"vllm:{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [2, 8, 10, 32, 0]


def test_browsers_get_no_cors_and_the_log_has_no_prompt_or_key(server):
    server.call(f"/v1/completions?key={KEY}", {"prompt": "a private matter"})
    with closing(server.send("/v1/models", Origin="http://page.test")) as connection:
        assert connection.getresponse().getheader("Access-Control-Allow-Origin") is None
    assert not any(text in server.log() for text in (KEY, "private", "Traceback"))


@pytest.mark.slow
def test_flags_reach_the_server_and_sigterm_drains_it(scripted_bundle):
    flags = ["--max-tokens", "3", "--num_blocks=8", "--allowed_origins=http://page.test"]
    flags += ["--log_format=json", "--log_level=DEBUG", "--temperature=0"]
    flags += ["--default_chat_template_kwargs=" + json.dumps({"cue": WIDE})]
    with Server(scripted_bundle, *flags, "--shutdown_timeout=1") as server:
        greedy, unset, hot = (token_ids(server, temperature=t) for t in (0, None, 5))
        assert greedy == unset != hot
        assert (
            server.client.responses.create(input="Hi", max_output_tokens=9).output_text == WIDE_TEXT
        )
        assert chat(server, THINK).choices[0].message.reasoning
        assert complete(server, max_tokens=None).usage.completion_tokens == 3
        with pytest.raises(openai.BadRequestError):  # it could never fit the pool
            complete(server, "a" * 200, max_tokens=200)
        with closing(server.send("/v1/models", Origin="http://page.test")) as connection:
            assert connection.getresponse().getheader("Access-Control-Allow-Origin")
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = complete(server, n=4, max_tokens=50, **options)
        next(chunks)
        endless = server.send("/v1/completions", ENDLESS | {"prompt": ["a"] * 7, "max_tokens": 250})
        wait_until(lambda: server.call("/get_load")[1]["load"] >= 7 * 128)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 200
        with closing(endless):
            assert endless.getresponse().status == 503
        assert server.process.wait(60) == 0
        lines = [json.loads(line) for line in server.log().splitlines()]
    assert {("DEBUG", "/get_load", 200), ("INFO", "/v1/completions", 503)} <= {
        (line["level"], line.get("path"), line.get("status")) for line in lines
    }


def test_disconnect_abandons_preparation_and_gives_up_its_place(llm, monkeypatch):
    started, abandoned = threading.Semaphore(0), threading.Semaphore(0)

    def encode(*arguments):
        left = threading.Event()
        arguments[-1].on_abandon(left.set)
        started.release()
        if left.wait(60):
            abandoned.release()

    monkeypatch.setattr(llm.jobs, "encode", encode)
    with served_here(llm) as local:
        for path in ("/v1/completions", "/tokenize"):
            with closing(local.send(path, {"prompt": "a"})):
                assert started.acquire(timeout=60)
            assert abandoned.acquire(timeout=60)
        local.wait_until_idle()


DIES_AT_FIFTY_TOKENS = """
from hloserve.cli.main import run
from hloserve.runtime.engine.core import EngineCore

def step(core, step=EngineCore.step):
    if core.counts["generated_tokens"] >= 50 and core.counts["prompt_tokens"] >= 2:
        raise MemoryError
    return step(core)

EngineCore.step = step
run()
"""


@pytest.mark.slow
def test_server_fails_its_open_requests_and_exits_with_1_when_the_engine_dies(scripted_bundle):
    program = [sys.executable, "-c", DIES_AT_FIFTY_TOKENS]
    with Server(scripted_bundle, "--shutdown_timeout=600", program=program) as server:
        with closing(server.send("/v1/completions", ENDLESS | {"n": 32})) as whole:
            _, events = server.call("/v1/completions", ENDLESS | {"n": 32, "stream": True})
            assert whole.getresponse().status == 500
        assert '"server_error"' in events.splitlines()[-4]
        assert server.process.wait(60) == 1
        assert "hloserve: the engine died of MemoryError()" in server.log()


def test_health_fails_once_the_engine_has_died(scripted_bundle):
    with hloserve.LLM(scripted_bundle, num_blocks=256) as llm, served_here(llm) as local:
        llm.session.kv_cache.close()  # the next step finds no pool
        _, events = local.call("/v1/completions", {"prompt": "a", "stream": True})
        statuses = [local.call("/health")[0], local.call("/v1/completions", {"prompt": "a"})[0]]
    failure, done = (event.removeprefix("data: ") for event in events.strip().split("\n\n"))
    assert (json.loads(failure)["error"]["type"], done) == ("server_error", "[DONE]")
    assert statuses == [503, 503]
