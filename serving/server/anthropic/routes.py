"""The routes of Anthropic's Messages."""

from fastapi import FastAPI, Request
from starlette.responses import Response

from hloserve.serving.server.anthropic.formats import MessageWriter, error_shape
from hloserve.serving.server.anthropic.schemas import MessagesRequest
from hloserve.serving.server.generation.answer import Answer, count_tokens
from hloserve.serving.server.service import Service

ERROR_SHAPES = {"/v1/messages": error_shape}


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages")
    async def messages(request: Request, body: MessagesRequest) -> Response:
        return Answer(service, request, body, MessageWriter)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(request: Request, body: MessagesRequest) -> Response:
        return await count_tokens(service, request, body)
