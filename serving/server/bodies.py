"""What every request body has in common: a null is an absent field, and unknown fields pass."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_FIELDS

Object = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise HloserveError(f"an object has {len(data):,} fields; the limit is {MAX_FIELDS}")
        return {name: value for name, value in data.items() if value is not None}


class ModelBody(Body):
    model: str | None = None
    add_special_tokens: bool | None = None


def describe_errors(errors: Sequence[Any]) -> tuple[str, str | None]:
    """One message for pydantic's errors, and the field that it is about."""
    # Of a union's branches, the one that got furthest is the one that the client meant.
    error = max(errors, key=lambda error: (error["type"] == "too_long", len(error["loc"])))
    if isinstance(cause := error.get("ctx", {}).get("error"), HloserveError):
        return str(cause), None
    steps = [step for step in error["loc"] if step != "body"]
    names = [str(s) for s in steps if isinstance(s, int) or (s.isidentifier() and s != "str")]
    return f"{'.'.join(names) or 'body'}: {error['msg']}", names[0] if names else None
