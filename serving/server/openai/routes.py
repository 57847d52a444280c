"""OpenAI's routes, and the tokenizer's, which take the same messages."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from fastapi import FastAPI, Request
from pydantic_core import to_json
from starlette.responses import Response

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_TOKENIZE_TOKENS
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.bodies import ModelBody, Object
from hloserve.serving.server.guards import while_connected
from hloserve.serving.server.openai.formats import ChatFormat, CompletionFormat
from hloserve.serving.server.openai.generation import Generation
from hloserve.serving.server.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from hloserve.serving.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    _add_model_routes(app, service)
    _add_tokenizer_routes(app, service)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    card = {"object": "model", "created": int(time.time()), "owned_by": "hloserve"}
    card["max_model_len"] = service.llm.jobs.max_model_len

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request, body: ChatRequest) -> Response:
        return Generation(service, request, body, ChatFormat)

    @app.post("/v1/completions")
    async def completions(request: Request, body: CompletionRequest) -> Response:
        return Generation(service, request, body, CompletionFormat)

    @app.get("/v1/models")
    async def models() -> Object:
        return {"object": "list", "data": [{"id": name, **card} for name in service.model_names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Object:
        return {"id": service.check_model(ModelBody(model=name)), **card}


def _add_tokenizer_routes(app: FastAPI, service: Service) -> None:
    llm = service.llm
    limit = max(llm.jobs.max_model_len, MAX_TOKENIZE_TOKENS)

    @app.post("/tokenize")
    async def tokenize(request: Request, body: TokenizeRequest) -> Response:
        return await answer(request, partial(encode, body))

    @app.post("/detokenize")
    async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
        return await answer(request, lambda _: decode(body))

    async def answer(request: Request, work: Callable[[Preparation], Object]) -> Response:
        preparing = service.prepare(lambda preparation: to_json(work(preparation)), request)
        reply = await while_connected(request.receive, preparing)
        return Response(reply, media_type="application/json")

    def encode(body: TokenizeRequest, preparation: Preparation) -> Object:
        service.check_model(body)
        if (body.prompt is None) != bool(body.messages):
            raise HloserveError("give either prompt or messages")
        prompt = body.chat() if body.prompt is None else body.prompt
        adds = body.add_special_tokens
        tokens = llm.jobs.encode(prompt, limit, adds, preparation)[0] if prompt else []
        check_tokens("prompt", tokens)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.jobs.max_model_len}
        if body.return_token_strs:
            reply["token_strs"] = list(map(llm.tokenizer.token_text, tokens))
        return reply

    def decode(body: DetokenizeRequest) -> Object:
        service.check_model(body)
        check_tokens("tokens", body.tokens)
        return {"prompt": llm.tokenizer.decode(body.tokens)}

    def check_tokens(name: str, tokens: Sequence[int]) -> None:
        vocab_size = llm.session.config.vocab_size
        if len(tokens) > limit:
            raise HloserveError(f"{name} has {len(tokens):,} tokens; the limit here is {limit:,}")
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise HloserveError(f"{name} has an id that is not from 0 to {vocab_size - 1:,}")
