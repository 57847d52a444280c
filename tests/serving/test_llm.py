import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from hloserve import LLM, Chat, HloserveError, SamplingParams, StructuredOutputs
from tests.serving.processes import wait_until
from tests.serving.scripted import ANSWER, CALL, THINK, THOUGHT, WIDE, WIDE_TEXT
from tests.serving.templates import WEATHER

USER = {"role": "user", "content": "Hi"}
SEEDED = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logprobs=2)
ENDLESS = SamplingParams(n=64, max_tokens=1000, ignore_eos=True)


def generated_until_idle(llm, before):
    wait_until(lambda: not (s := llm.engine.stats()).running + s.waiting + s.used_blocks)
    return llm.engine.stats().generated_tokens - before.generated_tokens


def test_results_come_in_order_for_every_form_of_prompt(llm):
    chat = Chat([USER], chat_template_kwargs={"cue": WIDE})
    results = llm.generate([WIDE, [ord(THINK)], chat])
    assert [result.text[:7] for result in results] == [WIDE_TEXT, "<think>", WIDE_TEXT]
    assert [r.text for prompt in (WIDE, [ord(WIDE)]) for r in llm.generate(prompt)] == [
        WIDE_TEXT
    ] * 2
    assert llm.generate([]) == []


def test_result_has_tokens_logprobs_and_timings(llm):
    (result,) = llm.generate(
        "Once", SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=0, n=2)
    )
    assert result.prompt_token_ids == tuple(b"Once")
    assert [entry and entry.token for entry in result.prompt_logprobs] == [None, *"nce"]
    assert tuple(entry.token_id for entry in result.logprobs) == result.token_ids
    assert [choice.index for choice in result.choices] == [0, 1]
    assert result.timings.arrived_s < result.timings.first_token_s <= result.timings.finished_s


def test_chat_separates_reasoning_and_tool_calls(llm):
    first, second = llm.chat([[USER], [USER]], chat_template_kwargs={"cue": THINK})
    assert (first.reasoning, first.text) == (second.reasoning, second.text) == (THOUGHT, ANSWER)
    (result,) = llm.chat([USER], tools=[WEATHER], chat_template_kwargs={"cue": CALL})
    assert [call.name for call in result.tool_calls] == ["weather", "clock"]


def test_structured_outputs_take_a_class_or_a_mapping(llm):
    forms = [StructuredOutputs(regex="[0-9]{3}"), {"regex": "[0-9]{3}"}]
    results = llm.generate(["a", "b"], [SamplingParams(structured_outputs=form) for form in forms])
    assert [(len(result.text), result.text.isdecimal()) for result in results] == [(3, True)] * 2


def test_blocking_streamed_async_and_threaded_forms_agree(llm):
    async def streamed():
        return [piece async for piece in llm.stream("Once", SEEDED)]

    (whole,) = llm.generate("Once", SEEDED)
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(llm.generate, ["Once"] * 4, [SEEDED] * 4))
    awaited = asyncio.run(llm.generate_async("Once", SEEDED))
    for pieces in (list(llm.stream("Once", SEEDED)), asyncio.run(streamed()), awaited, *threaded):
        assert "".join(piece.text for piece in pieces) == whole.text
        assert tuple(entry for piece in pieces for entry in piece.logprobs) == whole.logprobs


def test_paced_stream_gathers_tokens_but_never_delays_the_end(llm):
    async def paced():
        stream = llm.stream("Once", SamplingParams(max_tokens=300, ignore_eos=True))
        async with asyncio.timeout(60):
            return [len(piece.token_ids) async for piece in stream.paced(lambda: 3600)]

    sizes = asyncio.run(paced())
    assert sum(sizes) == 300
    assert len(sizes) < 100


def test_abort_ends_every_choice(llm):
    stream = llm.stream("a", ENDLESS)
    stream.abort()
    assert [piece.finish_reason for piece in stream if piece.finish_reason] == ["abort"] * 64


def test_leaving_a_stream_early_aborts_it(llm):
    before = llm.engine.stats()
    for _ in llm.stream("a", ENDLESS):
        break
    assert generated_until_idle(llm, before) < 32_000


def test_cancelling_a_task_aborts_its_requests(llm):
    async def cancel():
        task = asyncio.create_task(llm.generate_async("a", ENDLESS))
        await asyncio.to_thread(wait_until, lambda: llm.engine.stats().running)
        task.cancel()

    before = llm.engine.stats()
    asyncio.run(cancel())
    assert generated_until_idle(llm, before) < 32_000


