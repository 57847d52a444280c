"""Scores the reply parser on canitoolcall's fixtures, with its own checks.

    pip install canitoolcall==0.1.1 && python -m benchmarks.tool_call_fixtures

The fixtures come without templates or vocabularies. So each model's rows are named here, and
replies are streamed as text: whole, by character, and in seeded pieces.
"""

from collections import Counter
from typing import Any

from canitoolcall.checks import case_status, run_checks
from canitoolcall.chunking import ChunkStrategy, split
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult

from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS
from hloserve.serving.prompt.tools import plan_tool_use

# By how the name of the fixtures' variant starts; the first that fits.
ROWS = {
    "llama3": ("", "llama"),
    "llama4": ("", "python"),
    "gemma4": ("gemma", "gemma"),
    "qwen3.": ("think", "qwen_xml"),
    "qwen3-coder": ("", "qwen_xml"),
    "qwen3-": ("think", "hermes"),
    "glm45": ("think", "glm"),
    "glm": ("think", "glm_compact"),
    "v3": ("", "mistral_list"),
    "v11-think-text": ("think", "mistral"),
    "v1": ("mistral", "mistral"),
    "devstral": ("", "mistral"),
    "kimi-k2": ("think", "kimi_k2"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "gpt-oss": ("harmony", "harmony"),
    **{f"deepseek-{v}": ("think", f"deepseek_{v}") for v in ("v41", "v4", "v32", "v31", "v3")},
}
STRATEGIES = ["one", "token", *(f"rand:{seed}:8" for seed in range(1, 6))]


def observe(fixture: Any, family: Any) -> Observation:
    model = next(each for each in family.reference_models if each.repo == fixture.models[0])
    thought, calls = next(rows for start, rows in ROWS.items() if model.variant.startswith(start))
    dialect = Dialect(THOUGHT_FORMS.get(thought), CALL_FORMS[calls])
    prompt = fixture.generation_prompt or model.default_generation_prompt
    thinking, tools = Thinking.after(prompt, dialect.thought), plan_tool_use(fixture.tools)

    def parse(pieces: list[str]) -> ParseResult:
        parsed = parse_reply(pieces, dialect, tools, thinking, "truncated" in fixture.tags)
        found = tuple(ParsedToolCall(call.name, call.arguments) for call in parsed.calls)
        return ParseResult(parsed.text, parsed.reasoning, found)

    streams = {
        name: parse(list(map("".join, split(fixture.raw_output, ChunkStrategy.parse(name)))))
        for name in STRATEGIES
    }
    return Observation(parse([fixture.raw_output]), streams)


def main() -> None:
    families, counts = load_families(), Counter[str]()
    for fixture in load_fixtures():
        family = families[fixture.family]
        rows = run_checks(fixture, family, observe(fixture, family))
        counts[status := case_status(rows).value] += 1
        if status != "pass":
            print(status, fixture.id, next(row.detail for row in rows if row.status == status))
    print(f"of {counts.total()}:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))


if __name__ == "__main__":
    main()
