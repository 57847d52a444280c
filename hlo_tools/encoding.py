"""The file of an encoder's bundle that says how a text becomes its input."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.hlo_tools.contract import ENCODING_FILE


@dataclass(frozen=True)
class Encoding:
    prompts: Mapping[str, str] = field(default_factory=dict)  # that go before a text, by name
    default_prompt_name: str | None = None
    lower_case: bool = False
    template_variables: Mapping[str, Any] | None = None  # if pairs go through the chat template

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in self.prompts.values()):
            raise HloserveError("prompts must map names to texts")
        if self.default_prompt_name not in (None, *self.prompts):
            raise HloserveError(
                f"default_prompt_name is {self.default_prompt_name!r}; add it to prompts"
            )

    @classmethod
    def read(cls, bundle: Path) -> Self:
        try:
            return cls(**read_json(bundle / ENCODING_FILE))
        except (TypeError, AttributeError) as error:
            raise HloserveError(f"cannot read {bundle / ENCODING_FILE}: {error}") from None

    def as_file(self) -> dict[str, str]:
        return {ENCODING_FILE: json.dumps(asdict(self), indent=1) + "\n"}
