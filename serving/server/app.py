"""The application: its guards, each protocol's routes, and those for operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import hloserve
from hloserve.serving.llm import LLM
from hloserve.serving.server.anthropic import routes as anthropic
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.defaults import NO_DEFAULTS, Defaults
from hloserve.serving.server.errors import AnswerFailures
from hloserve.serving.server.guards import Admission, GuardedRoute, RequireKey
from hloserve.serving.server.metrics import Metrics
from hloserve.serving.server.openai import routes as openai
from hloserve.serving.server.page import routes as page
from hloserve.serving.server.request_log import ID_HEADERS, RequestLog
from hloserve.serving.server.responses import routes as responses
from hloserve.serving.server.retrieval import routes as retrieval
from hloserve.serving.server.service import Service

_OPEN_PATHS = ("/health", "/get_load")  # routers call these without a key
_POLLED_PATHS = ("/health", "/get_load", "/metrics", *page.POLLED_PATHS)


@dataclass(frozen=True)
class AppOptions:
    model_names: Sequence[str]
    max_num_queued_reqs: int
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    defaults: Defaults = NO_DEFAULTS
    inspect: Callable[[], Object] = dict  # makes the report of `hloserve inspect`, for the page


def create_app(llm: LLM, options: AppOptions) -> FastAPI:
    app = FastAPI(title="hloserve", version=hloserve.__version__, docs_url=None, redoc_url=None)
    app.router.route_class = GuardedRoute
    names = options.model_names
    admission, metrics = Admission(options.max_num_queued_reqs), Metrics(llm.runner, names[0])
    service = Service(llm, names, admission, metrics, options.defaults)
    for protocol in (openai, responses, anthropic, retrieval):
        protocol.add_routes(app, service)
    _add_operations_routes(app, service)
    page.add_routes(app, service, options.inspect)
    _list_paths_when_not_found(app)
    _add_guards(app, options, metrics)
    return app


def _add_guards(app: FastAPI, options: AppOptions, metrics: Metrics) -> None:
    """From the innermost to the outermost."""

    async def pass_on(request: Request, error: Exception) -> NoReturn:
        raise error

    for kind in (HTTPException, RequestValidationError):  # FastAPI would answer in its own shape
        app.add_exception_handler(kind, pass_on)
    if options.api_key:
        app.add_middleware(RequireKey, options.api_key, (*_OPEN_PATHS, *page.FILES))
    app.add_middleware(AnswerFailures, anthropic.ERROR_SHAPES)
    if origins := options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=ID_HEADERS,
        )
    app.add_middleware(RequestLog, metrics.count_request, _POLLED_PATHS)


def _list_paths_when_not_found(app: FastAPI) -> None:
    paths = dict.fromkeys(route.path_format for route in app.routes if isinstance(route, Route))

    async def not_found(scope: Scope, receive: Receive, send: Send) -> NoReturn:
        raise HTTPException(404, f"there is no {scope['path']!r:.80}; use {', '.join(paths)}")

    app.router.default = not_found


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
