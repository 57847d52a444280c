"""hloserve serves a language model from its compiled program."""

from typing import TYPE_CHECKING

from hloserve.common.lazy import lazy_exports

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Chat",
    "Choice",
    "HloserveError",
    "Result",
    "SamplingParams",
    "Stream",
    "StructuredOutputs",
]

if TYPE_CHECKING:
    from hloserve.common.errors import HloserveError
    from hloserve.runtime.requests.sampling_params import SamplingParams
    from hloserve.serving.grammar.structured_outputs import StructuredOutputs
    from hloserve.serving.llm import LLM
    from hloserve.serving.prompt.prompts import Chat
    from hloserve.serving.reply.results import Choice, Result
    from hloserve.serving.reply.stream import Stream
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "LLM": ".serving.llm",
            "Chat": ".serving.prompt.prompts",
            "Choice": ".serving.reply.results",
            "HloserveError": ".common.errors",
            "Result": ".serving.reply.results",
            "SamplingParams": ".runtime.requests.sampling_params",
            "Stream": ".serving.reply.stream",
            "StructuredOutputs": ".serving.grammar.structured_outputs",
        },
    )
