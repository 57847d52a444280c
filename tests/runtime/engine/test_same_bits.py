"""A request's tokens and log-probabilities depend on nothing but the request."""

import random
from functools import partial

import numpy as np
import pytest

from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.requests.outputs import join_outputs
from tests.checkpoints import write_checkpoint
from tests.runtime.engines import bits, one, prompt, request, wait_until, wait_until_drained


class Alternating:
    """A grammar with state: a few odd tokens, then a few even ones, and so on."""

    def __init__(self, index):
        self.count = index

    def allowed_tokens(self):
        return np.array([0x15 << self.count % 2], np.int32)

    def accept(self, token_id):
        self.count += 1


def stop_at_sum(index):
    seen = []
    return lambda token_id, may_stop: seen.append(token_id) or sum(seen) > 60


NARROW = {"logit_bias": {3: 30, 4: 30}}  # two likely tokens, so that lookups often hit
CROWD = [
    request(prompt(1), 40, temperature=0),
    request(prompt(33, 1), 40, top_p=0.8, top_k=50),
    request(prompt(33, 1) + prompt(30, 2), 30, min_p=0.1, repetition_penalty=1.2, seed=2),
    request(prompt(70, 3), 30, prompt_logprobs=1, frequency_penalty=0.5),
    request(prompt(47, 4), 24, n=3, **NARROW),
    request(prompt(8, 5) * 3, 50, temperature=0, logit_bias={3: 100}),
    request([3, 4] * 8, 40, extras={"make_stop_check": stop_at_sum}, **NARROW),
    request(prompt(16, 6), 40, extras={"make_constraint": Alternating}, logit_bias={2: 9, 3: 9}),
    request([3] * 9, 40, extras={"bad_word_ids": [[3, 3, 3, 3]]}, **NARROW),
    request([3] * 9, 40, min_tokens=21, stop_token_ids=[5], logit_bias={3: 50, 5: 100}),
]


@pytest.fixture(scope="module")
def alone(roomy_session):
    with Engine(
        roomy_session, EngineOptions(enable_prefix_caching=False, speculative="off")
    ) as engine:
        return [bits(engine.generate([each])[0]) for each in CROWD]


def check_random_aborts(engine, alone):
    """Who is aborted depends on timing, so one of each request is spared, and they come last."""
    rng, victims = random.Random(0), 40
    picks = [*rng.choices(range(len(CROWD)), k=victims), *range(len(CROWD))]
    streams, handles = [[] for _ in picks], []

    def collect(index, output):
        streams[index].append(output)
        victim = rng.choice([index, index + 1, rng.randrange(victims)])
        if handles and victim < victims and rng.random() < 0.05:
            handles[victim].abort()

    handles += engine.submit_all((CROWD[p], partial(collect, i)) for i, p in enumerate(picks))
    wait_until(lambda: not (stats := engine.stats()).running and not stats.waiting)
    wait_until_drained(engine)
    reasons = set()
    for pick, stream in zip(picks, streams, strict=True):
        for index, expected in enumerate(alone[pick]):
            output = join_outputs([part for part in stream if part.index == index])
            reasons.add(output.finish_reason)
            assert output.logprobs == expected[1][: len(output.token_ids)]
            assert output.finish_reason == "abort" or bits([output]) == [expected]
    assert reasons == {"abort", "length", "stop"}


def together(engine):
    unseeded = request(prompt(9, 9), 130, seed=None)
    results = [bits(outputs) for outputs in engine.generate([unseeded, *CROWD])[1:]]
    wait_until_drained(engine)
    return results


def check_crowd_and_cache_hits(engine, alone):
    assert together(engine) == alone
    cached = engine.stats().cached_tokens
    assert together(engine) == alone
    assert engine.stats().cached_tokens > 2 * cached


def test_crowd_and_cache_hits_change_no_bit(roomy_session, alone):
    with Engine(roomy_session) as engine:
        check_crowd_and_cache_hits(engine, alone)


