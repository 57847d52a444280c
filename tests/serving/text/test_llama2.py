"""A tokenizer that puts a space before the text is right wherever text meets tokens."""

import json

import numpy as np
import pytest

from hloserve import LLM, Chat, SamplingParams
from hloserve.runtime.requests.outputs import Output, TokenLogprobs
from hloserve.serving.reply.reader import ReplyReader
from hloserve.serving.server.openai.formats import CompletionWriter
from hloserve.serving.server.openai.schemas import CompletionRequest
from tests.checkpoints import write_checkpoint
from tests.serving.bundled import VOCAB_SIZE, job_for
from tests.serving.llama2 import PIECES, ids, write_llama2_tokenizer
from tests.serving.templates import WEATHER


@pytest.fixture(params=["LlamaTokenizer", "PreTrainedTokenizerFast"])
def folder(request, tmp_path):
    return write_llama2_tokenizer(tmp_path, tokenizer_class=request.param)


def test_grammar_forces_exactly_its_text(folder):
    text = '{"hi a▁é</s>'
    job = job_for(folder, "a", structured_outputs={"choice": [text]})
    matcher, written = job.request.make_constraint(0), b""
    while len(written) < len(text.encode()):
        allowed = np.unpackbits(matcher.allowed_tokens().view(np.uint8), bitorder="little")
        token_id = int(np.flatnonzero(allowed)[-1])
        assert token_id not in job.hidden_ids
        matcher.accept(token_id)
        written += job.tokenizer.token_bytes(token_id)
    assert written.decode() == text


def test_bad_word_is_forbidden_with_and_without_a_space(folder):
    words = job_for(folder, "a", bad_words=["hi"]).request.bad_word_ids
    assert sorted(words) == [tuple(ids("hi")), tuple(ids("▁hi"))]


@pytest.mark.parametrize(
    ("prompt", "echo", "offsets"),
    [
        ("hi é", "hi é", [0, 0, 2, 3, 3, 4, 6]),
        (ids("▁hi", "▁a"), "hi a", [0, 2, 4, 6]),
        (ids("<s>", "▁a"), "<s> a", [0, 3, 5, 7]),
    ],
)
def test_echo_and_offsets_keep_every_space_but_the_first(folder, prompt, echo, offsets):
    job = job_for(folder, prompt, logprobs=0, stop=" hi")
    reply = tuple(ids("▁a", "▁hi"))
    scores = [TokenLogprobs(i, -1.0, ()) for i in (*job.request.prompt_token_ids[1:], *reply)]
    output = Output(0, reply, tuple(scores[-2:]), tuple(scores[:-2]), finish_reason="stop")
    form = CompletionWriter(CompletionRequest(prompt=prompt, echo=True), [job], "tiny")
    (choice,) = form.whole([ReplyReader(job, 0).read(output)])["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (echo + " a", offsets)


@pytest.mark.slow
def test_replies_fit_their_schemas_and_continue_their_prompts(tmp_path):
    write_checkpoint(tmp_path, "llama", vocab_size=VOCAB_SIZE, eos_token_id=2)
    write_llama2_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer")
    (tmp_path / "generation_config.json").unlink()
    schema = WEATHER["function"]["parameters"] | {"additionalProperties": False}
    chat = Chat([{"role": "user", "content": "hi"}], tools=[WEATHER], tool_choice="required")
    with LLM(tmp_path) as llm:
        (fitted,) = llm.generate("hi", SamplingParams(structured_outputs={"json": schema}))
        (called,) = llm.generate(chat)
        spaced = SamplingParams(max_tokens=2, logit_bias={PIECES.index("▁hi"): 100})
        assert "".join(piece.text for piece in llm.stream("a", spaced)) == " hi hi"
    for text in (fitted.text, called.tool_calls[0].arguments):
        assert json.loads(text) in ({"city": "Oslo"}, {"city": "北京"})
