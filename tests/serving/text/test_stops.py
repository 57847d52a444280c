from hypothesis import given
from hypothesis import strategies as st

from hloserve.serving.text.stops import StopCutter, StopStrings
from tests.serving.splits import QUICK, split_text


@QUICK
@given(
    split_text(["a", "b", "ab", "c"]),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_string_however_it_is_split(pieces, stops, keep_stop):
    text, cutter = "".join(pieces), StopCutter(StopStrings(stops), keep_stop)
    sent = "".join(map(cutter.push, pieces)) + cutter.flush()
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    end, start = min(ends, default=(len(text), len(text)))
    assert sent == text[: end if keep_stop else start]
    assert cutter.found == (text[start:end] or None)


def test_held_text_is_sent_once_it_cannot_match():
    cutter = StopCutter(StopStrings(["END OF"]))
    assert [cutter.push(text) for text in ("the EN", "D ", "IS")] == ["the ", "", "END IS"]


def test_stop_string_that_ended_too_early_does_not_stop_later():
    cutter = StopCutter(StopStrings(["ab"]))
    assert cutter.push("ab", may_stop=False) + cutter.push("c") == "abc"
    assert cutter.found is None


def test_hidden_token_counts_only_in_a_stop_string_that_holds_it():
    def cut(stops, after):
        cutter = StopCutter(StopStrings(stops))
        sent = cutter.push("a") + cutter.push("<s>", is_hidden=True) + cutter.push(after)
        return sent + cutter.flush(), cutter.found

    assert cut(["<s>"], "b") == ("a", "<s>")
    assert cut(["<s>user"], "user") == ("a", "<s>user")
    assert cut(["<s>user"], "use") == ("ause", None)
    assert cut(["s", "ab"], "b") == ("", "ab")


def test_text_that_a_choice_has_met_costs_no_look_at_any_stop_string():
    looks = []

    class Watched(str):
        def startswith(self, *arguments):
            looks.append(self)
            return super().startswith(*arguments)

    stops = StopStrings([Watched("a" * 200 + str(i)) for i in range(64)])
    assert not looks
    assert StopCutter(stops).push("a" * 201) == "a"
    looks.clear()
    assert StopCutter(stops).push("a" * 5000) == "a" * 4800
    assert not looks
