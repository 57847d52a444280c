"""Compiles a grammar in a process of its own, before the server dares to.

llguidance bounds most of its work, but a long chain of rules overflows its stack, and some short
patterns take minutes. Neither can be caught or stopped in a thread. This file is also that
process's script, so it imports nothing from hloserve.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import llguidance

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # an eighth of a usual thread's, so what passes here has room to spare


def try_grammar(grammar: str, on_abandon: Callable[[Callable[[], None]], None]) -> str:
    """Returns the grammar with any GBNF turned into Lark, or raises `ValueError` saying why.

    `on_abandon` is given the call that ends the trial.
    """
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as trial:
        on_abandon(trial.kill)
        output, errors = trial.communicate(grammar)
    if trial.returncode < 0:
        raise ValueError(f"it nests too deep, or takes over {MAX_CPU_S} s to compile; simplify it")
    if trial.returncode:
        raise RuntimeError(f"the trial of a grammar failed: {errors}")
    outcome = json.loads(output)
    if "error" in outcome:
        raise ValueError(outcome["error"])
    return output


def first_line(error: str) -> str:
    return error.strip().partition("\n")[0][:300]


class _Bytes:
    """A vocabulary that costs nothing to build."""

    tokens: ClassVar = [*(bytes([byte]) for byte in range(256)), b"<eos>"]
    eos_token_id, bos_token_id = 256, None

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


def _compile(text: str) -> str:
    grammar = json.loads(text)
    for part in grammar["grammars"]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = llguidance.grammar_from("grammar", part["lark_grammar"])
            except ValueError as error:
                return json.dumps(
                    {"error": f"it is neither Lark nor GBNF: {first_line(str(error))}"}
                )
    text = json.dumps(grammar)
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()), slices=[])
    matcher = llguidance.LLMatcher(tokenizer, text, log_level=0)
    matcher.compute_bitmask()
    return json.dumps({"error": first_line(matcher.get_error())}) if matcher.is_error() else text


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    print(ThreadPoolExecutor(1).submit(_compile, sys.stdin.read()).result())