def test_small_chunks_one_thread_and_preemption_change_no_bit(tight_session, alone):
    with Engine(tight_session) as engine:
        assert together(engine) == alone
        assert engine.stats().preemptions


def test_every_batch_size_gives_the_same_bits(roomy_session):
    requests = [
        request(prompt(3, seed), 3) for seed in range(roomy_session.config.max_num_seqs + 1)
    ]
    with Engine(roomy_session) as engine:
        expected = [bits([one(engine, each)]) for each in requests]
        for size in range(2, len(requests) + 1):
            assert list(map(bits, engine.generate(requests[:size]))) == expected[:size]


def test_first_token_is_stamped_once_despite_preemption(tight_session):
    streams = [[], [], []]
    with Engine(tight_session) as engine:
        requests = [request(prompt(4, seed), 100) for seed in range(3)]
        engine.submit_all(zip(requests, (stream.append for stream in streams), strict=True))
        wait_until(lambda: all(stream and stream[-1].finish_reason for stream in streams))
        assert engine.stats().preemptions
    oldest, _, newest = (join_outputs(stream).timings for stream in streams)
    assert newest.arrived_s <= newest.scheduled_s <= newest.first_token_s
    assert newest.first_token_s < oldest.finished_s < newest.finished_s


def test_long_prompts_in_a_small_pool_are_not_prefilled_over_and_over(tight_session):
    with Engine(tight_session) as engine:
        engine.generate([request(prompt(40, seed), 30) for seed in range(12)])
        assert engine.stats().computed_tokens < 1.25 * 12 * (40 + 30)


def check_drafting(engine, alone):
    assert [bits(engine.generate([each])[0]) for each in CROWD] == alone
    assert together(engine) == alone
    assert 20 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


@pytest.mark.parametrize("session_name", ["roomy_session", "tight_session"])
@pytest.mark.parametrize("speculative", ["ngram", "self"])
def test_drafts_change_no_bit(request, eager_drafts, session_name, speculative, alone):
    options = EngineOptions(speculative=speculative, kv_host_gib=1)
    with Engine(request.getfixturevalue(session_name), options) as engine:
        check_drafting(engine, alone)


def test_random_aborts_change_no_survivors_bit_and_leak_no_block(
    tight_session, eager_drafts, alone, tmp_path
):
    options = EngineOptions(speculative="self", kv_host_gib=1, kv_cache_dir=tmp_path)
    with Engine(tight_session, options) as engine:
        check_random_aborts(engine, alone)


@pytest.fixture(scope="module")
def smaller_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return resolve_bundle(str(write_checkpoint(folder, num_hidden_layers=1, intermediate_size=32)))


def test_draft_model_changes_no_bit(roomy_session, eager_drafts, smaller_bundle, alone):
    with Engine(
        roomy_session, EngineOptions(speculative=None, draft_model=smaller_bundle)
    ) as engine:
        check_drafting(engine, alone)


@pytest.mark.slow
def test_real_model_keeps_its_bits_under_every_pressure_at_once(smol_bundle, eager_drafts):
    requests = [  # the first two start together, and outgrow the small pool
        request(prompt(62), 12, temperature=2, extras={"priority": -1}),
        request(prompt(30, 1), 36, temperature=2, extras={"priority": -1}),
        request(prompt(20, 2), 4, prompt_logprobs=1, frequency_penalty=0.5),
        request(prompt(35, 3), 6, n=2, **NARROW),
        request(prompt(4, 5) * 3, 12, temperature=0, logit_bias={3: 100}),
    ]
    with (
        Session(smol_bundle) as session,
        Engine(session, EngineOptions(speculative="off")) as engine,
    ):
        expected = [bits(engine.generate([each])[0]) for each in requests]
    options = SessionOptions(num_blocks=4, max_num_batched_tokens=19, threads=3)
    drafting = EngineOptions(speculative="self", kv_host_gib=1)
    with Session(smol_bundle, options) as session, Engine(session, drafting) as engine:
        assert [bits(outputs) for outputs in engine.generate(requests)] == expected
        assert engine.stats().preemptions and engine.stats().accepted_draft_tokens
