"""Runs a file of requests, one JSON value a line, and writes each result as it finishes."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from hloserve.cli.batch.columns import (
    TextRequest,
    has_url,
    own_columns,
    read_request,
    read_retrieval,
)
from hloserve.cli.batch.endpoints import Endpoint, endpoint_of
from hloserve.cli.batch.lines import Line
from hloserve.cli.batch.output import Output
from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_PROMPTS
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.reply.results import Choice, Logprob, Result
from hloserve.serving.reply.stream import Stream
from hloserve.serving.server.errors import CodedError, failure_of, openai_shape
from hloserve.serving.server.generation.jobs import build_jobs
from hloserve.serving.server.generation.schemas import GenerationRequest
from hloserve.serving.server.generation.writer import Writer
from hloserve.serving.server.request_log import new_id
from hloserve.serving.server.retrieval.schemas import RetrievalRequest

_LINES_PER_ROW = 2  # in flight, so that the engine never waits and memory does not follow the file
# All that a result may have, so that a column of the input has one name on every line.
_RESULT_KEYS = frozenset(
    {"line", "request_hash", "error", "text", "finish_reason", "token_ids", "prompt_tokens"}
    | {"choices", "reasoning", "tool_calls", "logprobs", "prompt_logprobs", "response"}
)

logger = logging.getLogger(__name__)


class BatchJob:
    """`defaults` are request fields for lines that lack them; `frame` makes a prompt of a text."""

    def __init__(
        self,
        llm: LLM,
        model: str,
        defaults: Mapping[str, Any],
        frame: Callable[[str], Prompt],
        output: Output,
    ) -> None:
        if defaults:
            llm.check_generates()
        self._llm = llm
        self._reserved = _RESULT_KEYS if llm.generates else _RESULT_KEYS - {"text"} | {"embedding"}
        self._model = model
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

        rows = self._llm.config.max_num_seqs
        await asyncio.gather(*(work() for _ in range(_LINES_PER_ROW * rows)))

    async def _answer(self, line: Line) -> dict[str, Any]:
        record: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        try:
            fields = line.parse()
            record |= own_columns(fields, self._reserved)
            if retrieval := read_retrieval(fields, self._llm):
                record |= await self._retrieve(retrieval, has_url(fields))
            elif has_url(fields):
                record |= await self._post(self._request(fields), endpoint_of(fields))
            else:
                record |= await self._generate(self._request(fields))
            self._num_done += 1
        except (HloserveError, HTTPException) as error:
            failure = failure_of(error)
            record["error"] = str(error) if isinstance(error, HloserveError) else failure.message
            logger.error("line %d: %s", line.number, record["error"])
            record |= _response(failure.status, openai_shape(failure)) if has_url(fields) else {}
            self._num_failed += 1
        return record

    def _request(self, fields: Mapping[str, Any]) -> GenerationRequest:
        """With no adapters, `model` is only a label, so a file written for another server runs."""
        adapters = self._llm.lora_names
        body = read_request(fields, self._defaults, bool(adapters))
        if adapters and body.model and body.model not in (known := (*adapters, self._model)):
            message = f"model {body.model!r:.200} is not loaded; use one of {', '.join(known)}"
            raise CodedError(404, "model_not_found", message)
        return body

    def _lora(self, body: GenerationRequest) -> str | None:
        return body.model if body.model in self._llm.lora_names else None

    async def _retrieve(self, body: RetrievalRequest, is_posted: bool) -> dict[str, Any]:
        pending = await self._llm.lanes.run(partial(body.start, self._llm))
        await asyncio.wrap_future(pending.future)
        reply = body.reply(pending, body.model or self._model)
        if is_posted:
            return _response(200, reply)
        return {"embedding": reply["data"][0]["embedding"], "prompt_tokens": pending.num_tokens}

    async def _generate(self, body: GenerationRequest) -> dict[str, Any]:
        prompt, params = only_prompt(body, self._frame), body.sampling_params()
        results = await self._llm.generate_async(
            [prompt],
            params,
            cache_salt=body.cache_salt,
            priority=body.priority,
            lora=self._lora(body),
        )
        return _record(results)

    async def _post(self, body: GenerationRequest, endpoint: Endpoint) -> dict[str, Any]:
        params = body.sampling_params()
        if body.num_prompts() * params.n > MAX_PROMPTS:
            raise HloserveError(f"the line asks for over {MAX_PROMPTS:,} choices; split it")

        def start(preparation: Preparation) -> tuple[Stream, Writer]:
            jobs = build_jobs(self._llm.jobs, body, params, preparation, self._lora(body))
            writer = endpoint.make_writer(body, jobs, body.model or self._model)
            return self._llm.submit(jobs, whole=True, observer=writer.observe), writer

        stream, writer = await self._llm.lanes.run(start)
        choices = [choice async for choice in stream]
        reply = to_jsonable_python(writer.whole(choices))
        return _record(stream.results(choices)) | _response(200, reply)


def only_prompt(body: GenerationRequest, frame: Callable[[str], Prompt]) -> Prompt:
    prompt, *others = body.prompts()
    if others or getattr(body, "echo", False) or body.add_special_tokens is not None:
        raise HloserveError("a line takes one prompt, without echo or add_special_tokens")
    is_text = isinstance(body, TextRequest) and prompt
    return frame(prompt) if is_text and isinstance(prompt, str) else prompt


def _record(results: Sequence[Result]) -> dict[str, Any]:
    choices = [_choice(choice) for result in results for choice in result.choices]
    record = choices[0] | {"prompt_tokens": sum(len(r.prompt_token_ids) for r in results)}
    return record | {"choices": choices} if len(choices) > 1 else record


def _response(status: int, body: Any) -> dict[str, Any]:
    return {"response": {"status_code": status, "request_id": new_id(), "body": body}}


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
