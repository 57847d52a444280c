"""Gives each request an id, and one line in the log. Nothing that a client wrote goes in."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hloserve.runtime.requests.outputs import Output
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import CLIENT_LEFT

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read one, Anthropic's the other

_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

logger = logging.getLogger(__name__)


def new_id() -> str:
    return f"req_{secrets.token_hex(12)}"


@dataclass
class Record:
    """What is known of one request. Its handler finds it in `request.state.record`."""

    id: str
    status: int = CLIENT_LEFT  # a stream's is how it ended, since its header always says 200
    prompt_tokens: int | None = None
    _output_tokens: int = 0
    _cached_tokens: dict[int, int] = field(default_factory=dict)
    _arrived_s: float = field(default_factory=time.perf_counter)
    _first_token_s: float | None = None

    def observe(self, prompt_index: int, output: Output) -> None:
        self._output_tokens += len(output.token_ids)
        self._cached_tokens[prompt_index] = output.cached_tokens
        if self._first_token_s is None and output.token_ids:
            self._first_token_s = time.perf_counter()

    def figures(self) -> Object:
        figures: Object = {}
        if self.prompt_tokens is not None:
            figures["prompt_tokens"] = self.prompt_tokens
            figures["cached_tokens"] = sum(self._cached_tokens.copy().values())
            figures["output_tokens"] = self._output_tokens
        moments = {"first_token_ms": self._first_token_s, "total_ms": time.perf_counter()}
        return figures | {
            name: round(1000 * (moment_s - self._arrived_s), 1)
            for name, moment_s in moments.items()
            if moment_s is not None
        }


class RequestLog:
    """Middleware. `count` gets each request's route and status. `polled` paths log at DEBUG."""

    def __init__(
        self, app: ASGIApp, count: Callable[[str, int], None], polled: Collection[str]
    ) -> None:
        self._app = app
        self._count = count
        self._polled = polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        record = Record(given if _ID.fullmatch(given) else new_id())
        scope.setdefault("state", {})["record"] = record
        status = record.status

        async def watched(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            elif not message.get("more_body") and record.status == CLIENT_LEFT:
                record.status = status
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            self._log(scope, record)

    def _log(self, scope: Scope, record: Record) -> None:
        # The route's pattern stands for the path, which is a client's text and can hold a key.
        route = scope["route"].path if "route" in scope else "-"
        method = scope["method"] if scope["method"] in _METHODS else "-"
        self._count(route, record.status)
        facts = {"id": record.id, "method": method, "path": route, "status": record.status}
        is_routine = route in self._polled and record.status == 200
        level = logging.DEBUG if is_routine else logging.INFO
        logger.log(level, "request", extra={"facts": facts | record.figures()})
