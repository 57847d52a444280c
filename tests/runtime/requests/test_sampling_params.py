import math

import pytest

from hloserve.common.errors import HloserveError
from hloserve.runtime import EngineOptions, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 10**6),
        ("n", None),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "1"),
        ("top_p", 0),
        ("top_k", -2),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("logprobs", 101),
        ("logit_bias", {1: math.inf}),
        ("logit_bias", {"1": 1}),
        ("logit_bias", [1]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 1025),
        ("stop", [""]),
        ("stop", 5),
        ("stop_token_ids", [-1]),
        ("bad_words", [3]),
        ("ignore_eos", "no"),
    ],
)
def test_bad_value_is_refused_by_name(name, value):
    with pytest.raises(HloserveError, match=name):
        SamplingParams(**{name: value})


def test_min_tokens_above_max_tokens_is_refused():
    with pytest.raises(HloserveError, match="min_tokens is 5"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_defaults_fill_only_what_is_unset():
    params = SamplingParams(temperature=0).with_defaults({"temperature": 0.7, "top_k": 20})
    assert (params.temperature, params.top_k, params.top_p) == (0, 20, None)


@pytest.mark.parametrize(
    ("role", "options", "message"),
    [
        ("decode", {"kv_secret": None}, "HLOSERVE_KV_SECRET=.*openssl"),
        ("decode", {"kv_secret": "short"}, "at least 16"),
        ("prefill", {"kv_secret": "s" * 16}, "needs kv_address"),
        ("both", {"kv_address": "127.0.0.1:0"}, "serves no blocks"),
        ("both", {"speculative": "eagle"}, "speculative"),
        ("both", {"speculative": "ngram", "draft_model": "x"}, "only one"),
        ("both", {"enable_prefix_caching": "false"}, "true or false"),
        ("both", {"kv_lease_s": 0}, "kv_lease_s"),
        ("both", {"kv_cache_dir": "x", "enable_prefix_caching": False}, "kv_cache_dir"),
    ],
)
def test_engine_options_that_cannot_work_are_refused(role, options, message):
    with pytest.raises(HloserveError, match=message):
        EngineOptions(**options).check_role(role)
