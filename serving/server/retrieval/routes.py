"""Answers a request for embeddings or scores, and stops it when its client goes away."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.guards import json_reply
from hloserve.serving.server.retrieval.schemas import REQUESTS, RetrievalRequest
from hloserve.serving.server.service import Service

# A short body is tokenised, and a few values are written, in less time than a thread would cost.
_SHORT_BODY_BYTES, _FEW_VALUES = 512, 4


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
    start = partial(body.start, service.llm)
    is_short = len(await request.body()) <= _SHORT_BODY_BYTES
    pending = start(Preparation()) if is_short else await service.prepare(start, request)
    request.state.record.prompt_tokens = pending.num_tokens
    await asyncio.wrap_future(pending.future)

    def write() -> bytes:
        return to_json(body.reply(pending, model))

    return write() if len(pending.token_ids) <= _FEW_VALUES else await run_in_threadpool(write)
