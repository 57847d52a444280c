import math

import pytest

from hloserve import HloserveError
from tests.checkpoints import write_json, write_tokenizer
from tests.serving.bundled import job_for

REFUSED = {
    "begin_suppress_tokens": [1],
    "constraints": [1],
    "dola_layers": "high",
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.5,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "exponential_decay_length_penalty": [1, 2],
    "force_words_ids": [[1]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "guidance_scale": 2,
    "max_time": 5,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "num_return_sequences": 2,
    "penalty_alpha": 0.5,
    "sequence_bias": [[[1, 2], 5.0]],
    "token_healing": True,
    "top_h": 0.5,
    "typical_p": 0.5,
    "watermarking_config": {"bias": 2},
}
APPLIED = """bad_words_ids do_sample eos_token_id max_length max_new_tokens min_length
min_new_tokens min_p repetition_penalty stop_strings suppress_tokens temperature top_k top_p"""
# For beams, drafts, padding, an encoder, what `generate` returns, or how it computes.
HARMLESS = """diversity_penalty early_stopping length_penalty num_beam_groups is_assistant
assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind
max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule prompt_lookup_num_tokens
speculation_type target_lookbehind use_mtp bos_token_id pad_token_id decoder_start_token_id
output_attentions output_hidden_states output_logits output_scores return_dict_in_generate
cache_config cache_implementation compile_config continuous_batching_config disable_compile
low_memory max_cache_len prefill_chunk_size remove_invalid_values renormalize_logits use_cache
transformers_version"""


@pytest.fixture
def request_for(tmp_path):
    write_tokenizer(tmp_path)

    def build(settings, **params):
        write_json(tmp_path / "generation_config.json", settings)
        return job_for(tmp_path, "four", **params).request

    return build


@pytest.mark.parametrize("name", REFUSED)
def test_field_that_cannot_be_applied_is_refused_by_name(request_for, name):
    with pytest.raises(HloserveError, match=rf"generation_config\.json.*{name}.*remove it"):
        request_for({name: REFUSED[name]})


def test_values_that_do_nothing_pass(request_for):
    idle = {"num_beams": 1, "typical_p": 1.0, "top_h": None, "length_penalty": 2, "min_length": 0}
    assert request_for(idle) == request_for({})


@pytest.mark.slow
def test_every_field_of_transformers_is_accounted_for():
    from transformers import GenerationConfig

    names = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    assert names <= {*REFUSED, *APPLIED.split(), *HARMLESS.split()}


def test_penalties_are_defaults(request_for):
    params = request_for(
        {"presence_penalty": 1.5, "frequency_penalty": 1}, frequency_penalty=0
    ).params
    assert (params.presence_penalty, params.frequency_penalty) == (1.5, 0)


def test_forbidden_tokens_join_the_requests_own(request_for):
    settings = {"suppress_tokens": [7, 9999], "bad_words_ids": [[1, 2], [258]], "eos_token_id": 258}
    settings["sequence_bias"] = [[[8], -math.inf], [[5], 2.5], [[6], 1]]
    request = request_for(settings, bad_words=["a"], logit_bias={6: -1})
    assert sorted(request.bad_word_ids) == [(1, 2), (7,), (8,), tuple(b" a"), tuple(b"a")]
    assert request.params.logit_bias == {5: 2.5, 6: -1}


@pytest.mark.parametrize(
    ("settings", "params", "least", "most"),
    [
        ({"min_length": 10, "max_length": 12}, {}, 6, 8),
        (
            {"min_length": 10, "min_new_tokens": 2, "max_length": 12, "max_new_tokens": 30},
            {},
            2,
            30,
        ),
        ({"min_length": 3, "max_length": 4}, {}, 0, None),
        ({"min_new_tokens": 5000, "max_length": 9000}, {}, 1020, 1020),
        ({"min_new_tokens": 9}, {"max_tokens": 3}, 3, 3),
        ({"min_new_tokens": 9}, {"min_tokens": 1}, 1, None),
    ],
)
def test_lengths_are_defaults_that_always_fit(request_for, settings, params, least, most):
    params = request_for(settings, **params).params
    assert (params.min_tokens, params.max_tokens) == (least, most)


def test_stop_strings_stop(request_for):
    stops = request_for({"stop_strings": "ab"}).make_stop_check(0)
    assert [stops(token_id, True) for token_id in b"aab"] == [False, False, True]


def test_ids_may_be_saved_as_floats(request_for):
    assert request_for({"eos_token_id": [258.0, 256.0]}).eos_token_ids == [258, 256]
