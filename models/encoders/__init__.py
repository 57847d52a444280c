"""The families that embed or score a text. Each file's `FAMILY` is found by its `model_type`."""

from collections.abc import Mapping
from typing import Any

from hloserve.models.encoders import bert, modernbert
from hloserve.models.encoders.family import Family

FAMILIES: dict[str, Family] = {
    name: file.FAMILY for file in (bert, modernbert) for name in file.FAMILY.classes
}


def family_of(settings: Mapping[str, Any]) -> Family | None:
    """`settings` are those of config.json."""
    return FAMILIES.get(str(settings.get("model_type")))
