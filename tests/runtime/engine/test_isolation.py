"""What one request does wrong, or slowly, stays with that request."""

import random
import time
import weakref
from array import array

import numpy as np
import pytest

from hloserve import LLM, SamplingParams
from hloserve.runtime import Engine, EngineOptions
from hloserve.runtime.decoding.bad_words import BadWords
from hloserve.runtime.execution import weights
from tests.runtime.engines import bits, one, prompt, request, wait_until


def slow_stop_check(index):
    return lambda token_id, may_stop: bool(time.sleep(0.01))


@pytest.mark.parametrize("n", [1, 8])
def test_slow_hooks_sit_steps_out_while_another_request_runs(roomy_session, n):
    slow, plain = [], []
    with Engine(roomy_session) as engine:
        hooks = {"make_stop_check": slow_stop_check}
        engine.submit(request([1], 900, n=n, extras=hooks), slow.append)
        wait_until(lambda: len(slow) > 2 * n)
        engine.submit(request([2], 300), lambda output: plain.append(len(slow)))
        wait_until(lambda: len(plain) == 300)
        assert plain[-1] - plain[0] < 100, "in step with the other, it would make 300 * n tokens"
        wait_until(lambda: len(slow) > plain[-1] + 2)


def test_resting_changes_no_bit(roomy_session):
    slow = request(prompt(5), 4, n=4, extras={"make_stop_check": slow_stop_check})
    with Engine(roomy_session) as engine:
        (expected,) = engine.generate([request(prompt(5), 4, n=4)])
        engine.submit(request([2], 900), lambda output: None)
        assert bits(engine.generate([slow])[0]) == bits(expected)


def test_bad_words_ban_exactly_the_tokens_that_would_finish_one():
    rng = random.Random(0)
    words = [rng.choices(range(4), k=rng.randint(2, 6)) for _ in range(30)] + [[9]]
    index = BadWords(words)
    for _ in range(200):
        seen = rng.choices(range(4), k=rng.randint(1, 8))
        ends = {last for *lead, last in words if not lead or seen[-len(lead) :] == lead}
        assert set(index.after(array("i", seen))) == ends


def test_a_nan_in_stored_kv_fails_its_request_and_leaves_no_block_behind(roomy_session, tmp_path):
    manager, size = roomy_session.kv_cache, roomy_session.config.block_size
    nans = [np.full((1, bytes), 0xFF, np.uint8) for bytes in manager.slice_byte_size]
    victim = request(prompt(size + 5), 50)
    with Engine(roomy_session) as engine:
        expected = one(engine, victim)
    outputs = []

    def spoil(output):
        outputs.append(output)
        manager.copy_from_host([0], nans)

    with Engine(roomy_session, EngineOptions(kv_cache_dir=tmp_path)) as engine:
        engine.submit(victim, spoil)
        wait_until(lambda: outputs and outputs[-1].finish_reason)
        assert "not finite" in str(outputs[-1].error)
        again = one(engine, victim)
    assert (again.cached_tokens, bits([again])) == (0, bits([expected]))


def test_closing_frees_the_weights_and_the_pool(tiny_bundle, monkeypatch):
    held, allocate = [], weights.huge_page_bytes

    def watched(size):
        held.append(weakref.ref(memory := allocate(size)))
        return memory

    monkeypatch.setattr(weights, "huge_page_bytes", watched)
    with LLM(tiny_bundle) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=2))
        llm.session.kv_cache.step(lambda pools: (pools, held.extend(map(weakref.ref, pools))))
        assert len(held) == 3 and all(each() is not None for each in held)
    assert [each() for each in held] == [None] * 3
