"""Runs a file of requests, one JSON value a line, and writes each result as it finishes."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from hloserve.cli.batch.columns import own_columns, read_request
from hloserve.cli.batch.lines import Line
from hloserve.cli.batch.output import Output
from hloserve.common.errors import HloserveError
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.reply.results import Choice, Logprob
from hloserve.serving.server.openai.schemas import ChoicesRequest

_LINES_PER_ROW = 2  # in flight, so that the engine never waits and memory does not follow the file
# All that a result may have, so that a column of the input has one name on every line.
_RESULT_KEYS = frozenset(
    {"line", "request_hash", "error", "text", "finish_reason", "token_ids", "prompt_tokens"}
    | {"choices", "reasoning", "tool_calls", "logprobs", "prompt_logprobs"}
)

logger = logging.getLogger(__name__)


class BatchJob:
    """`defaults` are request fields for lines that lack them; `frame` makes a prompt of a text."""

    def __init__(
        self, llm: LLM, defaults: Mapping[str, Any], frame: Callable[[str], Prompt], output: Output
    ) -> None:
        self._llm = llm
        self._defaults = defaults
        self._frame = frame
        self._output = output
        self._num_done = self._num_failed = 0

    def run(self, lines: Iterator[Line]) -> int:
        """Returns the number of lines that failed."""
        asyncio.run(self._run_all(lines))
        logger.info("%d requests done, %d failed", self._num_done, self._num_failed)
        return self._num_failed

    async def _run_all(self, lines: Iterator[Line]) -> None:
        reading = asyncio.Lock()

        async def work() -> None:
            while True:
                async with reading:  # in a thread, since the input may be a slow pipe
                    line = await asyncio.to_thread(next, lines, None)
                if line is None:
                    return
                self._output.write(line, await self._answer(line))

        rows = self._llm.session.config.max_num_seqs
        await asyncio.gather(*(work() for _ in range(_LINES_PER_ROW * rows)))

    async def _answer(self, line: Line) -> dict[str, Any]:
        record: dict[str, Any] = {}
        try:
            fields = line.parse()
            record |= own_columns(fields, _RESULT_KEYS)
            record |= await self._generate(read_request(fields, self._defaults))
            self._num_done += 1
        except HloserveError as error:
            logger.error("line %d: %s", line.number, error)
            record["error"] = str(error)
            self._num_failed += 1
        return record

    async def _generate(self, body: ChoicesRequest) -> dict[str, Any]:
        prompt = only_prompt(body, self._frame)
        params = body.sampling_params()
        (result,) = await self._llm.generate_async(
            [prompt], params, cache_salt=body.cache_salt, priority=body.priority
        )
        record = _choice(result) | {"prompt_tokens": len(result.prompt_token_ids)}
        return record | {"choices": list(map(_choice, result.choices))} if params.n > 1 else record


def only_prompt(body: ChoicesRequest, frame: Callable[[str], Prompt]) -> Prompt:
    prompt, *others = body.prompts()
    if others or body.echo or body.add_special_tokens is not None:
        raise HloserveError("a line takes one prompt, without echo or add_special_tokens")
    return frame(prompt) if isinstance(prompt, str) and prompt else prompt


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
