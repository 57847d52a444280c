from hypothesis import given
from hypothesis import strategies as st

from hloserve.serving.text.detokenizer import Detokenizer
from tests.serving.splits import QUICK


@QUICK
@given(st.lists(st.sampled_from([*"a😀中".encode(), 257, 259, 270])))
def test_pieces_join_to_the_tokenizers_own_decoding(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer)
    text = "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()
    assert text == tokenizer.decode(token_ids)


def test_character_comes_whole_with_its_last_byte(tokenizer):
    assert list(map(Detokenizer(tokenizer).push, "😀".encode())) == ["", "", "", "😀"]


def test_character_begun_in_the_prompt_comes_without_the_prompt(tokenizer):
    *prompt, last = "say 中".encode()
    assert Detokenizer(tokenizer, context=prompt).push(last) == "中"
