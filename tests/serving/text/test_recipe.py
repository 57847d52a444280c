"""Tokenizer files are read as transformers reads them. The slow test checks each row there."""

import pytest

from hloserve import Chat, HloserveError
from tests.checkpoints import write_json, write_tokenizer
from tests.serving.bundled import job_for, text_model
from tests.serving.llama2 import PIECES, ids, write_llama2_tokenizer

LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
NEW = len(PIECES)
LISTED = {"added_tokens_decoder": {str(NEW): {"content": "<x>", "lstrip": True, "special": True}}}
BYTES, ACCENT = {"bytes": True}, "e\u0301"

# The model's type, the tokenizer's settings, a text, and its ids.
CASES = [
    ("llama", LLAMA | {"legacy": False}, "</s>a", ids("<s>", "</s>", "a")),
    ("llama", LLAMA, "</s>a", ids("<s>", "</s>", "a")),
    ("llama", LLAMA | {"legacy": True}, "</s>a", ids("<s>", "</s>", "▁a")),
    ("llama", LLAMA, " a", ids("<s>", "▁a")),
    ("llama", LLAMA | {"add_prefix_space": False}, "a", ids("<s>", "a")),
    ("llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}, "a", ids("<s>", "▁a")),
    ("mistral", LLAMA | {"legacy": False}, "</s>a", ids("<s>", "</s>", "▁a")),
    ("llama", {"normalized": True}, "</s>a", ids("<s>", "</s>", "a")),
    ("llama", LISTED, "a <x>", [*ids("<s>", "▁a"), NEW]),
    ("llama", LLAMA | LISTED, "a <x>", [*ids("<s>", "▁a"), NEW]),
    ("llama", {"additional_special_tokens": ["<x>"]}, "<x>", [1, NEW]),
    ("llama", {"extra_special_tokens": {"image_token": "<x>"}}, "<x>", [1, NEW]),
    ("llama", {"added_tokens.json": {"<x>": NEW}}, "<x>", [1, NEW]),
    ("llama", {"special_tokens_map.json": {"sep_token": {"content": "<x>"}}}, "<x>", [1, NEW]),
    ("llama", {"split_special_tokens": True}, "<s>", ids("<s>", "▁", "<0x3C>", "s", "<0x3E>")),
    ("llama", {"tokenizer_class": "CodeLlamaTokenizer"}, "▁<PRE>a", [1, NEW, *ids("a")]),
    ("gemma", {}, "a a", ids("<s>", "a", "▁a")),
    ("llama", BYTES | LLAMA, ACCENT, list(ACCENT.encode())),
    ("qwen2", BYTES | LLAMA, ACCENT, list("é".encode())),
    ("qwen3", BYTES, ACCENT, list("é".encode())),
    ("gpt2", BYTES | {"add_prefix_space": True}, "a", list(b" a")),
    ("gpt_neox", BYTES, ACCENT + "<|padding|>", [*"é".encode(), 263]),
    ("cohere", BYTES, ACCENT, list("é".encode())),
]


def write(folder, model_type, settings):
    files = {name: value for name, value in settings.items() if name.endswith(".json")}
    settings = {name: value for name, value in settings.items() if name not in files}
    if settings.pop("bytes", False):
        write_tokenizer(folder)
        files["tokenizer_config.json"] = settings
    else:
        write_llama2_tokenizer(folder, **settings)
    for name, value in (files | {"config.json": {"model_type": model_type}}).items():
        write_json(folder / name, value)
    return folder


@pytest.mark.parametrize(("model_type", "settings", "text", "expected"), CASES)
def test_settings_change_the_ids(tmp_path, model_type, settings, text, expected):
    assert text_model(write(tmp_path, model_type, settings)).tokenizer.encode(text) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings", "text", "expected"), CASES)
def test_transformers_agrees(tmp_path, model_type, settings, text, expected):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(write(tmp_path, model_type, settings))
    tokenizer = text_model(tmp_path).tokenizer
    assert reference.encode(text) == expected
    assert tokenizer.named_tokens == reference.special_tokens_map
    mixed = f"  hi 12 {ACCENT}\n</s> a<x> <|im_end|>"
    assert tokenizer.encode(mixed) == reference.encode(mixed)


def test_template_gets_every_named_token(tmp_path):
    names = {"mask_token": "<unk>", "extra_special_tokens": {"eoi_token": "</s>"}}
    template = "{{ mask_token }}{{ eoi_token }}{{ boi_token }}"
    write_llama2_tokenizer(tmp_path, boi_token="<s>", chat_template=template, **names)
    job = job_for(tmp_path, Chat([{"role": "user", "content": "a"}]))
    assert job.request.prompt_token_ids == ids("<unk>", "</s>", "<s>")


def test_class_for_another_kind_of_vocabulary_loses_no_text(tmp_path):
    tokenizer = text_model(write(tmp_path, "qwen2", {})).tokenizer
    assert tokenizer.encode("a hi") == ids("<s>", "▁a", "▁hi")


@pytest.mark.parametrize("typed", ["<KEY>", "<\u212aEY>"])
def test_typed_token_that_is_matched_after_normalizing_stays_text(tmp_path, typed):
    listed = {"added_tokens_decoder": {"256": {"content": "<KEY>", "normalized": True}}}
    write(tmp_path, "qwen3", BYTES | listed | {"chat_template": "<KEY>{{ messages[0].content }}"})
    job = job_for(tmp_path, Chat([{"role": "user", "content": typed}]))
    assert job.request.prompt_token_ids == [256, *b"<KEY>"]


def test_message_that_ends_like_a_token_changes_no_other_id(tmp_path):
    write_llama2_tokenizer(tmp_path, normalized=True)
    job = job_for(tmp_path, Chat([{"role": "user", "content": "a<"}]))
    plain = job.tokenizer.encode("<s>a<</s>", add_special_tokens=False)
    assert job.request.prompt_token_ids == plain


def test_malformed_settings_name_their_file(tmp_path):
    with pytest.raises(HloserveError, match=r"tokenizer_config\.json"):
        text_model(write(tmp_path, "llama", {"added_tokens_decoder": {"x": 1}}))
