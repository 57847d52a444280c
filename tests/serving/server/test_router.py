"""Real workers behind the real vllm-router."""

import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from hloserve import LLM
from hloserve.models.checkpoints.layout import DEFAULT_BLOCK_SIZE
from tests.serving.processes import HLOSERVE, KEY, Endpoint, Process, free_port
from tests.serving.scripted import CALL
from tests.serving.server.calls import USES_COMPLETIONS, chat, complete, deltas
from tests.serving.templates import WEATHER

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 15), reason="vllm-router needs Python 3.14"),
    USES_COMPLETIONS,
]

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
SEEDED = {"seed": 4, "logprobs": 2, "n": 2, "return_token_ids": True}
PREFILL_LEG = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


@contextmanager
def routed(*flags):
    port = free_port(2)
    command = ["vllm-router", "--host", "127.0.0.1", "--port", port, "--prometheus-port", port + 1]
    command += ["--worker-startup-check-interval", 1, "--api-key", KEY, *flags]
    with Process(command, PATH=PATH) as router:
        router.port = port
        router.wait_until_healthy()
        yield router


@contextmanager
def example(script, folder, *arguments, **environment):
    """Runs a script of examples/, and gives its router. A signal must stop all that it started."""
    launcher = folder / "hloserve"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(HLOSERVE)} "$@"\n')
    launcher.chmod(0o755)
    port, path = free_port(4), f"{folder}{os.pathsep}{PATH}"
    command = [Path(__file__).parents[3] / "examples" / script, *arguments]
    command += ["--served_model_name=tiny", "--threads=1"]
    with Process(command, PORT=str(port), PATH=path, **environment) as router:
        router.port, router.workers = port, [Endpoint(port + 1), Endpoint(port + 2)]
        for endpoint in (*router.workers, router):
            endpoint.wait_until_healthy()
        yield router
        router.process.terminate()
        router.process.wait(60)
        with pytest.raises(ProcessLookupError):
            os.killpg(router.process.pid, 0)


@pytest.fixture(scope="module")
def split(scripted_bundle, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("split"), ("--num_blocks=128", "--kv_lease_s=2")
    keys = {"HLOSERVE_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    with example("prefill_decode.sh", folder, scripted_bundle, *flags, **keys) as router:
        yield router


@pytest.fixture
def workers(split):
    return split.workers


def bits(endpoint, prompt, stream=False, **fields):
    """Each choice's text, tokens and log-probabilities. The router keeps only f32 exact."""
    reply = complete(endpoint, prompt, stream=stream, **SEEDED | fields)
    choices = {}
    for piece in (piece for chunk in (reply if stream else [reply]) for piece in chunk.choices):
        text, tokens, logprobs = choices.setdefault(piece.index, ([], [], []))
        text += piece.text
        tokens += piece.token_ids
        logprobs += [value and np.float32(value) for value in piece.logprobs.token_logprobs]
    return choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [5, 2 * DEFAULT_BLOCK_SIZE, 500])
def test_prefill_plus_decode_gives_the_bits_of_one_server(server, workers, split, length, stream):
    prefill, decode = workers
    prompt = np.random.default_rng([length, stream]).integers(32, 127, length).tolist()
    names = [
        f"hloserve_{n}_total" for n in ("computed_tokens", "kv_received_bytes", "kv_fallbacks")
    ]
    names += [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = np.array([decode.metric(name) for name in names])
    assert bits(split, prompt, stream, n=1) == bits(server, prompt, n=1)
    computed, received, fallbacks, drafts, accepted = [decode.metric(n) for n in names] - before
    # 24 tokens take 23 decodes. How many drafts are tried beside them depends on timing.
    assert computed - 23 - (drafts - accepted) <= DEFAULT_BLOCK_SIZE
    assert (received > 0, fallbacks) == (length > DEFAULT_BLOCK_SIZE, 0)
    prefill.wait_until_idle()


def test_batches_choices_and_echo_survive_the_split(server, split):
    prompts = ["first " * 20, "second " * 20]
    assert bits(split, prompts) == bits(server, prompts)
    assert bits(split, "echoed " * 20, echo=True) == bits(server, "echoed " * 20, echo=True)


def test_chat_with_tools_survives_the_split(split):
    assert chat(split, CALL, tools=[WEATHER]).choices[0].finish_reason == "tool_calls"
    assert "".join(deltas(chat(split, CALL, tools=[WEATHER], stream=True))) == "Sure."


def test_bad_lease_gives_the_same_answer_and_leaks_no_block(server, workers):
    prefill, decode = workers

    def leased(name):
        prompt = f"{name} lease " * 10
        return prompt, complete(prefill, prompt, **PREFILL_LEG).kv_transfer_params

    def assert_computed_again(prompt, handed):
        before = decode.metric("hloserve_kv_fallbacks_total")
        assert bits(decode, prompt, kv_transfer_params=handed) == bits(server, prompt)
        assert decode.metric("hloserve_kv_fallbacks_total") == before + 1

    expired = leased("expired")
    prompt, handed = leased("forged")
    handed["hloserve_leases"][0]["num_blocks"] -= 1
    assert_computed_again(prompt, handed)

    prompt, handed = leased("garbage")
    assert_computed_again(prompt, handed | {"hloserve_leases": "garbage"})

    prompt, handed = leased("another prompt's")
    assert_computed_again(prompt.upper(), handed)

    prompt, handed = leased("replayed")
    complete(decode, prompt, kv_transfer_params=handed)
    complete(decode, [[65 + i] * 990 for i in range(5)])  # evicts what the pull left cached
    assert_computed_again(prompt, handed)

    prefill.wait_until_idle()
    assert_computed_again(*expired)
    decode.wait_until_idle()
    assert prefill.metric("hloserve_kv_live_leases") == 0


@pytest.mark.parametrize("policy", ["cache_aware", "power_of_two"])
def test_replicas_serve_under_each_policy(server, workers, policy):
    replicas = [server, workers[1]]
    prompts = [f"{number} of {policy} " * 12 for number in range(16)]
    before = [replica.metric("vllm:prompt_tokens_total") for replica in replicas]
    with routed("--policy", policy, "--worker-urls", *(r.url for r in replicas)) as router:
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda prompt: bits(router, prompt), prompts))
        if policy == "cache_aware":  # a prompt goes back to the replica that has it
            again = [complete(router, prompt).usage.prompt_tokens_details for prompt in prompts]
            assert all(details.cached_tokens for details in again)
        assert [model.id for model in router.client.models.list()] == ["tiny"]
    after = [replica.metric("vllm:prompt_tokens_total") for replica in replicas]
    assert all(np.greater(after, before))
    assert replies == [bits(server, prompt) for prompt in prompts]


def test_example_of_replicas_serves_an_embedder_with_the_same_bits(embedder_bundle, tmp_path):
    with example("replicas.sh", tmp_path, embedder_bundle) as router, LLM(embedder_bundle) as llm:
        (reply,) = router.client.embeddings.create(model="tiny", input="a cat").data
        assert reply.embedding == llm.embed("a cat")[0].embedding
