"""Reads settings into a pydantic class, with errors that name the field."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from hloserve.common.errors import HloserveError

MAX_LAYERS = 1024

Size = Annotated[int, Field(gt=0, lt=2**31)]
Depth = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Count = Annotated[int, Field(ge=0, le=4096)]  # of experts, or of layers of some kind
Factor = Annotated[float, Field(gt=0, lt=2**31)]


def validated[Fields: BaseModel](
    kind: type[Fields], fields: Mapping[str, Any], context: str = ""
) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:5]:
            name = ".".join(map(str, fault["loc"]))
            if fault["type"] == "missing":
                faults.append(f"{name} is missing; add it")
            elif fault["type"] == "extra_forbidden":
                faults.append(f"{name} is not implemented; remove it")
            else:
                faults.append(f"{name} is {fault['input']!r}, but {fault['msg'].lower()}")
        raise HloserveError("; ".join(faults) + context) from None
