"""The routes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import hloserve
from hloserve.hlo_tools.errors import HloserveError
from hloserve.serving.limits import MAX_TOKENIZE_TOKENS
from hloserve.serving.llm import LLM
from hloserve.serving.server.errors import error_response
from hloserve.serving.server.formats import ChatFormat, CompletionFormat
from hloserve.serving.server.generation import Generation, Service
from hloserve.serving.server.guards import Admission, GuardedRoute, RequireKey
from hloserve.serving.server.metrics import Metrics
from hloserve.serving.server.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    ModelBody,
    Object,
    TokenizeRequest,
)


@dataclass(frozen=True)
class AppOptions:
    model_names: Sequence[str]
    max_num_queued_reqs: int
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()


def create_app(llm: LLM, options: AppOptions) -> FastAPI:
    app = FastAPI(title="hloserve", version=hloserve.__version__, docs_url=None, redoc_url=None)
    app.router.route_class = GuardedRoute
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    if options.api_key:
        app.add_middleware(RequireKey, api_key=options.api_key)
    if origins := options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    names = options.model_names
    service = Service(
        llm, names, Admission(options.max_num_queued_reqs), Metrics(llm.engine, names[0])
    )
    _add_openai_routes(app, service)
    _add_tokenizer_routes(app, service)
    _add_operations_routes(app, service)
    return app


def _add_openai_routes(app: FastAPI, service: Service) -> None:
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
        return await service.prepare(lambda: encode(body), request)

    @app.post("/detokenize")
    async def detokenize(request: Request, body: DetokenizeRequest) -> Object:
        return await service.prepare(lambda: decode(body), request)

    def encode(body: TokenizeRequest) -> Response:
        service.check_model(body)
        if (body.prompt is None) != bool(body.messages):
            raise HloserveError("give either prompt or messages")
        prompt = body.chat() if body.prompt is None else body.prompt
        tokens = llm.jobs.encode(prompt, limit, body.add_special_tokens)[0] if prompt else []
        check_tokens("prompt", tokens)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.jobs.max_model_len}
        if body.return_token_strs:
            reply["token_strs"] = list(map(llm.tokenizer.token_text, tokens))
        return Response(to_json(reply), media_type="application/json")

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


def _add_operations_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health")
    async def health() -> Response:
        service.check_alive()
        return Response()

    @app.get("/get_load")
    async def get_load() -> Object:
        return {"load": service.admission.load}

    @app.get("/version")
    async def version() -> Object:
        return {"version": hloserve.__version__}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)
