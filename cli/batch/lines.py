"""Reads the input of a batch job, one JSON value a line."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import pydantic_core
import xxhash

from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.serving.limits import MAX_BODY_BYTES


class Line(NamedTuple):
    number: int
    text: str

    @property
    def json(self) -> str:
        # Files that were joined with `cat` have a byte-order mark where each began.
        return self.text.lstrip("\ufeff").strip()

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.json.encode(errors="surrogateescape"))

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_BODY_BYTES:
            raise HloserveError(f"the line is over {MAX_BODY_BYTES:,} characters")
        try:
            value = pydantic_core.from_json(self.json.encode(), allow_inf_nan=False)
        except UnicodeEncodeError:
            raise HloserveError("the line is not UTF-8; save the file as UTF-8") from None
        except ValueError as error:
            reason = str(error).replace("line 1 column", "column")
            raise HloserveError(f"not valid JSON ({reason}); write one object a line") from None
        if isinstance(value, dict):
            return value
        return {"prompt": value} if isinstance(value, str) else {}


def open_input(path: str) -> TextIO:
    try:
        # A line that is not UTF-8 fails alone, when it is parsed.
        return user_path(path).open(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise HloserveError(f"cannot read --input {path}: {error.strerror}") from None


def read_lines(file: TextIO) -> Iterator[Line]:
    """The lines that are not blank. One that is over the limit is cut just past it."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = text
        while rest and not rest.endswith("\n") and len(text) > MAX_BODY_BYTES:
            rest = file.readline(MAX_BODY_BYTES)
        if (line := Line(number, text)).json:
            yield line