@pytest.mark.parametrize(
    ("prompts", "params", "named"),
    [
        (["fine", ""], None, r"prompts\[1\]: prompt is empty"),
        ([[1, 304]], None, "prompt has the token id 304"),
        ([USER], None, "give text, ids or a Chat"),
        (b"bytes", None, "give text, ids or a Chat"),
        (None, None, "prompt is None"),
        ("a" * 1024, None, "max_model_len"),
        (["a", "b"], [SEEDED], "params"),
        ("a", {"max_tokens": 1}, "params"),
        ("a", SamplingParams(structured_outputs="[0-9]"), "structured_outputs"),
    ],
)
def test_bad_request_raises_by_name_and_others_go_on(llm, prompts, params, named):
    other = llm.stream(WIDE)
    with pytest.raises(ValueError, match=named):
        llm.generate(prompts, params)
    assert "".join(piece.text for piece in other) == WIDE_TEXT


def test_misspelled_option_is_refused_with_the_right_name(scripted_bundle):
    with pytest.raises(HloserveError, match="max_model_length; use max_model_len"):
        LLM(scripted_bundle, max_model_length=64)


def test_draft_model_with_another_tokenizer_is_refused(scripted_bundle, tiny_bundle):
    with pytest.raises(HloserveError, match="another tokenizer"):
        LLM(scripted_bundle, draft_model=tiny_bundle, num_blocks=256)


def test_importing_the_api_imports_nothing_heavy():
    code = "from hloserve import *; import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "flax", "fastapi", "jinja2", "llguidance", "rich", "asyncio"} & {*imported}


def test_backlog_of_logprobs_is_decoded_in_portions(llm):
    before = llm.engine.stats()
    stream = llm.stream("a", SamplingParams(max_tokens=100, logprobs=100, ignore_eos=True))
    assert generated_until_idle(llm, before) == 100
    assert [len(piece.logprobs) for piece in stream] == [41, 41, 18]


def cued(cue, **options):
    return Chat([USER], chat_template_kwargs={"cue": cue}, **options)


class Switch(BaseModel):
    on: bool


def test_reasoning_tokens_are_counted_and_the_pieces_add_up(llm):
    (whole,) = llm.generate(cued(THINK))
    pieces = list(llm.stream(cued(THINK)))
    assert whole.reasoning_tokens == sum(piece.reasoning_tokens for piece in pieces) == 5


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (2, "Look: 1+1"), (99, THOUGHT)])
def test_thinking_budget_closes_the_thought(llm, budget, reasoning):
    (free,) = llm.generate(cued(THINK), SamplingParams(thinking_token_budget=budget))
    assert (free.reasoning, free.text) == (reasoning, ANSWER)
    params = SamplingParams(thinking_token_budget=budget, structured_outputs=Switch)
    (held,) = llm.generate(cued(THINK), params)
    assert held.reasoning == reasoning and Switch.model_validate_json(held.text)


def test_thinking_budget_is_refused_where_no_reasoning_is_parsed(llm):
    with pytest.raises(HloserveError, match="thinking_token_budget needs messages"):
        llm.generate(THINK, SamplingParams(thinking_token_budget=1))


def test_reply_cut_off_in_a_call_has_none(llm):
    (result,) = llm.generate(cued(CALL, tools=[WEATHER]), SamplingParams(max_tokens=4))
    assert (result.tool_calls, result.finish_reason) == ((), "length")


def test_pydantic_class_is_a_tools_schema(llm):
    tool = {"function": {"name": "flip", "parameters": Switch}}
    (result,) = llm.generate(cued(THINK, tools=[tool], tool_choice=tool))
    assert Switch.model_validate_json(result.tool_calls[0].arguments)


def test_program_written_for_vllm_runs(llm):
    tokenizer, params = llm.get_tokenizer(), SamplingParams(max_tokens=2, temperature=0)
    text = tokenizer.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    (by_text,) = llm.generate([text], sampling_params=params, use_tqdm=False)
    (by_chat,) = llm.chat([USER], sampling_params=params, use_tqdm=False)
    assert by_text.prompt_token_ids == by_chat.prompt_token_ids == tuple(tokenizer.encode(text))
    assert by_text.token_ids == by_chat.token_ids and len(by_chat.token_ids) == 2
    plain = tokenizer.decode(tokenizer.apply_chat_template([USER]), skip_special_tokens=True)
    assert plain.split() == ["user", "Hi"]
    with pytest.raises(HloserveError, match="give one"):
        llm.generate(text, params, sampling_params=params)
