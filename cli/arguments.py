"""Brings a command line into the one form that absl reads."""

import re
from collections.abc import Collection, Iterable, Iterator

from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path

_MAX_FLAGFILE_BYTES = 2**20
_MAX_FLAGFILE_DEPTH = 4
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_FLAG_LINE = re.compile(r"(--?[\w-]+)(?:\s*=\s*|\s+)(.*)")


def expand_flagfiles(arguments: Iterable[str], depth: int = 0) -> Iterator[str]:
    """Puts the flags of each `--flagfile` in its place."""
    arguments = iter(arguments)
    for argument in arguments:
        flag = _FLAG.fullmatch(argument)
        if not flag or flag[1] != "flagfile":
            yield argument
            continue
        path = flag[2] or next(arguments, "")
        if depth == _MAX_FLAGFILE_DEPTH:
            raise HloserveError(f"flag files nest over {depth} deep at {path}; remove the loop")
        yield from expand_flagfiles(_read_flagfile(path), depth + 1)


def normalize(arguments: Iterable[str], takes_value: Collection[str]) -> Iterator[str]:
    """Spells flags with underscores, and joins each to its value."""
    arguments = iter(arguments)
    for argument in arguments:
        if not (flag := _FLAG.fullmatch(argument)):
            yield argument
            continue
        name, value = re.sub("^no_", "no", flag[1].replace("-", "_")), flag[2]
        if value is None and name in takes_value:
            value = next(arguments, None)
        yield f"--{name}" if value is None else f"--{name}={value}"


def _read_flagfile(path: str) -> Iterator[str]:
    """One flag a line. A line may also be as it stood in a shell: indented, quoted or continued."""
    try:
        with user_path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FLAGFILE_BYTES + 1)
    except OSError as error:
        raise HloserveError(f"cannot read the flag file {path!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise HloserveError(f"the flag file {path} is not UTF-8; save it as UTF-8") from None
    if len(text) > _MAX_FLAGFILE_BYTES:
        raise HloserveError(f"the flag file {path} is over {_MAX_FLAGFILE_BYTES:,} bytes")
    for raw in text.split("\n"):
        line = raw.strip().removesuffix(" \\").strip()
        if flag := _FLAG_LINE.fullmatch(line):
            quoted = re.fullmatch(r"\"([^\"]*)\"|'([^']*)'", flag[2])
            yield f"{flag[1]}={flag[2][1:-1] if quoted else flag[2]}"
        elif line and not line.startswith(("#", "//")):
            yield line
