"""The page's files, and what it asks for beside the chat API."""

import functools
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.responses import FileResponse, Response

from hloserve.serving.server.bodies import Body, Object
from hloserve.serving.server.page.markdown import markdown_tree
from hloserve.serving.server.service import Service

_FOLDER = Path(__file__).with_name("static")
_SCRIPTS = ("main", "api", "chat", "dom", "images", "model")
# They need no key, since the page is what asks for it.
FILES = {"/": _FOLDER / "index.html"} | {
    f"/page/{name}": _FOLDER / name
    for name in ("style.css", "icon.svg", *(f"{script}.js" for script in _SCRIPTS))
}
POLLED_PATHS = (*FILES, "/page/markdown", "/page/pool")

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class MarkdownRequest(Body):
    text: str


def add_routes(app: FastAPI, service: Service, inspect: Callable[[], Object]) -> None:
    report, reporting = functools.cache(inspect), threading.Lock()

    async def file(request: Request) -> Response:
        return FileResponse(FILES[request.scope["route"].path], headers=_HEADERS)

    for path in FILES:
        app.get(path, include_in_schema=False)(file)

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request, body: MarkdownRequest) -> Response:
        return await service.answer(lambda _: {"tree": markdown_tree(body.text)}, request)

    @app.get("/page/inspect", include_in_schema=False)
    def inspected() -> Object:
        with reporting:  # it runs the passes again, so only once, and only if someone asks
            return report()

    @app.get("/page/pool", include_in_schema=False)
    def pool() -> Object:
        return asdict(service.llm.runner.stats())
