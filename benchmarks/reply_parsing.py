"""Times the reply parser on one argument of 100 kB and of 1 MB, streamed four characters a piece.

python -m benchmarks.reply_parsing
"""

import json
import time

from hloserve.serving.dialects.forms import Call, Dialect
from hloserve.serving.dialects.reply_parser import ToolUse, parse_reply
from hloserve.serving.dialects.table import CALL_FORMS, THOUGHT_FORMS

ROWS = ["hermes", "llama", "deepseek_v31", "qwen_xml", "glm", "python", "gemma", "harmony"]
TOOLS = ToolUse({"write": {"properties": {"text": {"type": "string"}}}})
LINE = 'if a < b: print("</b>", {x})  # 40 char\n'


def seconds(row: str, size: int) -> float:
    dialect = Dialect(THOUGHT_FORMS.get(row, THOUGHT_FORMS["think"]), CALL_FORMS[row])
    arguments = {"text": LINE * (size // len(LINE))}
    text = CALL_FORMS[row].write([Call("write", arguments)])
    start = time.process_time()
    parsed = parse_reply((text[i : i + 4] for i in range(0, len(text), 4)), dialect, TOOLS)
    elapsed = time.process_time() - start
    if [json.loads(call.arguments) for call in parsed.calls] != [arguments]:
        raise SystemExit(f"{row} did not read its call back")
    return elapsed


def main() -> None:
    for row in ROWS:
        small, large = sum(seconds(row, 100_000) for _ in range(5)) / 5, seconds(row, 1_000_000)
        print(f"{row:14}{small:6.2f} s{large:6.2f} s  x{large / small:.1f}")


if __name__ == "__main__":
    main()
