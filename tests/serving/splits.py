"""Helpers for properties of the form "the same however the text is split"."""

from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st

QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@st.composite
def split_text(draw, fragments):
    """A text made of `fragments`, in pieces cut anywhere."""
    text = "".join(draw(st.lists(st.sampled_from(fragments), max_size=12)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=20)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
