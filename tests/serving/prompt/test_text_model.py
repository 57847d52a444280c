import json

import pytest
import tokenizers
from tokenizers import processors

from hloserve import Chat, HloserveError, SamplingParams
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.text_model import TextModel
from tests.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, write_json, write_tokenizer
from tests.serving.bundled import job_for, text_model

CHAT = Chat([{"role": "user", "content": "Hi"}])


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def request_for(folder, prompt=CHAT, max_tokens_flag=None, **params):
    builder = JobBuilder(TextModel.load(folder), VOCAB_SIZE, 1024, max_tokens_flag, 1024)
    return builder.build(prompt, SamplingParams(**params)).request


def test_template_gives_the_same_prompt_from_either_file(folder):
    expected = request_for(folder).prompt_token_ids
    named = [{"name": "default", "template": CHAT_TEMPLATE}]
    write_json(folder / "tokenizer_config.json", {"chat_template": named})
    assert request_for(folder).prompt_token_ids == expected
    write_json(folder / "tokenizer_config.json", {"chat_template": "outdated"})
    saved = "\ufeff" + CHAT_TEMPLATE.replace("\n", "\r\n") + "\r\n"
    (folder / "chat_template.jinja").write_bytes(saved.encode())
    assert request_for(folder).prompt_token_ids == expected


def test_each_place_for_templates_wins_over_the_one_before(folder):
    (folder / "tokenizer_config.json").unlink()
    (folder / "additional_chat_templates").mkdir()
    for name, saved, expected in [
        ("chat_template.json", '{"chat_template": "a"}', {"default": "a"}),
        ("tokenizer_config.json", '{"chat_template": {"default": "b"}}', {"default": "b"}),
        ("chat_template.jinja", "c", {"default": "c"}),
        ("additional_chat_templates/tool_use.jinja", "t", {"default": "c", "tool_use": "t"}),
        ("additional_chat_templates/default.jinja", "d", {"default": "d", "tool_use": "t"}),
    ]:
        (folder / name).write_text(saved)
        assert {k: v.text for k, v in text_model(folder).templates.items()} == expected


def test_empty_template_file_is_named(folder):
    (folder / "chat_template.jinja").write_text("\n")
    assert job_for(folder, "Hi").request.prompt_token_ids == list(b"Hi")
    with pytest.raises(HloserveError, match=r"chat_template\.jinja is empty"):
        job_for(folder, CHAT)
    with pytest.raises(HloserveError, match=r"chat_template\.jinja is empty"):
        TextModel.load(folder, folder / "chat_template.jinja")


def test_bos_from_both_template_and_tokenizer_comes_once(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = "<|endoftext|>"
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 256)])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": bos, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    write_json(folder / "tokenizer_config.json", settings)
    for prompt in (CHAT, "Hi", f"{bos}Hi"):
        assert request_for(folder, prompt).prompt_token_ids == [256, *b"Hi"]


def test_model_without_a_template_takes_only_plain_prompts(folder):
    (folder / "tokenizer_config.json").unlink()
    assert request_for(folder, "Hi").prompt_token_ids == list(b"Hi")
    with pytest.raises(HloserveError, match="no chat template"):
        request_for(folder)


def test_generation_config_fills_only_what_the_request_leaves_out(folder):
    settings = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 9}
    saved = "\ufeff" + json.dumps(settings | {"eos_token_id": [5, 6]}, indent=1).replace(
        "\n", "\r\n"
    )
    (folder / "generation_config.json").write_bytes(saved.encode())
    request = request_for(folder, top_k=0)
    assert request.params == SamplingParams(temperature=0.6, top_k=0, max_tokens=9)
    assert request.eos_token_ids == [5, 6, 258]
    assert request_for(folder, max_tokens_flag=4).params.max_tokens == 4


def test_do_sample_false_means_greedy(folder):
    write_json(folder / "generation_config.json", {"do_sample": False, "temperature": 0.6})
    assert request_for(folder).params.temperature == 0


@pytest.mark.parametrize(
    ("text", "named"),
    [('{"top_p": "high"}', "top_p"), ('{"eos_token_id": "2"}', "eos_token_id"), ("{", "JSON")],
)
def test_bad_generation_config_is_refused_at_load(folder, text, named):
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(HloserveError, match=rf"generation_config\.json.*{named}"):
        TextModel.load(folder)
