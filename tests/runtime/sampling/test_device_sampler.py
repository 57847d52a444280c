"""The sampler for accelerators, run on the CPU and held to the host's."""

import dataclasses
import random
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.runtime.sampling import device_sampler, device_sampling
from hloserve.runtime.sampling.sampler import NO_TOKEN, HostSampler, Query, transform
from tests.runtime.sampling.test_sampler import (
    FILTERS,
    assert_follows,
    make_draw,
    random_logits,
    sorted_reference,
)

ROWS, VOCAB = 500, 300


@pytest.fixture(scope="module")
def sampler():
    config = SimpleNamespace(max_num_logits=ROWS)
    return device_sampler.DeviceSampler(SimpleNamespace(config=config, blank_logits=list))


def in_rows(draws):
    return [dataclasses.replace(draw, row=row) for row, draw in enumerate(draws)]


def repeated(logits):
    return jnp.asarray(logits.repeat(ROWS, axis=0))


def many_logits(seed=0):
    return np.concatenate([random_logits(VOCAB, seed + row) for row in range(ROWS)])


def random_draw(rng, **params):
    def ids(most):
        return rng.choices(range(VOCAB), k=rng.randint(1, most))

    tokens = ids(400)
    options = {
        "logit_bias": {token_id: rng.uniform(-9, 9) for token_id in ids(50)},
        "repetition_penalty": rng.uniform(0.5, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "banned": ids(50),
        "allowed": np.frombuffer(rng.randbytes(4 * rng.randint(1, 12)), np.int32),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    return make_draw(rng.getrandbits(64), tokens, rng.randint(1, len(tokens)), **chosen, **params)


@pytest.mark.parametrize("params", FILTERS, ids=str)
def test_samples_follow_the_distribution_that_the_hosts_do(sampler, params):
    logits, draw, samples = random_logits(VOCAB), make_draw(**params), []
    for half in range(6):  # both halves of a key count
        draws = [dataclasses.replace(draw, row=row, key=half << 32 | row) for row in range(ROWS)]
        samples += sampler.sample(repeated(logits), draws)
    assert_follows(np.array(samples), sorted_reference(logits, **params))


def test_positions_draw_independently(sampler):
    draws = in_rows(make_draw(tokens=[0] * (length + 1), top_k=8) for length in range(ROWS))
    logits = -(np.arange(VOCAB, dtype=np.float32)[None] // 8)
    assert_follows(np.array(sampler.sample(repeated(logits), draws)), np.full(8, 1 / 8))


def test_top_k_and_top_p_keep_exactly_the_right_tokens_and_all_ties():
    rng, logits = np.random.default_rng(0), many_logits()
    logits[::2] = logits[::2].round()  # with ties, and zeros of both signs
    logits[::3, 20:] = -np.inf
    settings = np.zeros(ROWS, device_sampling.SETTINGS)
    settings["top_k"] = rng.choice([0, 1, 7, 150, VOCAB], ROWS)
    settings["top_p"] = rng.choice([1e-30, 0.3, 0.9, 1], ROWS)
    settings["temperature"] = rng.choice([0.5, 1, 50], ROWS)
    kept = np.isfinite(device_sampling.truncate(logits, device_sampling.as_words(settings)))
    for row, each, found in zip(logits, settings, kept, strict=True):
        expected = np.isfinite(row) & (row >= np.sort(row)[-int(each["top_k"])])
        weights = expected * np.exp((row - row.max()).astype(float) / each["temperature"])
        if each["top_p"] < 1:
            expected &= (row > row[:, None]) @ weights < each["top_p"] * weights.sum()
        assert found.tolist() == expected.tolist()


def test_transforms_and_greedy_tokens_match_the_hosts(sampler):
    rng, logits = random.Random(0), many_logits()
    draws = in_rows(random_draw(rng, temperature=0) for _ in range(ROWS))
    assert sum(len(set(d.token_ids)) for d in draws) > 3 * device_sampler.EDITS_A_CALL
    expected = [transform(logits[draw.row], draw) for draw in draws]
    found = device_sampler.transform(jnp.asarray(logits), draws)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert sampler.sample(jnp.asarray(logits), draws) == HostSampler().sample(logits, draws)


def test_a_token_depends_on_neither_its_row_nor_its_batch(sampler):
    rng, logits = random.Random(1), many_logits()
    draws = [random_draw(rng, **rng.choice(FILTERS)) for _ in range(40)] + [make_draw()] * 10
    together = sampler.sample(jnp.asarray(logits), in_rows(draws))
    alone = [sampler.sample(jnp.asarray(logits[[i]]), [draw]) for i, draw in enumerate(draws)]
    assert alone == [[token_id] for token_id in together]


@pytest.mark.parametrize(
    "params",
    [{"temperature": 1e-9}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1, "top_k": 10**30}],
    ids=str,
)
def test_extreme_settings_are_greedy(sampler, params):
    logits = random_logits(VOCAB, scale=1.0)
    draws = in_rows(make_draw(key, **params) for key in range(20))
    assert set(sampler.sample(repeated(logits), draws)) == {logits.argmax()}


@pytest.mark.parametrize("params", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}], ids=str)
def test_no_token_comes_of_a_full_mask_or_of_logits_that_are_not_finite(sampler, params):
    logits = many_logits()
    logits[1:4, 7] = np.nan, -np.nan, np.inf
    draws = [make_draw(allowed=np.zeros(1, np.int32), **params), *[make_draw(**params)] * 4]
    *broken, healthy = sampler.sample(jnp.asarray(logits), in_rows(draws))
    assert broken == [NO_TOKEN] * 4
    assert healthy != NO_TOKEN


@pytest.mark.parametrize("num_top", [0, 16, 100])
def test_log_probabilities_match_the_hosts(sampler, num_top):
    logits = many_logits().round(1) + 0.05  # with ties
    logits[3, 1], logits[4, 9] = -np.inf, np.nan
    queries = [Query(3, 1, num_top), Query(0, 299, num_top // 2), Query(4, 0, 0)]
    *found, broken = sampler.score(jnp.asarray(logits), queries)
    assert np.isnan(broken.logprob)
    for own, host in zip(found, HostSampler().score(logits, queries[:2]), strict=True):
        pairs = ([(each.token_id, each.logprob), *each.top] for each in (own, host))
        np.testing.assert_allclose(*pairs, rtol=0, atol=1e-5)
