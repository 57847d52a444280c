import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest

from hloserve import Chat, HloserveError, SamplingParams
from hloserve.runtime.requests import request
from hloserve.serving.prompt.preparation import Preparation
from tests.serving.processes import end_idle_trials, wait_until

USER = {"role": "user", "content": "Hi"}


def choice(text):
    return SamplingParams(structured_outputs={"choice": [text]})


def test_prompts_share_what_their_params_cost(llm, monkeypatch):
    words, checked = [f"word {i}" for i in range(100)], []
    monkeypatch.setattr(request, "_check_ids", lambda name, *_: checked.append(name))
    params = SamplingParams(max_tokens=1, bad_words=words, stop="x", logit_bias={1: 1})
    with llm.stream(["a", "b"], params) as stream:
        first, second = stream.jobs
    assert first.stops is second.stops
    assert first.request.bad_word_ids is second.request.bad_word_ids
    assert first.request.params.logit_bias is second.request.params.logit_bias
    assert checked.count("bad_words") < len(words)


@pytest.mark.parametrize("word", [(), (-1, 3), (3, 500)])
def test_shared_words_are_still_checked(word):
    words = request.BadWordIds([(1, 2), word, (4,)])
    with pytest.raises(HloserveError, match="bad_words"):
        request.check_request(request.Request([1], bad_word_ids=words), 500, 8, 8)


@pytest.mark.parametrize(
    ("step", "prompts", "params"),
    [
        ("encode", ["a", "b"], None),
        ("encode_part", "a", SamplingParams(bad_words=["a", "b"])),
        ("fold", Chat([USER, USER]), None),
    ],
)
def test_cancelled_call_is_prepared_no_further(llm, monkeypatch, step, prompts, params):
    llm.jobs.build(Chat([USER]), SamplingParams())  # so that the template is compiled
    calls, cancelled, ended = [], threading.Event(), threading.Event()
    real, build = getattr(llm.tokenizer, step), llm.generation().build

    def held(*arguments, **options):
        calls.append(step)
        cancelled.wait()
        return real(*arguments, **options)

    def watched(*arguments):
        with pytest.raises(CancelledError):
            build(*arguments)
        ended.set()

    async def cancel():
        task = asyncio.create_task(llm.generate_async(prompts, params))
        await asyncio.to_thread(wait_until, lambda: calls)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(llm.tokenizer, step, held)
    monkeypatch.setattr(llm.generation(), "build", watched)
    asyncio.run(cancel())
    cancelled.set()
    assert ended.wait(60)
    assert calls == [step]


def test_request_abandoned_as_it_is_submitted_is_aborted(llm):
    preparation = Preparation()
    job = llm.jobs.build("a", SamplingParams(n=64, ignore_eos=True))
    preparation.abandon()
    assert {c.finish_reason for c in llm.submit([job], whole=True, preparation=preparation)} == {
        "abort"
    }


def test_new_grammars_delay_no_cached_one_and_stop_when_abandoned(llm, monkeypatch):
    llm.generate("a", choice("cached"))
    end_idle_trials()
    trials, popen = [], subprocess.Popen

    def endless(_, **options):
        trials.append(popen([sys.executable, "-S", "-c", "import time; time.sleep(99)"], **options))
        return trials[-1]

    async def crowd():
        tasks = [asyncio.create_task(llm.generate_async("a", choice(str(i)))) for i in range(60)]
        await asyncio.to_thread(wait_until, lambda: len(trials) == 2)
        (result,) = await asyncio.wait_for(llm.generate_async("a", choice("cached")), 60)
        assert (result.text, len(trials)) == ("cached", 2)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)

    monkeypatch.setattr(subprocess, "Popen", endless)
    asyncio.run(crowd())
    assert [trial.wait(60) for trial in trials[:2]] == [-signal.SIGKILL] * 2
    assert len(trials) < 60


def test_priority_reaches_each_request(llm):
    def priorities(priority):
        with llm.stream(["a", "b"], SamplingParams(max_tokens=1), priority=priority) as stream:
            return [job.request.priority for job in stream.jobs]

    assert (priorities(-1), priorities([3, 2])) == ([-1, -1], [3, 2])
    for wrong in ([1], 1.5, "hi"):
        with pytest.raises(HloserveError, match="priority"):
            llm.chat([[USER], [USER]], priority=wrong)
