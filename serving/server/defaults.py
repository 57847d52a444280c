"""What an operator sets for the requests that do not."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.prompt.prompts import Chat, Prompt


@dataclass(frozen=True)
class Defaults:
    """They stand between a request's own values and the model's."""

    sampling: Mapping[str, float] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        SamplingParams().with_defaults(self.sampling)  # a bad value must stop the start

    def for_prompt(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        variables = {**self.chat_template_kwargs, **(prompt.chat_template_kwargs or {})}
        return replace(prompt, chat_template_kwargs=variables)


NO_DEFAULTS = Defaults()
