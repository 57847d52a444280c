"""The application: its guards, each protocol's routes, and those for operators."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import hloserve
from hloserve.serving.llm import LLM
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import error_response
from hloserve.serving.server.guards import Admission, GuardedRoute, RequireKey
from hloserve.serving.server.metrics import Metrics
from hloserve.serving.server.openai import routes as openai
from hloserve.serving.server.service import Service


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
    openai.add_routes(app, service)
    _add_operations_routes(app, service)
    return app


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
