"""Compiles a grammar in a separate process, before the server dares to.

llguidance bounds most of its work, but a long chain of rules overflows its stack, and some short
patterns take minutes. Neither can be caught or stopped in a thread. This file is also that
process's script, so it imports nothing from hloserve.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ClassVar

import llguidance

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # an eighth of a usual thread's, so what passes here has room to spare
_QUICK_S = 1.0  # a longer trial may have left its process large
_MAX_IDLE = 2


class Trials:
    """Starting a process takes far longer than a usual trial, so one serves many. Thread-safe."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        weakref.finalize(self, _end_all, self._idle)

    def run(self, grammar: str, on_abandon: Callable[[Callable[[], object]], None]) -> str:
        """Returns the grammar with any GBNF turned into Lark, or raises `ValueError` saying why.

        `on_abandon` is given the call that ends the trial.
        """
        process, start_s, answer = self._take(), time.monotonic(), ""
        claim = threading.Lock()  # the process goes to the first to want it: to kill, or to reuse
        on_abandon(lambda: process.kill() if claim.acquire(blocking=False) else None)
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                print(grammar, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()).endswith("\n"):
                answer, status = "", process.wait()
        finally:
            is_quick = answer and time.monotonic() - start_s < _QUICK_S
            is_kept = is_quick and len(self._idle) < _MAX_IDLE and claim.acquire(blocking=False)
            self._idle.append(process) if is_kept else _end_all([process])
        if not answer and status < 0:
            raise ValueError(
                f"it nests too deep, or takes over {MAX_CPU_S} s to compile; simplify it"
            )
        if not answer:
            raise RuntimeError(f"the trial of a grammar ended with status {status}")
        if "error" in (outcome := json.loads(answer)):
            raise ValueError(outcome["error"])
        return answer

    def _take(self) -> subprocess.Popen[str]:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:  # Ctrl-C reaches it too
                _end_all([process])
            return process
        command, pipe = [sys.executable, "-P", __file__, str(MAX_CPU_S)], subprocess.PIPE
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )


def _end_all(processes: Iterable[subprocess.Popen[str]]) -> None:
    for process in processes:
        with suppress(BrokenPipeError), process:  # which closes its pipes, and waits for it
            process.kill()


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
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the timer's signal ends the process
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
            print(thread.submit(_compile, line).result(), flush=True)
