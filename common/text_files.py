"""Reads the text and JSON files of a checkpoint or a bundle, as people save them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hloserve.common.errors import HloserveError

MAX_TEXT_BYTES = 200_000_000  # the largest tokenizer.json files are about 35 MB
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise HloserveError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in "
                f"{path.parent}"
            )


def read_text(path: Path) -> str:
    """Returns the text with no byte-order mark and with Unix line ends."""
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise HloserveError(f"{path} is over {MAX_TEXT_BYTES:,} bytes; download it again")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HloserveError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise HloserveError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise HloserveError(f"{path} is not valid JSON: {error}; mend or restore it") from error
    if not isinstance(value, dict):
        raise HloserveError(f"{path} must hold a JSON object, in braces; mend or restore it")
    return value


def read_settings(path: Path) -> dict[str, Any]:
    """The object in an optional file, without its nulls."""
    return without_nulls(read_json(path)) if path.exists() else {}


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _number(text: str) -> float:
    """Some tools save a count or an id as 20.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
