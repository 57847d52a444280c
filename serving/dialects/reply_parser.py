"""Turns the parts of a reply into its reasoning, its answer and its calls."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hloserve.serving.dialects.forms import Call, Dialect, Schema, to_json
from hloserve.serving.dialects.reasoning import Part, Parts, ReasoningParser, Thinking
from hloserve.serving.dialects.tool_parser import Markup, ToolCall, ToolParser


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may or must make."""

    schemas: Mapping[str, Schema]  # of the arguments of each tool that may be called
    strict: frozenset[str] = field(default_factory=frozenset)  # whose schemas must hold in full
    required: bool = False
    enforced: bool = False  # whether a grammar holds calls to their schemas
    parallel: bool = True


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class ReplyParser:
    """Gives the same result however the reply is cut into pieces."""

    def __init__(self, dialect: Dialect, tools: ToolUse | None) -> None:
        self._tools = tools = tools or ToolUse({})
        self._forms = dialect.calls.spellings if dialect.calls and tools.schemas else ()
        # No grammar has checked a call that stands in a code fence, or in a thought.
        self._is_lenient = bool(self._forms) and not tools.enforced
        marks = dialect.marks(tools.schemas)
        self._answer = None
        if self._forms or marks:
            self._answer = ToolParser(self._forms, tools.schemas, marks, self._is_lenient)
        self._thought: ToolParser | None = None
        self._drafts: list[Markup] = []  # calls, if the reply ends before the thought goes on
        self._spaces: list[str] = []  # dropped if only calls follow
        self._num_kept: int | None = None  # of those, the ones from before the calls
        self._has_text = False
        self._num_calls = 0
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[ToolCall] = []

    def push(self, parts: Parts, final: bool = False, is_cut: bool = False) -> Parsed:
        """Returns what `parts` settle. `is_cut` says that the model was not done."""
        for part, text in parts:
            if part is Part.THOUGHT:
                self._think(text)
            elif part is Part.CLOSING:
                self._end_thought(keeps_calls=False)
            elif self._answer:
                self._say(self._answer.push(text))
            else:
                self._text.append(text)
        if final:
            self._end_thought(keeps_calls=not is_cut)
            self._say(self._answer.push("", final, is_cut) if self._answer else [])
            self._text += self._spaces if self._num_kept is None else []
        parsed = Parsed("".join(self._reasoning), "".join(self._text), tuple(self._calls))
        self._reasoning, self._text, self._calls = [], [], []
        return parsed

    def _think(self, text: str) -> None:
        if not self._is_lenient:
            return self._reasoning.append(text)
        if not self._thought:
            forms = tuple(form for form in self._forms if form.is_tagged and not form.is_anchored)
            self._thought = ToolParser(forms, self._tools.schemas)
        return self._draft(self._thought.push(text))

    def _draft(self, found: list[str | Markup]) -> None:
        for item in found:
            if isinstance(item, Markup):
                self._drafts.append(item)
                continue
            if kept := item.rstrip():
                self._reasoning += [*(draft.text for draft in self._drafts), kept]
                self._drafts = []
            self._drafts.append(Markup(item[len(kept) :], []))

    def _end_thought(self, keeps_calls: bool) -> None:
        self._draft(self._thought.push("", final=True) if self._thought else [])
        calls = [call for draft in self._drafts for call in draft.calls]
        if keeps_calls and calls:
            self._call(calls)
        else:
            self._reasoning += [draft.text for draft in self._drafts]
        self._thought, self._drafts = None, []

    def _say(self, found: list[str | Markup]) -> None:
        for item in found:
            if isinstance(item, Markup):
                if self._num_kept is None:
                    self._num_kept = len(self._spaces) if self._has_text else 0
                del self._spaces[self._num_kept :]
                self._call(item.calls)
                continue
            if kept := item.rstrip():
                self._text += [*self._spaces, kept]
                self._spaces, self._num_kept, self._has_text = [], None, True
            self._spaces.append(item[len(kept) :])

    def _call(self, calls: list[Call]) -> None:
        for name, arguments in calls:
            if self._tools.parallel or not self._num_calls:
                call_id = f"call_{secrets.token_hex(12)}"
                self._calls.append(ToolCall(self._num_calls, call_id, name, to_json(arguments)))
                self._num_calls += 1


def parse_reply(
    pieces: Iterable[str],
    dialect: Dialect,
    tools: ToolUse | None,
    thinking: Thinking = Thinking.POSSIBLE,
    is_cut: bool = False,
) -> Parsed:
    """Runs both parsers over text that has no stop strings to heed."""
    splitter = ReasoningParser(dialect, thinking, tools.schemas if tools else ())
    parser = ReplyParser(dialect, tools)
    steps = [step for piece in pieces if any(step := parser.push(splitter.push(piece)))]
    steps.append(parser.push(splitter.push("", final=True), True, is_cut))
    reasoning, text, calls = zip(*steps, strict=True)
    return Parsed("".join(reasoning), "".join(text), tuple(c for group in calls for c in group))
