"""A dialect whose tags are special tokens, from the job to the choice, with no engine."""

import json
import shutil

import pytest

from hloserve import Chat
from hloserve.runtime.requests.outputs import Output
from hloserve.serving.reply.reader import ReplyReader
from tests.checkpoints import write_json
from tests.serving.bundled import job_for
from tests.serving.templates import WEATHER

TEMPLATE = """\
{{ tools | tojson }}
{% for m in messages %}<|im_start|>{{ m.role }}:
{%- if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]
{{- c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
REPLY = '[THINK]hm[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("special") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for tag in ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"):
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": tag, "special": True})
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(
        folder / "tokenizer_config.json", {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    )
    return folder


def test_special_tags_pass_the_grammar_and_reach_the_parser_but_cannot_be_typed(checkpoint):
    chat = Chat([{"role": "user", "content": REPLY}], tools=[WEATHER], tool_choice="required")
    job = job_for(checkpoint, chat)
    token_ids, grammar = job.tokenizer.encode(REPLY), job.request.make_constraint(0)
    tags = job.tokenizer.special_ids & set(token_ids)
    assert len(tags) == 4 and not tags & set(job.request.prompt_token_ids)
    for token_id in token_ids:
        assert grammar.allowed_tokens()[token_id // 32] >> token_id % 32 & 1
        grammar.accept(token_id)
    choice = ReplyReader(job, 0).read(Output(0, tuple(token_ids), finish_reason="length"))
    assert (choice.reasoning, choice.text, choice.reasoning_tokens) == ("hm", "", 4)
    assert [call.arguments for call in choice.tool_calls] == ['{"city": "Oslo"}']
