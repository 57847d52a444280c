"""Answers a request for embeddings or scores, and stops it when its client goes away."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from hloserve.serving.server.guards import json_reply
from hloserve.serving.server.retrieval.schemas import REQUESTS, RetrievalRequest
from hloserve.serving.server.service import Service

_FEW = 4  # values, whose reply takes less time than a thread takes to wake


def add_routes(app: FastAPI, service: Service) -> None:
    for path, kind in REQUESTS.items():
        _add_route(app, service, path, kind)


def _add_route(app: FastAPI, service: Service, path: str, kind: type[RetrievalRequest]) -> None:
    async def retrieve(request: Request, body: RetrievalRequest) -> Response:
        service.check_alive()
        with service.admission.hold(1):
            return await json_reply(request, _answer(service, request, body))

    retrieve.__annotations__["body"] = kind  # which FastAPI reads
    app.post(path)(retrieve)


async def _answer(service: Service, request: Request, body: RetrievalRequest) -> bytes:
    model = service.check_model(body)
    pending = await service.prepare(partial(body.start, service.llm), request)
    request.state.record.prompt_tokens = pending.num_tokens
    await asyncio.wrap_future(pending.future)

    def write() -> bytes:
        return to_json(body.reply(pending, model))

    return write() if len(pending.token_ids) <= _FEW else await run_in_threadpool(write)
