"""Reads what a person types, with editing and a history on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import platformdirs

_FENCE = '"""'
_HISTORY_LINES = 1000


def typed_entries() -> Iterator[tuple[str, bool]]:
    """Each entry until the input ends, and whether it stood in triple quotes."""
    with _history() if sys.stdin.isatty() else nullcontext(), suppress(EOFError):
        while True:
            text, is_quoted = _entry()
            if text.strip():
                yield text, is_quoted


def _entry() -> tuple[str, bool]:
    lines = [_line("> ").lstrip()]
    if is_quoted := lines[0].startswith(_FENCE):
        lines[0] = lines[0].removeprefix(_FENCE)
    with suppress(EOFError):  # what was typed is still sent
        while not lines[-1].rstrip().endswith(_FENCE) if is_quoted else lines[-1].endswith("\\"):
            lines[-1] = lines[-1] if is_quoted else lines[-1].removesuffix("\\")
            lines.append(_line(". "))
    text = "\n".join(lines).rstrip()
    return (text.removesuffix(_FENCE).strip("\n") if is_quoted else text), is_quoted


def _line(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "").removesuffix("\r")


@contextmanager
def _history() -> Iterator[None]:
    """A history that cannot be kept, as in a read-only home, must not stop the chat."""
    import readline  # gives `input` editing and history

    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one entry
    readline.set_history_length(_HISTORY_LINES)
    path = platformdirs.user_state_path("hloserve") / "chat_history"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        readline.read_history_file(path)
    known = readline.get_current_history_length()
    try:
        yield
    finally:
        with suppress(OSError):
            readline.append_history_file(readline.get_current_history_length() - known, path)
