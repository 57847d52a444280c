"""The routes of OpenAI's Responses."""

from fastapi import FastAPI, Request
from starlette.responses import Response

from hloserve.common.errors import HloserveError
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.answer import Answer, count_tokens
from hloserve.serving.server.responses.formats import ResponseWriter
from hloserve.serving.server.responses.schemas import ResponsesRequest
from hloserve.serving.server.responses.store import Store
from hloserve.serving.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    store = Store()

    @app.post("/v1/responses")
    async def responses(request: Request, body: ResponsesRequest) -> Response:
        return Answer(service, request, body.with_store(store), ResponseWriter)

    @app.post("/v1/responses/input_tokens")
    async def count_input_tokens(request: Request, body: ResponsesRequest) -> Response:
        body = body.with_store(store)
        return await count_tokens(service, request, body, object="response.input_tokens")

    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise HloserveError("a stored response cannot be streamed; leave stream out")
        return Response(store.response(response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Object:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}
