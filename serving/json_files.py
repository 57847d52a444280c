"""Reads the JSON settings that Hugging Face saves beside a model."""

import json
from pathlib import Path
from typing import Any

from hloserve.hlo_tools.errors import HloserveError


def read_settings(path: Path) -> dict[str, Any]:
    """The object in the file, without its nulls; empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes(), parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise HloserveError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise HloserveError(f"{path} must hold a JSON object")
    return {name: value for name, value in settings.items() if value is not None}


def _number(text: str) -> float:
    """Some tools save a count as 20.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
