"""Runs a file of requests, one JSON value a line, and writes each result as it finishes."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import pydantic
import pydantic_core

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_BODY_BYTES
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.reply.results import Choice, Logprob
from hloserve.serving.server.bodies import describe_errors
from hloserve.serving.server.openai.schemas import ChatRequest, CompletionRequest

_LINES_PER_ROW = 2  # in flight, so that the engine never waits and memory does not follow the file

logger = logging.getLogger(__name__)


def open_input(path: str) -> TextIO:
    try:
        # A line that is not UTF-8 fails alone, when it is parsed.
        return Path(path).expanduser().open(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise HloserveError(f"cannot read --input {path}: {error.strerror}") from None


def open_output(path: str | None, input_path: str) -> AbstractContextManager[TextIO]:
    if path is None:
        return nullcontext(sys.stdout)
    output = Path(path).expanduser()
    if output.is_file() and output.samefile(Path(input_path).expanduser()):
        raise HloserveError(f"--output and --input are both {path}; choose another output")
    try:
        return output.open("w", encoding="utf-8")
    except OSError as error:
        raise HloserveError(f"cannot write --output {path}: {error.strerror}") from None


class BatchJob:
    """`defaults` are request fields for lines that lack them; `frame` makes a prompt of a text."""

    def __init__(
        self, llm: LLM, defaults: Mapping[str, Any], frame: Callable[[str], Prompt], output: TextIO
    ) -> None:
        self._llm = llm
        self._defaults = defaults
        self._frame = frame
        self._output = output
        self._num_done = self._num_failed = 0

    def run(self, file: TextIO) -> int:
        """Returns the number of lines that failed."""
        asyncio.run(self._run_all(_numbered_lines(file)))
        logger.info("%d requests done, %d failed", self._num_done, self._num_failed)
        return self._num_failed

    async def _run_all(self, lines: Iterator[tuple[int, str]]) -> None:
        reading = asyncio.Lock()

        async def work() -> None:
            while True:
                async with reading:  # in a thread, since the input may be a slow pipe
                    line = await asyncio.to_thread(next, lines, None)
                if line is None:
                    return
                print(json.dumps(await self._answer(*line)), file=self._output, flush=True)

        rows = self._llm.session.config.max_num_seqs
        await asyncio.gather(*(work() for _ in range(_LINES_PER_ROW * rows)))

    async def _answer(self, number: int, line: str) -> dict[str, Any]:
        record: dict[str, Any] = {"line": number}
        try:
            fields = _parse(line)
            record |= {name: fields[name] for name in ("id", "custom_id") if name in fields}
            record |= await self._generate(fields.get("body", fields))
            self._num_done += 1
        except HloserveError as error:
            logger.error("line %d: %s", number, error)
            record["error"] = str(error)
            self._num_failed += 1
        return record

    async def _generate(self, fields: Any) -> dict[str, Any]:
        if not isinstance(fields, dict) or ("messages" in fields) == ("prompt" in fields):
            raise HloserveError('a request needs either "prompt" or "messages"')
        kind = ChatRequest if "messages" in fields else CompletionRequest
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            body = kind.model_validate({**self._defaults, **given})
        except pydantic.ValidationError as error:
            raise HloserveError(describe_errors(error.errors())[0]) from None
        prompt, *others = body.prompts()
        if others or body.echo or body.add_special_tokens is not None:
            raise HloserveError("a line takes one prompt, without echo or add_special_tokens")
        if isinstance(prompt, str) and prompt:
            prompt = self._frame(prompt)
        params = body.sampling_params()
        (result,) = await self._llm.generate_async([prompt], params, cache_salt=body.cache_salt)
        record = _choice(result) | {"prompt_tokens": len(result.prompt_token_ids)}
        return record | {"choices": list(map(_choice, result.choices))} if params.n > 1 else record


def _numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. One that is over the limit is cut just past it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n") and len(line) > MAX_BODY_BYTES:
            rest = file.readline(MAX_BODY_BYTES)
        if line.strip():
            yield number, line


def _parse(line: str) -> dict[str, Any]:
    if len(line) > MAX_BODY_BYTES:
        raise HloserveError(f"the line is over {MAX_BODY_BYTES:,} characters")
    try:
        # Files that were joined with `cat` have a byte-order mark where each began.
        value = pydantic_core.from_json(line.lstrip("\ufeff").strip().encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        raise HloserveError("the line is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        reason = str(error).replace("line 1 column", "column")
        raise HloserveError(f"not valid JSON ({reason}); write one object a line") from None
    return (
        value if isinstance(value, dict) else {"prompt": value if isinstance(value, str) else None}
    )


def _choice(choice: Choice) -> dict[str, Any]:
    optional = {
        "reasoning": choice.reasoning,
        "tool_calls": [asdict(call) for call in choice.tool_calls],
        "logprobs": [_logprob(entry) for entry in choice.logprobs or ()],
        "prompt_logprobs": [entry and _logprob(entry) for entry in choice.prompt_logprobs or ()],
    }
    record = {"text": choice.text, "finish_reason": choice.finish_reason}
    return record | {"token_ids": choice.token_ids} | {k: v for k, v in optional.items() if v}


def _logprob(entry: Logprob) -> dict[str, Any]:
    record = {"token_id": entry.token_id, "token": entry.token, "logprob": entry.logprob}
    return record | {"top": list(map(_logprob, entry.top))} if entry.top else record
