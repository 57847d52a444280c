import dataclasses
import threading

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams
from hloserve.runtime.sampling.sampler import HostSampler
from tests.runtime.engines import Gate, bits, fill_pool, one, prompt, request, wait_until_drained


@pytest.fixture
def engine(roomy_session):
    with Engine(roomy_session) as engine:
        yield engine


@pytest.fixture
def undrafted(roomy_session):
    """Without drafts, whose number follows the clock, it counts the same in every run."""
    with Engine(roomy_session, EngineOptions(speculative="off")) as engine:
        yield engine


def test_stats_count_what_was_served(undrafted):
    undrafted.generate([request(prompt(20), 3), request(prompt(5, 1), 4)])
    stats = undrafted.stats()
    assert (stats.prompt_tokens, stats.generated_tokens, stats.computed_tokens) == (25, 7, 30)
    assert (stats.steps, stats.running, stats.waiting, stats.used_blocks) == (4, 0, 0, 0)


@pytest.mark.parametrize(("extra", "cached_blocks"), [(-1, 1), (0, 1), (1, 2)])
def test_repeated_prompt_hits_the_cache_with_the_same_bits(engine, extra, cached_blocks):
    size = engine.config.block_size
    first, second = (one(engine, request(prompt(2 * size + extra))) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, cached_blocks * size)
    assert bits([first]) == bits([second])


def test_another_cache_salt_gets_no_hit(engine):
    salts = [None, "a", "b", "", "\ud800", "a"]
    outputs = [one(engine, request(prompt(40), 1, extras={"cache_salt": s})) for s in salts]
    assert [output.cached_tokens > 0 for output in outputs] == [False] * 5 + [True]


def test_prefix_caching_can_be_turned_off(roomy_session):
    with Engine(roomy_session, EngineOptions(enable_prefix_caching=False)) as engine:
        assert [one(engine, request(prompt(40))).cached_tokens for _ in range(2)] == [0, 0]


def test_free_blocks_that_hold_nan_change_nothing(roomy_session):
    def answer_with_pool_of(byte):
        fill_pool(roomy_session, byte)
        with Engine(roomy_session) as engine:
            return bits([one(engine, request(prompt(21), 20))])

    assert answer_with_pool_of(0xFF) == answer_with_pool_of(0)


def test_seeded_choices_differ_repeat_and_share_their_prompt(undrafted):
    (first,) = undrafted.generate([request(prompt(200), 12, n=3, temperature=2)])
    assert undrafted.stats().computed_tokens <= 200 + 2 * undrafted.config.block_size + 3 * 12
    (again,) = undrafted.generate([request(prompt(200), 12, n=3, temperature=2)])
    assert len({output.token_ids for output in first}) == 3
    assert bits(first) == bits(again)


def test_unseeded_requests_sample(engine):
    outputs = engine.generate([Request([1, 2], SamplingParams(max_tokens=16, temperature=2))] * 2)
    assert outputs[0][0].token_ids != outputs[1][0].token_ids


def test_stop_tokens_min_tokens_and_ignore_eos(engine):
    def ending(**params):
        forced = {"temperature": 0, "logit_bias": {7: 100, 8: 50}, **params}
        output = one(engine, request([1], 4, extras={"eos_token_ids": [6, 7, 10**6]}, **forced))
        return output.token_ids, output.finish_reason, output.stop_token_id

    assert ending() == ((7,), "stop", 7)
    assert ending(min_tokens=2) == ((8, 8, 7), "stop", 7)
    assert ending(ignore_eos=True) == ((7, 7, 7, 7), "length", None)
    assert ending(ignore_eos=True, stop_token_ids=[7]) == ((7,), "stop", 7)
    assert ending(ignore_eos=True, stop_token_ids=[7], min_tokens=1) == ((8, 7), "stop", 7)


def test_bad_words_bind_only_their_own_request(engine):
    plain = request([1], 4, temperature=0, logit_bias={7: 100, 8: 50})
    assert one(engine, dataclasses.replace(plain, bad_word_ids=[[7, 7]])).token_ids == (7, 8, 7, 8)
    assert one(engine, plain).token_ids == (7, 7, 7, 7)


def test_log_probabilities_are_the_models_own(engine):
    plain = one(engine, request([1, 2], 1, temperature=0))
    skewed = one(engine, request([1, 2], 1, temperature=5, logit_bias={3: 100}, top_k=1))
    assert skewed.token_ids == (3,)
    assert skewed.logprobs[0].top == plain.logprobs[0].top


def test_scoring_a_reply_gives_the_log_probabilities_it_was_made_with(engine):
    reply = one(engine, request(prompt(50), 70))
    (scored,) = engine.generate(
        [request([*prompt(50), *reply.token_ids], 0, prompt_logprobs=2, n=2)]
    )
    for output in scored:
        assert (output.token_ids, output.finish_reason, output.cached_tokens) == ((), "length", 0)
        assert len(output.prompt_logprobs) == 119
        assert output.prompt_logprobs[49:] == reply.logprobs


