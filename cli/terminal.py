"""Shows a reply as it is made."""

import re
import sys
from typing import TextIO

from hloserve.serving.reply.stream import Stream

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_reply(stream: Stream) -> str:
    """Prints and returns the answer. Reasoning goes to standard error."""
    answer: list[str] = []
    is_reasoning = False
    with stream:
        for piece in stream:
            _write(sys.stderr, piece.reasoning)
            is_reasoning |= bool(piece.reasoning)
            if is_reasoning and (piece.text or piece.finish_reason):
                _write(sys.stderr, "\n\n")
                is_reasoning = False
            _write(sys.stdout, piece.text)
            answer.append(piece.text)
    print(flush=True)
    return "".join(answer)


def _write(file: TextIO, text: str) -> None:
    # A terminal would obey an escape sequence that a model repeats from its prompt.
    file.write(_CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text) if file.isatty() else text)
    file.flush()
