from hypothesis import given
from hypothesis import strategies as st

from hloserve.serving.text.detokenizer import Detokenizer, StopStrings
from tests.serving.splits import QUICK, split_text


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


@QUICK
@given(
    split_text(["a", "b", "ab", "c"]),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_string_however_it_is_split(pieces, stops, keep_stop):
    text, cutter = "".join(pieces), StopStrings(stops, keep_stop)
    sent = "".join(map(cutter.push, pieces)) + cutter.flush()
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    end, start = min(ends, default=(len(text), len(text)))
    assert sent == text[: end if keep_stop else start]
    assert cutter.found == (text[start:end] or None)


def test_held_text_is_sent_once_it_cannot_match():
    cutter = StopStrings(["END OF"])
    assert [cutter.push(text) for text in ("the EN", "D ", "IS")] == ["the ", "", "END IS"]


def test_stop_string_that_ended_too_early_does_not_stop_later():
    cutter = StopStrings(["ab"])
    assert cutter.push("ab", may_stop=False) + cutter.push("c") == "abc"
    assert cutter.found is None
