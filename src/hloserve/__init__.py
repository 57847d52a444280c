"""hloserve serves a language model from its compiled program."""

from typing import TYPE_CHECKING

from hloserve.hlo_tools.lazy import lazy_exports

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
    from hloserve.hlo_tools.errors import HloserveError
    from hloserve.runtime.sampling_params import SamplingParams
    from hloserve.serving.llm import LLM
    from hloserve.serving.prompts import Chat
    from hloserve.serving.results import Choice, Result
    from hloserve.serving.stream import Stream
    from hloserve.serving.structured_outputs import StructuredOutputs
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "LLM": ".serving.llm",
            "Chat": ".serving.prompts",
            "Choice": ".serving.results",
            "HloserveError": ".hlo_tools.errors",
            "Result": ".serving.results",
            "SamplingParams": ".runtime.sampling_params",
            "Stream": ".serving.stream",
            "StructuredOutputs": ".serving.structured_outputs",
        },
    )
