"""Answers one generation request, and stops it when its client goes away."""

import asyncio
from collections.abc import Callable, Sequence

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hloserve.runtime.requests.outputs import Output
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice
from hloserve.serving.reply.stream import Stream
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import failure_of
from hloserve.serving.server.generation.jobs import build_jobs, is_prefill_leg, transfer_params
from hloserve.serving.server.generation.schemas import GenerationRequest
from hloserve.serving.server.generation.writer import Writer, check_not_aborted
from hloserve.serving.server.guards import while_connected
from hloserve.serving.server.request_log import Record
from hloserve.serving.server.service import Service

KEEP_ALIVE_S = 10.0
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Answer(Response):
    """Does its work while it is being sent, so that one scope holds the request's resources."""

    def __init__[B: GenerationRequest](
        self,
        service: Service,
        request: Request,
        body: B,
        make_writer: Callable[[B, Sequence[Job], str], Writer],
    ) -> None:
        super().__init__()
        service.check_alive()
        service.llm.check_generates()
        model = service.check_model(body)
        self._lora = model if model in service.llm.lora_names else None
        self._service = service
        self._request = request
        self._record: Record = request.state.record
        self._body = body
        self._make_writer = lambda jobs: make_writer(body, jobs, model)
        self._params = body.sampling_params()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admission.hold(self._body.num_prompts() * self._params.n):
            response = await while_connected(receive, self._generate(send))
        if response:
            await response(scope, receive, send)

    async def _generate(self, send: Send) -> Response | None:
        """Returns a whole response, or sends events and returns `None`."""
        stream, writer = await self._service.prepare(self._start, self._request)
        with stream:
            if self._body.stream:
                await self._send_events(stream, writer, send)
                return None
            choices = [choice async for choice in stream]
            return await run_in_threadpool(self._whole, writer, choices)

    def _start(self, preparation: Preparation) -> tuple[Stream, Writer]:
        llm, measure = self._service.llm, self._service.metrics.observer()
        defaults = self._service.defaults
        jobs = build_jobs(llm.jobs, self._body, self._params, preparation, self._lora, defaults)
        writer = self._make_writer(jobs)

        def observe(prompt_index: int, output: Output) -> None:
            for observer in (measure, self._record.observe, writer.observe):
                observer(prompt_index, output)

        whole = not self._body.stream
        stream = llm.submit(jobs, whole=whole, observer=observe, preparation=preparation)
        self._record.prompt_tokens = sum(len(job.request.prompt_token_ids) for job in jobs)
        return stream, writer

    def _whole(self, writer: Writer, choices: list[Choice]) -> Response:
        for choice in choices:
            check_not_aborted(choice)
        reply = writer.whole(choices)
        if is_prefill_leg(self._body):
            reply["kv_transfer_params"] = transfer_params(choices)
        return Response(to_json(reply), media_type="application/json")

    async def _send_events(self, stream: Stream, writer: Writer, send: Send) -> None:
        is_silent = True

        async def send_some(events: bytes) -> None:
            nonlocal is_silent
            if events:
                is_silent = False
                await send({"type": "http.response.body", "body": events, "more_body": True})

        async def keep_alive() -> None:
            """A long prompt is read in silence, and a call is held back until it is whole."""
            nonlocal is_silent
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                await send_some(writer.keep_alive() if is_silent else b"")
                is_silent = True

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            await send_some(writer.opening())
            async for piece in stream.paced(self._service.pause_s):
                await send_some(writer.events(piece))
            ending = writer.ending()
        except Exception as error:
            failure = failure_of(error)
            self._record.status, ending = failure.status, writer.failure(failure)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": ending})


async def count_tokens(
    service: Service, request: Request, body: GenerationRequest, **beside: str
) -> Response:
    """Answers with the length of the prompt that `Answer` would run."""

    def count(preparation: Preparation) -> Object:
        (prompt,) = body.prompts()
        return {**beside, "input_tokens": len(service.tokenize(prompt, body, preparation))}

    return await service.answer(count, request)
