import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

from hloserve import HloserveError
from hloserve.serving.text.tokenizer import Tokenizer
from tests.serving.splits import QUICK


@pytest.fixture
def sentencepiece(tmp_path):
    """A tokenizer of Llama 2's kind: spaces as `▁`, byte fallback, and an added BOS."""
    pieces = ["<s>", "▁", "h", "i", "▁h", "▁hi", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "h"), ("▁h", "i")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens([tokenizers.AddedToken("<s>", normalized=True)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(3)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    return Tokenizer(tmp_path)


@QUICK
@given(st.text())
def test_token_bytes_join_to_the_text(tokenizer, text):
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_sentencepiece_tokens_give_their_spaces_and_bytes(sentencepiece):
    token_ids = sentencepiece.encode(" hi é hi", add_special_tokens=False)
    pieces = [b" hi", b" ", b"\xc3", b"\xa9", b" hi"]
    assert list(map(sentencepiece.token_bytes, token_ids)) == pieces


def test_text_that_starts_with_bos_gets_no_second(sentencepiece):
    assert sentencepiece.encode(" hi") == sentencepiece.encode("<s> hi") == [0, 5]


def test_breaker_turns_a_normalized_control_token_into_text(sentencepiece):
    token_ids = sentencepiece.encode(f"<{sentencepiece.breaker}s>", add_special_tokens=False)
    assert list(map(sentencepiece.token_bytes, token_ids)) == [b"<", b"s", b">"]


def test_half_a_character_and_a_padded_id_have_names(tokenizer):
    assert tokenizer.token_text(0xE2) == r"bytes:\xe2"
    assert (tokenizer.token_text(270), tokenizer.token_bytes(270)) == ("", b"")


def test_length_is_judged_by_tokens_and_not_characters(tokenizer):
    assert tokenizer.is_far_over("a" * 8_000_000, 1000)
    assert not tokenizer.is_far_over("<|endoftext|>" * 1000, 1000)


def test_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(HloserveError, match="not valid Unicode"):
        tokenizer.encode("a\ud800")


def test_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(HloserveError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
