"""Checks what is learnt from each chat template in a folder, on samples of its own.

    python -m benchmarks.chat_templates LLAMA_CPP/models/templates --model=CHECKPOINT_FOLDER

The model only lends its tokenizer, which must have a BOS and an EOS. Calls round-trip if a
conversation renders with its calls and results, and they parse back out of the template's text.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from hloserve import Chat, HloserveError
from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reply_parser import parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.prompt.chat_template import ChatTemplate
from hloserve.serving.text.tokenizer import Tokenizer

CALLS: list[tuple[str, dict[str, Any]]] = [
    ("write_file", {"lines": 3, "text": 'if a < b:\n    print("é {x}")', "zip": "01234"}),
    ("web-search", {"exact": True, "filter": {"max": 2.5, "sites": ["a.org"]}, "query": "42"}),
]
TYPES = {int: "integer", str: "string", bool: "boolean", dict: "object"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it",
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": TYPES[type(value)], "description": "One"}
                    for key, value in arguments.items()
                },
            },
        },
    }
    for name, arguments in CALLS
]
USER = {"role": "user", "content": "Please do both."}
HISTORY: list[dict[str, Any]] = [
    {
        "role": "assistant",
        "content": "On it.",
        "reasoning_content": "Two steps.",
        "tool_calls": [
            {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for i, (name, arguments) in enumerate(CALLS)
        ],
    },
    *({"role": "tool", "tool_call_id": f"call_{i}", "content": f"Outcome {i}"} for i in (0, 1)),
]
MENTIONS_REASONING = re.compile(
    r"think(?! very)|reasoning_content|thought|reasoning steps", re.IGNORECASE
)


def check_calls(template: ChatTemplate) -> str:
    try:
        first = template.render(Chat([USER], tools=TOOLS))
        later = template.render(Chat([USER, *HISTORY], tools=TOOLS)).text
    except HloserveError as error:
        return "refused" if template.conventions.writes_calls else f"does not render ({error})"
    if not all(name in first.text and f"Outcome {i}" in later for i, (name, _) in enumerate(CALLS)):
        return "WRONG"
    for name, arguments in CALLS:
        call = {"id": "call_0", "function": {"name": name, "arguments": arguments}}
        turn = {"role": "assistant", "tool_calls": [call]}
        text = template.render(Chat([USER, turn], tools=TOOLS, add_generation_prompt=False)).text
        text = text.partition(USER["content"])[2]
        # Some forms count only at the start of a reply, so each place is tried as that start.
        assert first.dialect.calls
        is_anchored = any(form.is_anchored for form in first.dialect.calls.spellings)
        starts = range(len(text) if is_anchored else 1)
        parses = (
            parse_reply([text[i:]], Dialect(None, first.dialect.calls), first.tools) for i in starts
        )
        found = next((parsed.calls for parsed in parses if parsed.calls), ())
        if [(each.name, json.loads(each.arguments)) for each in found] != [(name, arguments)]:
            return "WRONG"
        if later.partition(USER["content"])[2].count(name) < 1:
            return "WRONG"
    return "round-trips" if template.conventions.writes_calls else "round-trips in the plain form"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    args = parser.parse_args()
    tokenizer, counts = Tokenizer(args.model), Counter[str]()
    names = {form: name for name, form in (*CALL_FORMS.items(), *THOUGHT_FORMS.items())}
    for path in sorted(args.templates.glob("*.jinja")):
        source = path.read_text()
        template = ChatTemplate(source, tokenizer)
        dialect, calls = template.conventions.dialect, check_calls(template)
        thought = "MISSED" if MENTIONS_REASONING.search(source) else "none"
        counts.update([f"calls: {calls}", f"reasoning: {'found' if dialect.thought else thought}"])
        rows = f"{names.get(dialect.thought, thought):11}{names.get(dialect.calls, '-'):16}"
        print(f"{path.stem:52}{rows}{calls}")
    for outcome, count in sorted(counts.items()):
        print(f"{count:3} {outcome}")


if __name__ == "__main__":
    main()
