"""Starts the model that the flags describe."""

from typing import Any

from absl import flags

from hloserve.cli.flags import ENGINE, SESSION
from hloserve.serving.llm import LLM


def load_llm(values: flags.FlagValues, **more: Any) -> LLM:
    return LLM(values.model, **SESSION.given(values) | ENGINE.given(values) | more)
