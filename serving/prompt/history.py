"""Puts tools, calls and their results into the form that one chat template can show."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from hloserve.serving.dialects.forms import Call, CallForm
from hloserve.serving.dialects.table import PLAIN_CALLS
from hloserve.serving.prompt.tools import Tool

Turn = dict[str, Any]  # a message from `normalize_messages`

_SHORT_ID_LENGTH = 9
_INSTRUCTIONS = """\
You can call these tools. Each line gives one, with the JSON schema of its arguments:
{tools}

To call a tool, write this and end your turn:
{example}

The result will then be sent to you. If you need no tool, just answer."""
# Without it, a small model answers a result by making the same call again.
_AFTER = "If this result is enough, answer in plain words."
_EXAMPLE = Call("tool_name", {"argument_name": "value"})


@dataclass(frozen=True)
class HistoryNeeds:
    """Where a template takes less than the API does."""

    text_arguments: bool = False
    null_content: bool = False  # beside calls
    short_ids: bool = False
    one_call_a_turn: bool = False
    text_apart: bool = False  # from calls, in a turn of its own
    whole_tools: bool = False  # each with a description and parameters

    def adapt(self, turns: Sequence[Turn]) -> list[Turn]:
        turns = list(_one_call_a_turn(turns)) if self.one_call_a_turn else turns
        adapted = []
        for turn in map(dict, turns):
            if "tool_call_id" in turn:
                turn["tool_call_id"] = self._id(turn["tool_call_id"])
            if "tool_calls" in turn:
                turn["tool_calls"] = [self._call(call) for call in turn["tool_calls"]]
                if self.text_apart and turn["content"]:
                    adapted.append({"role": turn["role"], "content": turn["content"]})
                    turn["content"] = ""
                turn["content"] = turn["content"] or (None if self.null_content else "")
            adapted.append(turn)
        return adapted

    def adapt_tools(self, tools: Sequence[Tool] | None) -> Sequence[Tool] | None:
        if not (tools and self.whole_tools):
            return tools
        return [
            {"type": "function", **tool, "function": _whole(tool["function"])} for tool in tools
        ]

    def _call(self, call: Turn) -> Turn:
        function = call["function"]
        if self.text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": _json(function["arguments"])}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: Any) -> Any:
        text = str(given)
        if not self.short_ids or (len(text) == _SHORT_ID_LENGTH and text.isalnum()):
            return given
        return hashlib.sha256(ascii(text).encode()).hexdigest()[:_SHORT_ID_LENGTH]


def as_plain_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Calls become the assistant's text, and results the user's, so that the roles alternate."""
    plain = []
    for is_users, group in groupby(turns, lambda turn: turn["role"] in ("user", "tool", "ipython")):
        run = list(group)
        if is_users and any(turn["role"] != "user" for turn in run):
            texts = [*map(_result_text, run), *([] if run[-1]["role"] == "user" else [_AFTER])]
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += map(_with_calls_as_text, run)
    return plain


def telling_tools(
    turns: Sequence[Turn], tools: Sequence[Tool], form: CallForm, has_system: bool
) -> list[Turn]:
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listing, example=form.write([_EXAMPLE]))
    first, *rest = turns
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system or first["role"] != "user":
        return [{"role": "system" if has_system else "user", "content": text}, *turns]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _whole(function: Tool) -> Tool:
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _result_text(turn: Turn) -> str:
    text = turn["content"]
    return text if turn["role"] == "user" else f"<tool_response>\n{text}\n</tool_response>"


def _with_calls_as_text(turn: Turn) -> Turn:
    calls = [
        PLAIN_CALLS.call.replace("{call}", _json(call["function"]))
        for call in turn.get("tool_calls", ())
    ]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each call is followed by its own result. One that no id ties to a call goes by its place."""
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        following = (turns[i] for i in range(index, len(turns)))
        results = list(takewhile(lambda each: each["role"] in ("tool", "ipython"), following))
        index += len(results)
        places = {str(call["id"]): place for place, call in enumerate(calls) if call["id"]}
        answers: list[list[Turn]] = [[] for _ in calls]
        for place, result in enumerate(results):
            answered = places.get(result.get("tool_call_id", ""), min(place, len(calls) - 1))
            answers[answered].append(result)
        for place, call in enumerate(calls):
            own = {"role": turn["role"], "content": ""} if place else turn
            yield own | {"tool_calls": [call]}
            yield from answers[place]
