from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import openai
import pytest

from hloserve.models.checkpoints.layout import DEFAULT_BLOCK_SIZE
from tests.checkpoints import END_OF_TURN
from tests.serving.scripted import THINK, WIDE, WIDE_TEXT
from tests.serving.server.calls import USES_COMPLETIONS, complete, token_ids

pytestmark = USES_COMPLETIONS

LONG = "A prompt that is split over several steps. " * 5
FAVOURITE = {"logit_bias": {"65": 100}, "temperature": 0}  # "A", unless something forbids it


def test_batched_prompts_and_choices_are_indexed_in_order_streamed_and_not(server):
    fields = {"n": 2, "seed": 1}
    whole = complete(server, ["one", "two"], **fields)
    alone = [
        choice.text
        for text in ("one", "two")
        for choice in complete(server, text, **fields).choices
    ]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 96)
    streamed = [""] * 4
    for chunk in complete(server, [list(b"one"), list(b"two")], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_prompt_that_ends_inside_a_character_leaks_no_text(server):
    *prompt, last = "secret 中".encode()
    first, *_ = complete(server, prompt, stream=True, logit_bias={str(last): 100}, max_tokens=1)
    assert first.choices[0].text == "中"


def test_stop_string_is_kept_on_request_and_waits_for_min_tokens(server):
    def text(**fields):
        return complete(server, THINK, stop="END", **fields).choices[0].text

    assert text(include_stop_str_in_output=True).endswith("2. END")
    assert text(min_tokens=9).endswith("END IS near, ")


def test_seeded_request_is_the_same_beside_others_and_however_it_is_split(server):
    def sample(salt):
        reply = complete(server, LONG, seed=7, logprobs=0, cache_salt=salt).choices[0]
        return reply.text, reply.logprobs.token_logprobs

    alone = sample("alone")
    with ThreadPoolExecutor(6) as pool:
        others = [pool.submit(complete, server, LONG[i:], max_tokens=100) for i in range(1, 6)]
        assert sample("crowd") == alone
    assert len({other.result().choices[0].text for other in others}) == 5


def test_seeded_choices_differ_and_repeat(server):
    first, second = ([c.text for c in complete(server, n=3, seed=5).choices] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


def test_temperature_one_samples_and_a_tiny_one_is_greedy(server):
    greedy = token_ids(server, temperature=0)
    assert token_ids(server, temperature=1e-9) == greedy != token_ids(server, temperature=1, seed=0)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert token_ids(server, **narrow) == greedy


def test_bad_words_do_not_reach_the_next_request(server):
    assert 65 not in token_ids(server, bad_words=["A"], **FAVOURITE)
    assert token_ids(server, **FAVOURITE) == [65] * 24


def test_min_tokens_and_ignore_eos_are_honoured(server):
    assert token_ids(server, WIDE, ignore_eos=False)[4:] == [END_OF_TURN]
    assert len(token_ids(server, WIDE)) == 24
    assert END_OF_TURN not in token_ids(server, WIDE, ignore_eos=False, min_tokens=9)[:9]
    fields = {"stop_token_ids": [65], "min_tokens": 3, "return_token_ids": True, **FAVOURITE}
    choice = complete(server, **fields).choices[0]
    assert (choice.token_ids.index(65), choice.stop_reason, choice.finish_reason) == (3, 65, "stop")


def test_only_the_repetition_penalty_counts_the_prompt(server):
    prompt = list(range(4, 256))
    (favourite,) = token_ids(server, prompt, temperature=0, max_tokens=1)
    assert favourite in prompt
    for name in ("presence_penalty", "frequency_penalty"):
        assert token_ids(server, prompt, temperature=0, max_tokens=1, **{name: 2}) == [favourite]
    assert token_ids(server, prompt, temperature=0, max_tokens=1, repetition_penalty=1e3) != [
        favourite
    ]
    repeated = token_ids(server, logit_bias={"65": 15}, temperature=0, frequency_penalty=2)
    assert repeated[0] == 65 and repeated.count(65) < 16


def test_id_that_the_tokenizer_lacks_is_empty_text(server):
    choice = complete(server, [303], logit_bias={"303": 100}, logprobs=1, echo=True).choices[0]
    assert (choice.text, len(choice.logprobs.tokens)) == ("", 25)


def test_echo_scores_the_prompt_as_generation_did(server):
    made = complete(server, "Once", logprobs=2, seed=3, return_token_ids=True).choices[0]
    scored = complete(server, [*b"Once", *made.token_ids], max_tokens=0, echo=True, logprobs=2)
    logprobs = scored.choices[0].logprobs
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[4:] == made.logprobs.token_logprobs
    assert scored.usage.completion_tokens == 0


def test_echo_streams_the_same_text_and_offsets(server):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 3, **FAVOURITE}
    whole = complete(server, "Once", **fields).choices[0]
    pieces = [chunk.choices[0] for chunk in complete(server, "Once", stream=True, **fields)]
    assert whole.text == "".join(piece.text for piece in pieces) == "OnceAAA"
    offsets = [0, *accumulate(map(len, whole.logprobs.tokens[:-1]))]
    assert whole.logprobs.text_offset == offsets
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == offsets


def test_prompt_logprobs_come_in_vllms_form(server):
    first, second = (
        complete(server, "ab", prompt_logprobs=1, max_tokens=1).choices[0].prompt_logprobs
    )
    assert (first, second["98"]["decoded_token"]) == (None, "b")
    assert 1 in [entry["rank"] for entry in second.values()]


def test_special_tokens_show_only_on_request(server):
    shown = complete(server, WIDE, max_tokens=5, skip_special_tokens=False).choices[0].text
    assert shown == complete(server, WIDE, max_tokens=5).choices[0].text + "<|im_end|>"
    assert shown.startswith(WIDE_TEXT)


def test_prompt_may_fill_all_but_one_token_of_the_context(server):
    reply = complete(server, [65] * 1023, max_tokens=None)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "length")
    for length in (1024, 1025):
        with pytest.raises(openai.BadRequestError, match="max_model_len"):
            complete(server, [65] * length, max_tokens=None)


