"""Learns a template's conventions by rendering samples through it, and reading them back."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving.dialects.forms import Call, CallForm, Dialect, ThoughtForm
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import ToolUse, parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.prompt.history import HistoryNeeds, Turn

Render = Callable[[Mapping[str, Any]], str]  # takes the template's variables

_QUESTION, _THOUGHT, _ANSWER = "Sample question?", "Sample thought.", "Sample answer."
_USER = {"role": "user", "content": _QUESTION}
_PROPERTIES = {
    "count": {"type": "integer", "description": "How many"},
    "place": {"type": "string", "description": "Where"},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Which"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_FUNCTION = {"name": "sample_tool", "description": "Looks it up", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_USE = ToolUse({"sample_tool": _SCHEMA})
_CALLS = [
    Call("sample_tool", {"count": 2, "place": place, "tags": ["a", "b"]})
    for place in ("First place", "Second place")
]
_THINKING = {"enable_thinking": True, "thinking": True}
_REASONING = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _THOUGHT)
_ATOM = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Conventions:
    dialect: Dialect  # it has no `calls` unless a row read them back
    needs: HistoryNeeds
    writes_calls: bool  # in any form
    shows_tools: bool
    has_system: bool


def find_conventions(render: Render) -> Conventions:
    return _Trial(render).conventions()


def _calling(count: int, **fields: Any) -> list[Turn]:
    """A turn with calls, as this server sends it, and then their results."""
    ids = [f"call_{index:024x}" for index in range(count)]
    calls = [
        {"id": call_id, "type": "function", "function": call._asdict()}
        for call_id, call in zip(ids, _CALLS, strict=False)
    ]
    results = [{"role": "tool", "tool_call_id": i, "content": f"Result {i}"} for i in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


class _Trial:
    def __init__(self, render: Render) -> None:
        self._render = render

    def conventions(self) -> Conventions:
        calls, needs = None, HistoryNeeds()
        writing = [
            each
            for short_ids, null_content, text_arguments in product((False, True), repeat=3)
            if self._shows(each := HistoryNeeds(text_arguments, null_content, short_ids), 1)
        ]
        thought = self._thought_form(writing[0] if writing else needs)
        for each in writing:
            if calls := self._call_form(each, thought):
                needs = each
                break
        if writing:
            needs = needs if calls else writing[0]
            needs = replace(needs, one_call_a_turn=not self._shows(needs, 2))
            needs = replace(
                needs, text_apart=not self._shows(needs, 1, content=_ANSWER, **_REASONING)
            )
        bare = [{"type": "function", "function": {"name": "sample_tool"}}]
        system = [{"role": "system", "content": _ANSWER}, _USER]
        return Conventions(
            Dialect(thought, calls),
            replace(needs, whole_tools=bool(self._text([_USER]) and not self._text([_USER], bare))),
            writes_calls=bool(writing),
            shows_tools="sample_tool" in self._text([_USER]),
            has_system=_ANSWER in self._text(system, None),
        )

    def _text(self, turns: list[Turn], tools: Any = _TOOLS, **variables: Any) -> str:
        """Empty if the template refuses. The samples are copied, since it may change them."""
        asks = turns[-1]["role"] != "assistant"
        context = {"messages": turns, "tools": tools, "add_generation_prompt": asks, **variables}
        try:
            return self._render(json.loads(json.dumps(context)))
        except HloserveError:
            return ""

    def _turn(self, turns: list[Turn], tools: Any = _TOOLS, **variables: Any) -> str:
        """What follows the question."""
        return self._text([_USER, *turns], tools, **variables).partition(_QUESTION)[2]

    def _shows(self, needs: HistoryNeeds, count: int, **fields: Any) -> bool:
        text = self._turn(needs.adapt(_calling(count, **fields)))
        return all(call.arguments["place"] in text for call in _CALLS[:count])

    def _call_form(self, needs: HistoryNeeds, thought: ThoughtForm | None) -> CallForm | None:
        """The row must account for all that the turn writes before its call."""
        text = self._turn(needs.adapt(_calling(1)[:1]))
        others = self._turn([]), self._turn([{"role": "assistant", "content": _ANSWER}])
        starts = sorted({_shared_length(text, other) for other in others})
        expected = [(_CALLS[0].name, _CALLS[0].arguments)]
        fits = []
        for form, start in product(CALL_FORMS.values(), starts):
            reply, thinking = text[start:], Thinking.after(text[:start], thought)
            dialect = Dialect(thought, form)
            parsed = parse_reply([reply], dialect, _USE, thinking, is_cut=True)
            is_read = [(c.name, json.loads(c.arguments)) for c in parsed.calls] == expected
            if is_read and _only_follows(parsed.text.strip(), reply, dialect):
                fits.append(((form.write(_CALLS[:1]) not in reply, len(parsed.text)), form))
        return min(fits, key=lambda fit: fit[0])[1] if fits else None

    def _thought_form(self, needs: HistoryNeeds) -> ThoughtForm | None:
        """Many templates drop a past thought, so weaker evidence counts when there is no better."""
        forms = THOUGHT_FORMS.values()
        written = [text for text in self._thoughts(needs) if _THOUGHT in text]
        prompts = [
            self._text([_USER], None, **dict.fromkeys(_THINKING, is_on)) for is_on in (True, False)
        ]
        # A prompt that explains the tags names them. The row that says most is the best.
        explained = [
            form
            for form in forms
            if all(tag in prompts[0] for tag in (form.closing, *(form.marks or [form.opening])))
        ]
        candidates = (
            (form for form in forms for text in written if _reads_thought(text, form)),
            sorted(explained, key=lambda form: -len(form.marks)),
            (form for form in forms if any(_ends_in_tag(prompt, form) for prompt in prompts)),
            filter(self._drops_past_thought, forms),
        )
        return next((form for group in candidates for form in group), None)

    def _thoughts(self, needs: HistoryNeeds) -> Iterator[str]:
        """A thought, in each place where templates look for one."""
        answer = {"role": "assistant", "content": _ANSWER}
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        blocks = [{"type": "thoughts", "text": _THOUGHT}, {"type": "response", "text": _ANSWER}]
        for fields in (_REASONING, {"content": parts}, {"content": {"blocks": blocks}}):
            yield self._turn([answer | fields], None, **_THINKING)
        yield self._turn(needs.adapt(_calling(1, **_REASONING)), **_THINKING)

    def _drops_past_thought(self, form: ThoughtForm) -> bool:
        content = f"{form.opening}{_THOUGHT}{form.closing}{_ANSWER}"
        turns = [{"role": "assistant", "content": each} for each in (content, "More.")]
        text = self._turn([turns[0], _USER, turns[1]], None)
        return _ANSWER in text and _THOUGHT not in text


def _shared_length(text: str, other: str) -> int:
    """Of the start that both have. It never ends inside a tag or a word."""
    pairs = zip(_ATOM.findall(text), _ATOM.findall(other), strict=False)
    return sum(len(atom) for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _only_follows(unread: str, reply: str, dialect: Dialect) -> bool:
    """Whether the unread text all comes after the call, where the turn ends."""
    after = reply.rpartition(_CALLS[0].arguments["place"])[2]
    for mark in dialect.marks(_USE.schemas):
        after = after.replace(mark, "")
    return unread in after


def _reads_thought(text: str, form: ThoughtForm) -> bool:
    before, _, after = text.partition(_THOUGHT)
    is_closed = after.lstrip().startswith(form.closing)
    return is_closed and Thinking.after(before, form) is Thinking.OPEN


def _ends_in_tag(prompt: str, form: ThoughtForm) -> bool:
    tags = (form.opening,) if form.closing in form.marks else (form.opening, form.closing)
    return prompt.rstrip().endswith(tags)
