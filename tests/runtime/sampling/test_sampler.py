from array import array

import numpy as np
import pytest

from hloserve.runtime.decoding.bad_words import BadWords
from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.requests.request import Request
from hloserve.runtime.requests.sampling_params import NEUTRAL, SamplingParams
from hloserve.runtime.sampling.sampler import (
    NO_TOKEN,
    Draw,
    HostSampler,
    Query,
    bias_arrays,
    transform,
)

FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_k": 40, "temperature": 3.0},
    {"top_p": 0.8},
    {"top_p": 0.2, "temperature": 2.0},
    {"min_p": 0.1},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "temperature": 1.5},
]


def make_draw(key=0, tokens=(1,), prompt=1, banned=(), allowed=None, **params):
    params = SamplingParams(**params).with_defaults(NEUTRAL)
    return Draw(0, params, key, array("i", tokens), prompt, banned, allowed, bias_arrays(params))


def random_logits(size, seed=0, scale=3.0):
    return np.random.default_rng(seed).normal(0, scale, (1, size)).astype(np.float32)


def sample_many(logits, count, **params):
    filled = make_draw(**params).params
    draws = [Draw(0, filled, seed, array("i", [1]), 1) for seed in range(count)]
    return np.array(HostSampler().sample(logits, draws))


def sorted_reference(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits[0])
    chances = np.exp((logits[0, order].astype(np.float64) - logits.max()) / temperature)
    chances[top_k or len(order) :] = 0
    chances /= chances.sum()
    chances[(np.cumsum(chances) - chances >= top_p) | (chances < min_p * chances[0])] = 0
    return (chances / chances.sum())[np.argsort(order)]


def assert_follows(samples, chances):
    counts, expected = np.bincount(samples, minlength=len(chances)), chances * len(samples)
    assert not counts[chances == 0].any()
    common = expected >= 5
    counts = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum() + 1e-9)
    chi_square = ((counts - expected) ** 2 / expected).sum()
    assert chi_square < len(counts) + 4 * np.sqrt(2 * len(counts))


@pytest.mark.parametrize("params", FILTERS, ids=str)
def test_samples_follow_the_filtered_distribution(params):
    logits = random_logits(1000)
    assert_follows(sample_many(logits, 4000, **params), sorted_reference(logits, **params))


def test_top_p_keeps_exactly_the_nucleus_of_a_nearly_flat_distribution():
    logits = random_logits(5000, scale=0.01)
    nucleus = np.flatnonzero(sorted_reference(logits, top_p=0.004))
    assert set(sample_many(logits, 400, top_p=0.004)) == set(nucleus)


def test_positions_draw_independently():
    draws = [make_draw(tokens=[0] * length) for length in range(1, 801)]
    samples = HostSampler().sample(np.zeros((1, 8), np.float32), draws)
    assert_follows(np.array(samples), np.full(8, 1 / 8))


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"temperature": 1e-9}, {"top_k": 1}, {"top_p": 1e-9}], ids=str
)
def test_extreme_settings_are_greedy(params):
    logits = random_logits(300, scale=1.0)
    assert set(sample_many(logits, 20, **params)) == {logits.argmax()}


def test_presence_and_frequency_count_the_reply_and_repetition_counts_the_prompt_too():
    logits = np.array([4, -4, 4, 4, 4], np.float32)

    def penalized(**params):
        return transform(logits, make_draw(tokens=[0, 1, 2, 3, 3], prompt=2, **params)).tolist()

    assert penalized(presence_penalty=1) == [4, -4, 3, 3, 4]
    assert penalized(frequency_penalty=1) == [4, -4, 3, 2, 4]
    assert penalized(repetition_penalty=2) == [2, -8, 2, 2, 4]


def test_mask_refuses_tokens_past_its_end():
    draw = make_draw(allowed=np.array([0b101], np.int32))
    scores = transform(random_logits(100)[0], draw)
    assert np.flatnonzero(np.isfinite(scores)).tolist() == [0, 2]


@pytest.mark.parametrize("params", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}], ids=str)
def test_no_token_comes_of_a_full_mask_or_of_nan(params):
    sampler, logits = HostSampler(), random_logits(300)
    assert sampler.sample(logits, [make_draw(allowed=np.zeros(1, np.int32), **params)]) == [
        NO_TOKEN
    ]
    logits[0, 7] = np.nan
    assert sampler.sample(logits, [make_draw(**params)]) == [NO_TOKEN]


@pytest.mark.parametrize("size", [3, 128, 300, 50_257])
def test_log_probabilities_match_a_sorted_log_softmax(size):
    logits = random_logits(size).round(1)  # with ties
    logits[0, 1] = -np.inf
    exact = np.maximum(logits[0] - np.logaddexp.reduce(logits[0].astype(np.float64)), -9999)
    (scored,) = HostSampler().score(logits, [Query(0, 1, 20)])
    best = np.argsort(-logits[0], kind="stable")[:20]
    assert scored.logprob == -9999
    assert [token_id for token_id, _ in scored.top] == best.tolist()
    np.testing.assert_allclose([logprob for _, logprob in scored.top], exact[best], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_transforms_and_filters_match_transformers(filters):
    import torch
    from transformers.generation import logits_process as reference

    logits, prompt = random_logits(600, seed=1), [5, 9, 30, 9, 77]
    first, second, third = np.argsort(-logits[0])[:3].tolist()
    prompt.insert(0, third)
    words, bias = [[first], [9, 77, second], [30, 77, 4]], {8: 9.0, 9: 5.0}
    params = SamplingParams(repetition_penalty=1.3, logit_bias=bias, min_tokens=1, **filters)
    request = Request(prompt, params, eos_token_ids=[8])
    (choice,) = ChoiceGroup(request, print, 5, b"", bad_words=BadWords(words)).choices
    choice.start()
    scores = transform(logits[0], choice.draw(0))

    input_ids, expected = torch.tensor([prompt]), torch.tensor(logits)
    for processor in (
        reference.SequenceBiasLogitsProcessor([[[key], value] for key, value in bias.items()]),
        reference.RepetitionPenaltyLogitsProcessor(1.3),
        reference.NoBadWordsLogitsProcessor(words),
        reference.MinNewTokensLengthLogitsProcessor(len(prompt), 1, 8),
    ):
        expected = processor(input_ids, expected)
    np.testing.assert_allclose(scores, expected[0], rtol=1e-6)
    for name, warper in (
        ("temperature", reference.TemperatureLogitsWarper),
        ("top_k", reference.TopKLogitsWarper),
        ("top_p", reference.TopPLogitsWarper),
        ("min_p", reference.MinPLogitsWarper),
    ):
        expected = warper(filters[name])(input_ids, expected) if name in filters else expected
    chances = expected[0].double().softmax(0).numpy()
    assert_follows(sample_many(scores[None], 3000, **filters), chances)