def test_max_tokens_is_16_unless_given(server):
    assert complete(server, max_tokens=None).usage.completion_tokens == 16


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_repeated_prompt_is_cached_and_gives_the_same_bits(server, extra):
    def run(salt):
        reply = complete(server, [66] * length, seed=0, logprobs=1, cache_salt=f"{salt}{extra}")
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs

    length = 2 * DEFAULT_BLOCK_SIZE + extra
    cold, warm, salted = run("a"), run("a"), run("b")
    assert (cold[0], warm[0], salted[0]) == (0, DEFAULT_BLOCK_SIZE * (1 + (extra > 0)), 0)
    assert cold[1] == warm[1] == salted[1]


def test_long_prompts_beyond_the_pool_all_finish_with_little_recomputation(server):
    before = server.metric("hloserve_computed_tokens_total")
    reply = complete(server, [[70 + i] * 900 for i in range(8)], max_tokens=40)
    assert reply.usage.completion_tokens == 8 * 40
    assert server.metric("hloserve_computed_tokens_total") - before < 2 * reply.usage.total_tokens


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["fine", ""]}, "prompt"),
        ({"prompt": [1, 304]}, "prompt"),
        ({"prompt": [1, -1]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": "a" * 4_000_000}, "max_model_len"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 5000}, "max_tokens"),
        ({"stop_token_ids": [304]}, "stop_token_ids"),
        ({"logit_bias": {"304": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 2000}, "stop"),
        ({"n": 129}, "n is 129"),
        ({"prompt": ["a"] * 129}, "max_num_queued_reqs"),
        ({"prompt": "a" * 900, "n": 20, "echo": True, "logprobs": 100}, "prompt logprobs"),
        ({"temperature": "hot"}, "temperature"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"structured_outputs": {"regex": "("}}, "grammar"),
        ({"guided_choice": ["a"], "min_tokens": 5, "ignore_eos": False}, "token"),
    ],
)
def test_bad_request_gets_a_400_that_names_the_field(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(server, **fields)
    assert complete(server, max_tokens=1, user="harmless", unknown={}).usage.completion_tokens == 1
