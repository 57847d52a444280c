"""What a request must pass before any work is done for it, and while it is."""

import asyncio
import hmac
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pydantic_core
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hloserve.serving.limits import MAX_BODY_BYTES, MAX_BODY_STRUCTURES, MAX_BODY_VALUES
from hloserve.serving.server.errors import CLIENT_LEFT


class RequireKey:
    """Middleware. It passes `receive` on untouched, so that a disconnect is still seen."""

    def __init__(self, app: ASGIApp, api_key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._open_paths and not self._has_key(Headers(scope=scope)):
            message = (
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or "
                "`x-api-key: KEY`"
            )
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        await self._app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in keys)


class BoundedRequest(Request):
    """A request whose body is JSON of bounded size and depth, with no half characters or NaN."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # A web page can post other types to this port without the browser asking first.
            if "json" not in self.headers.get("content-type", "").partition(";")[0].lower():
                raise HTTPException(415, "send JSON, with `Content-Type: application/json`")
            too_large = HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes; shorten it")
            if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise too_large
            body = bytearray()
            async for chunk in self.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
            self._body = bytes(body).removeprefix(b"\xef\xbb\xbf")
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        if len(body) <= MAX_BODY_STRUCTURES:  # too short to pass a limit
            return _parse(body)
        return await run_in_threadpool(_parse_large, body)


def _parse(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _parse_large(body: bytes) -> Any:
    """First counts the punctuation outside strings, with NumPy, which lets other threads run."""
    chars = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = chars[~np.logical_xor.accumulate(chars == ord('"'))]
    for marks, limit, name in (
        (b",", MAX_BODY_VALUES, "values"),
        (b"{:[", MAX_BODY_STRUCTURES, "objects, fields and lists"),
    ):
        if sum(np.count_nonzero(outside == mark) for mark in marks) > limit:
            raise HTTPException(413, f"the body has over {limit:,} {name}; send less at once")
    return _parse(body)


class GuardedRoute(APIRoute):
    """Reads bodies as `BoundedRequest` does."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            return await handle(BoundedRequest(request.scope, request.receive))

        return guarded


async def while_connected[T](receive: Receive, work: Coroutine[Any, Any, T]) -> T | None:
    """Cancels `work`, and returns `None`, if the client leaves. The body must have been read."""

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.create_task(work), asyncio.create_task(cancel_on_disconnect())
    try:
        await asyncio.wait([working])
    finally:
        working.cancel()
        watching.cancel()
    return None if working.cancelled() else working.result()


async def json_reply(request: Request, work: Coroutine[Any, Any, bytes]) -> Response:
    if (reply := await while_connected(request.receive, work)) is None:
        raise HTTPException(CLIENT_LEFT, "the client has left")
    return Response(reply, media_type="application/json")


class Admission:
    """Counts the choices that are running or waiting. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.load = 0

    @contextmanager
    def hold(self, choices: int) -> Iterator[None]:
        if choices > self._limit:
            raise HTTPException(
                400,
                f"the prompts times n come to {choices:,} choices, but max_num_queued_reqs is "
                f"{self._limit:,}; send fewer at once",
            )
        if self.load + choices > self._limit:
            message = f"the queue is full, at {self.load:,} requests; try again shortly"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.load += choices
        try:
            yield
        finally:
            self.load -= choices