def test_prompt_one_short_of_the_context_gets_one_token(engine):
    limit = engine.config.max_model_len
    output = one(engine, Request(prompt(limit - 1)))
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    for length in (limit, limit + 1):
        with pytest.raises(HloserveError, match=f"prompt has {length:,} tokens.*max_model_len"):
            engine.check(Request(prompt(length)))


def test_sessions_max_tokens_is_the_default(tight_session):
    with Engine(tight_session) as engine:
        assert len(one(engine, Request([1])).token_ids) == tight_session.config.max_tokens


def test_request_that_could_never_fit_is_refused_at_once(tight_session):
    config = tight_session.config
    with Engine(tight_session) as engine:
        with pytest.raises(HloserveError, match="prompt"):
            engine.submit(Request(prompt(config.num_blocks * config.block_size + 1)), print)
        assert one(engine, request([1], 10**9)).finish_reason == "length"


@pytest.mark.parametrize(
    ("field", "bad"),
    [
        ("prompt", Request([])),
        ("prompt", Request([10**6])),
        ("prompt", Request([-1])),
        ("prompt", Request([1.0])),
        ("prompt", Request("text")),
        ("stop_token_ids", request([1], stop_token_ids=[10**6])),
        ("logit_bias", request([1], logit_bias={10**6: 1})),
        ("min_tokens", request([1], None, min_tokens=10**6)),
        ("cache_salt", Request([1], cache_salt=5)),
        ("stop", request([1], stop="needs a tokenizer")),
    ],
)
def test_bad_request_is_refused_by_field_and_others_go_on(engine, field, bad):
    gate = Gate()
    engine.submit(request([1]), gate)
    with pytest.raises(HloserveError, match=field):
        engine.submit(bad, print)
    gate.open()
    assert gate.last().finish_reason == "length"


def test_abort_ends_every_choice_and_frees_its_blocks(engine):
    running, queued = Gate(), Gate()
    handle = engine.submit(request(prompt(40), 500, n=2), running)
    running.reached.wait(30)
    engine.submit(request([1]), queued).abort()
    assert engine.stats().waiting == 2
    handle.abort()
    handle.abort()
    running.open()
    queued.open()
    assert [running.last().finish_reason for _ in range(2)] == ["abort"] * 2
    assert queued.last().timings.scheduled_s is None
    wait_until_drained(engine)


class Allowing:
    def __init__(self, mask, fail=False):
        self.mask, self.fail = mask, fail

    def allowed_tokens(self):
        return self.mask

    def accept(self, token_id):
        if self.fail:
            raise KeyError("broken")


@pytest.mark.parametrize(
    "hooks",
    [
        {"make_constraint": lambda index: 1 / 0},
        {"make_constraint": lambda index: Allowing("not a mask")},
        {"make_constraint": lambda index: Allowing(np.zeros(9, np.int32))},
        {"make_constraint": lambda index: Allowing(None, fail=index == 1)},
        {"make_stop_check": lambda index: lambda token_id, may_stop: 1 / 0},
    ],
)
def test_failing_hook_ends_only_its_own_request(engine, hooks):
    good = request(prompt(5), 6)
    broken, survivor = engine.generate([request([1], n=2, extras=hooks), good])
    assert [(o.finish_reason, o.error is not None) for o in broken] == [("error", True)] * 2
    assert bits(survivor) == bits([one(engine, good)])
    wait_until_drained(engine)


def test_failing_callback_ends_only_its_own_request(engine):
    engine.submit(request([1], 500, n=2), lambda output: 1 / 0)
    assert one(engine, request([2])).finish_reason == "length"
    assert engine.stats().running == engine.stats().used_blocks == 0


def test_stop_check_is_told_when_min_tokens_is_past(engine):
    hooks = {"make_stop_check": lambda index: lambda token_id, may_stop: may_stop}
    output = one(engine, request([1], min_tokens=3, extras=hooks))
    assert (len(output.token_ids), output.finish_reason) == (4, "stop")


def test_death_is_reported_to_every_request(roomy_session):
    class Broken(HostSampler):
        def sample(self, logits, draws):
            raise MemoryError("no room")

    with Engine(roomy_session, sampler=Broken()) as engine:
        outputs = engine.generate([request([1], n=2), request([2])])
        assert [o.finish_reason for choices in outputs for o in choices] == ["error"] * 3
        assert isinstance(engine.failure, MemoryError)
        with pytest.raises(RuntimeError, match="stopped"):
            engine.submit(request([1]), print)


def test_close_aborts_what_is_unfinished(roomy_session):
    outputs = []
    with Engine(roomy_session) as engine:
        engine.submit_all([(request([1], 900), outputs.append)] * 100)
    assert [o.finish_reason for o in outputs if o.finish_reason] == ["abort"] * 100


def test_threads_may_share_an_engine(engine):
    requests = [request(prompt(10 + seed, seed)) for seed in range(6)]
    results = {}

    def work(index):
        results[index] = one(engine, requests[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert bits(results[i] for i in range(6)) == bits(one(engine, r) for r in requests)
