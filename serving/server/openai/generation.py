"""Answers one generation request, and stops it when its client goes away."""

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.reply.results import Choice
from hloserve.serving.reply.stream import Stream
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import error_response
from hloserve.serving.server.guards import while_connected
from hloserve.serving.server.openai.formats import Format
from hloserve.serving.server.openai.jobs import build_jobs, is_prefill_leg, transfer_params
from hloserve.serving.server.openai.schemas import GenerationRequest
from hloserve.serving.server.service import Service

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Generation(Response):
    """Does its work while it is being sent, so that one scope holds the request's resources."""

    def __init__(
        self, service: Service, request: Request, body: GenerationRequest, kind: type[Format]
    ) -> None:
        super().__init__()
        service.check_alive()
        self._service = service
        self._request = request
        self._body = body
        self._kind = kind
        self._model = service.check_model(body)
        self._params = body.sampling_params()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admission.hold(len(self._body.prompts()) * self._params.n):
                response = await while_connected(receive, self._generate(send))
        except Exception as error:
            response = error_response(error)
        if response:
            await response(scope, receive, send)

    async def _generate(self, send: Send) -> Response | None:
        """Returns a whole response, or sends events and returns `None`."""
        with await self._service.prepare(self._start, self._request) as stream:
            form = self._kind(self._body, stream.jobs, self._model)
            if self._body.stream:
                await self._send_events(stream, form, send)
                return None
            choices = [choice async for choice in stream]
            return await run_in_threadpool(self._whole, form, choices)

    def _start(self, preparation: Preparation) -> Stream:
        llm, observer = self._service.llm, self._service.metrics.observer()
        jobs = build_jobs(llm.jobs, self._body, self._params, preparation)
        return llm.submit(
            jobs, whole=not self._body.stream, observer=observer, preparation=preparation
        )

    def _whole(self, form: Format, choices: list[Choice]) -> Response:
        if any(choice.finish_reason == "abort" for choice in choices):
            raise HTTPException(503, "the server is shutting down; send the request again")
        reply = form.whole(choices)
        if is_prefill_leg(self._body):
            reply["kv_transfer_params"] = transfer_params(choices)
        return Response(to_json(reply), media_type="application/json")

    async def _send_events(self, stream: Stream, form: Format, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        ending = b""
        try:
            async for piece in stream.paced(self._service.pause_s):
                if chunk := form.chunk(piece):
                    event = _event(chunk)
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            if self._body.stream_options.include_usage:
                ending = _event(form.usage_chunk())
        except Exception as error:  # the status has gone out, so the error is an event
            ending = b"data: %b\n\n" % bytes(error_response(error).body)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def _event(chunk: Object) -> bytes:
    # ASCII, since some clients also split lines at U+2028 and U+0085.
    return b"data: %b\n\n" % to_json(chunk, ensure_ascii=True)
