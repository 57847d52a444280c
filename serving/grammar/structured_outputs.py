"""The form that a reply must take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.prompt.tools import as_json_schema


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """Set exactly one field. The names are vLLM's."""

    json: Mapping[str, Any] | str | type | None = None  # a JSON schema, or a pydantic class
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        object.__setattr__(self, "json", as_json_schema(self.json))
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise HloserveError(f"structured_outputs needs exactly one of {', '.join(names)}")
        match given[0], getattr(self, given[0]):
            case ("json", Mapping() | str()) | ("json_object", True) | ("regex" | "grammar", str()):
                pass
            case "choice", [_, *_] as texts if all(isinstance(text, str) for text in texts):
                pass
            case name, _:
                kinds = {"json": "a schema", "json_object": "true", "choice": "a list of strings"}
                raise HloserveError(f"structured_outputs.{name} must be {kinds.get(name, 'text')}")

    @classmethod
    def of(cls, value: Any) -> StructuredOutputs:
        """Takes an instance, a mapping of its fields, or a pydantic class."""
        if isinstance(value, cls):
            return value
        if isinstance(value, type):
            return cls(json=value)
        if not isinstance(value, Mapping):
            raise HloserveError("structured_outputs must be an object, such as {'regex': '[a-z]+'}")
        given = {name: item for name, item in value.items() if item not in (None, False)}
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise HloserveError(f"structured_outputs.{min(unknown)!s:.40} is not supported")
        return cls(**given)

    def schema(self) -> Mapping[str, Any]:
        """The JSON schema, for `json` and `json_object`."""
        try:
            schema = json.loads(self.json) if isinstance(self.json, str) else self.json
        except (ValueError, RecursionError) as error:
            raise HloserveError(f"structured_outputs.json is not valid JSON: {error}") from None
        if self.json_object:
            return {"type": "object"}
        if not isinstance(schema, Mapping):
            raise HloserveError("structured_outputs.json must be a JSON schema object")
        return schema
