"""Separates a `<think>` block at the start of a reply from the answer."""

import enum

from hloserve.serving.text.detokenizer import unfinished_start

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    """Where a reply stands."""

    POSSIBLE = enum.auto()  # the model may open a block
    OPEN = enum.auto()
    OVER = enum.auto()


class ReasoningParser:
    """Gives the same result however the text is split. Newlines beside the tags are dropped."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        self._after_tag = state is Thinking.OPEN

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer that `text` settles."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state is Thinking.POSSIBLE:
            head = text.lstrip()
            if head.startswith(THINK_OPEN):
                text = self._pass_tag(head.removeprefix(THINK_OPEN), Thinking.OPEN)
            elif THINK_OPEN.startswith(head) and not final:
                self._held = text
                return "", ""
            else:
                self._state = Thinking.OVER
        if self._state is Thinking.OPEN:
            reasoning, closed, text = self._trim(text).partition(THINK_CLOSE)
            if not closed:
                if not final:
                    settled = reasoning[: unfinished_start(reasoning, [THINK_CLOSE])].rstrip("\n")
                    reasoning, self._held = settled, reasoning[len(settled) :]
                return reasoning, ""
            reasoning, text = reasoning.rstrip("\n"), self._pass_tag(text, Thinking.OVER)
        return reasoning, self._trim(text)

    def _pass_tag(self, rest: str, state: Thinking) -> str:
        self._state, self._after_tag = state, True
        return rest

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
