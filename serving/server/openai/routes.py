"""OpenAI's routes, and the tokenizer's, which take the same messages."""

import time
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import Response

from hloserve.common.errors import HloserveError
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.bodies import ModelBody, Object
from hloserve.serving.server.generation.answer import Answer
from hloserve.serving.server.openai.formats import ChatWriter, CompletionWriter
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
    card |= {"input_modalities": ["text", "image"]} if service.llm.jobs.image_layout else {}

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request, body: ChatRequest) -> Response:
        return Answer(service, request, body, ChatWriter)

    @app.post("/v1/completions")
    async def completions(request: Request, body: CompletionRequest) -> Response:
        return Answer(service, request, body, CompletionWriter)

    def card_of(name: str) -> Object:
        is_adapter = name in service.llm.lora_names
        return {"id": name, **card} | ({"parent": service.model_names[0]} if is_adapter else {})

    @app.get("/v1/models")
    async def models() -> Object:
        names = (*service.model_names, *service.llm.lora_names)
        return {"object": "list", "data": list(map(card_of, names))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Object:
        return card_of(service.check_model(ModelBody(model=name)))


def _add_tokenizer_routes(app: FastAPI, service: Service) -> None:
    llm = service.llm

    @app.post("/tokenize")
    async def tokenize(request: Request, body: TokenizeRequest) -> Response:
        return await service.answer(partial(encode, body), request)

    @app.post("/detokenize")
    async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
        return await service.answer(lambda _: decode(body), request)

    def encode(body: TokenizeRequest, preparation: Preparation) -> Object:
        if (body.prompt is None) != bool(body.messages):
            raise HloserveError("give either prompt or messages")
        prompt = body.chat() if body.prompt is None else body.prompt
        tokens = service.tokenize(prompt, body, preparation)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.jobs.max_model_len}
        if body.return_token_strs:
            reply["token_strs"] = list(map(llm.tokenizer.token_text, tokens))
        return reply

    def decode(body: DetokenizeRequest) -> Object:
        service.check_model(body)
        service.check_tokens("tokens", body.tokens)
        return {"prompt": llm.tokenizer.decode(body.tokens)}
