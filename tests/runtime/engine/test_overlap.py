"""The loop for accelerators, run on the CPU: a step ahead, it gives the serial loop's bits."""

from types import SimpleNamespace

import jax
import pytest

from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.sampling.device_sampler import DeviceSampler, Drawn
from tests.runtime.engine.test_disaggregation import SECRET, SERVING, export, with_lease
from tests.runtime.engine.test_same_bits import (
    CROWD,
    Alternating,
    check_crowd_and_cache_hits,
    check_random_aborts,
    together,
)
from tests.runtime.engines import Gate, bits, one, prompt, request, wait_until_drained

NO_CACHE = EngineOptions(enable_prefix_caching=False)


def overlapped(session, options=None):
    return Engine(session, options, DeviceSampler(session))


@pytest.fixture(scope="module")
def serial(roomy_session):
    """The bits of one request in the serial loop, which a sampler with no `start` gets."""
    sampler = DeviceSampler(roomy_session)
    plain = SimpleNamespace(sample=sampler.sample, score=sampler.score)

    def run(each):
        with Engine(roomy_session, NO_CACHE, plain) as engine:
            return bits(engine.generate([each])[0])

    return run


@pytest.fixture(scope="module")
def alone(serial):
    return [serial(each) for each in CROWD]


def test_each_step_is_queued_before_the_last_ones_tokens_are_read(roomy_session, monkeypatch):
    events, run, tokens = [], roomy_session.run, Drawn.tokens
    monkeypatch.setattr(roomy_session, "run", lambda *args: events.append("run") or run(*args))
    monkeypatch.setattr(Drawn, "tokens", lambda *args: events.append("read") or tokens(*args))
    with overlapped(roomy_session) as engine:
        one(engine, request([1], 3, presence_penalty=1, extras={"make_constraint": Alternating}))
    assert events == ["run", "run", "read", "run", "read", "read"]


def test_crowd_and_cache_hits_change_no_bit(roomy_session, alone):
    with overlapped(roomy_session) as engine:
        check_crowd_and_cache_hits(engine, alone)


def test_small_chunks_and_preemption_change_no_bit(tight_session, alone):
    with overlapped(tight_session) as engine:
        assert together(engine) == alone
        assert engine.stats().preemptions


def test_speculation_with_the_device_sampler_changes_no_bit(roomy_session, alone):
    with overlapped(roomy_session, EngineOptions(speculative="ngram")) as engine:
        assert together(engine) == alone
        assert engine.stats().accepted_draft_tokens


def test_nothing_compiles_once_the_engine_has_started(roomy_session, caplog):
    with overlapped(roomy_session) as engine:
        jax.config.update("jax_log_compiles", True)  # the context manager binds only this thread
        try:
            engine.generate([*CROWD, request([1], logprobs=100, prompt_logprobs=100)])
            jax.jit(lambda witness: witness)(0)
        finally:
            jax.config.update("jax_log_compiles", False)
    (compiled,) = (message for message in caplog.messages if message.startswith("Compiling"))
    assert "lambda" in compiled


@pytest.mark.parametrize("ending", ["stop", "abort", "length"])
@pytest.mark.parametrize("past_block", [-1, 0, 1])
def test_an_ending_beside_a_blocks_edge_leaves_the_cache_right(
    roomy_session, serial, ending, past_block
):
    size = roomy_session.config.block_size
    start, gate = prompt(2 * size + past_block - 1), Gate()
    stops = {"stop_token_ids": [7] if ending == "stop" else [], "logit_bias": {7: 100}}
    with overlapped(roomy_session) as engine:
        handle = engine.submit(request(start, 1 if ending == "length" else 99, **stops), gate)
        gate.reached.wait(30)
        handle.abort()
        gate.open()
        assert gate.last().finish_reason == ending
        sequels = [request([*start, token_id, 7, 7, 1], 2) for token_id in (7, 0)]
        outputs = [one(engine, each) for each in sequels]
        wait_until_drained(engine)
    assert all(output.cached_tokens >= size for output in outputs)
    assert [bits([output]) for output in outputs] == [serial(each) for each in sequels]


def test_a_request_that_fails_with_a_step_in_flight_harms_no_other(roomy_session, alone):
    nothing_after_7 = {"bad_word_ids": [[7, i] for i in range(roomy_session.config.vocab_size)]}
    forbidden = request([1], n=2, logit_bias={7: 100}, extras=nothing_after_7)
    with overlapped(roomy_session) as engine:
        broken, survivor = engine.generate([forbidden, CROWD[1]])
        wait_until_drained(engine)
    assert [output.finish_reason for output in broken] == ["error"] * 2
    assert bits(survivor) == alone[1]


def test_scoring_alone_and_a_full_context_end_as_in_the_serial_loop(roomy_session, serial):
    limit = roomy_session.config.max_model_len
    requests = [request(prompt(90), 0, prompt_logprobs=2, n=2), request(prompt(limit - 2), 9)]
    with overlapped(roomy_session) as engine:
        found = [bits(outputs) for outputs in engine.generate(requests)]
    assert found == [serial(each) for each in requests]


def test_random_aborts_change_no_survivors_bit_and_leak_no_block(tight_session, alone, tmp_path):
    with overlapped(tight_session, EngineOptions(kv_host_gib=1, kv_cache_dir=tmp_path)) as engine:
        check_random_aborts(engine, alone)
        assert engine.stats().kv_tier_tokens


def test_a_lease_made_with_steps_in_flight_serves_a_decode_worker(tiny_bundle, serial):
    original = request(prompt(100), 10)
    sizes = {"num_blocks": 5, "max_num_seqs": 4, "max_num_batched_tokens": 13}
    with (
        Session(tiny_bundle, SessionOptions(role="prefill", **sizes)) as first,
        Session(tiny_bundle, SessionOptions(role="decode", **sizes)) as second,
        overlapped(first, SERVING) as prefill,
        overlapped(second, EngineOptions(kv_secret=SECRET)) as decode,
    ):
        output = one(decode, with_lease(export(prefill, original), original))
        wait_until_drained(prefill)
    assert output.cached_tokens == 96
    assert bits([output]) == serial(original)
