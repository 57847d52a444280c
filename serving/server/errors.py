"""Every failure: what it means to a client, and its way out in the protocol's own shape."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hloserve.common.errors import ContextLengthError, HloserveError
from hloserve.serving.server.bodies import Object, describe_errors

CLIENT_LEFT = 499  # the status that nginx logs
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}

logger = logging.getLogger(__name__)


class CodedError(HTTPException):
    """Clients tell it from others of its status by its code."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message)
        self.code = code


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def type(self) -> str:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        return _TYPES.get(self.status, usual)


Shape = Callable[[Failure], Object]


def failure_of(error: Exception) -> Failure:
    """Logs the error if it is the server's own fault."""
    param = code = None
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
        code = error.code if isinstance(error, CodedError) else _CODES.get(status)
    elif isinstance(error, RequestValidationError):
        status, (message, param) = 400, describe_errors(error.errors())
    elif isinstance(error, ContextLengthError):
        # LiteLLM and others know this error by these words, not by its code.
        message = f"This model's maximum context length is {error.max_model_len} tokens: {error}"
        status, code = 400, CONTEXT_LENGTH_EXCEEDED
    elif isinstance(error, HloserveError):
        status, message = 400, str(error)
    else:
        logger.error("A request failed", exc_info=error)
        status, message = 500, "the server failed; its log has the cause"
    return Failure(status, message.encode(errors="backslashreplace").decode(), param, code, headers)


def openai_shape(failure: Failure) -> Object:
    return {
        "error": {name: getattr(failure, name) for name in ("message", "type", "param", "code")}
    }


class AnswerFailures:
    """Middleware. `shapes` are by the start of the path, and any other path gets OpenAI's."""

    def __init__(self, app: ASGIApp, shapes: Mapping[str, Shape]) -> None:
        self._app = app
        self._shapes = shapes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def watched(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            if has_begun:
                raise
            own = (
                shape for start, shape in self._shapes.items() if scope["path"].startswith(start)
            )
            failure = failure_of(error)
            body = next(own, openai_shape)(failure)
            await JSONResponse(body, failure.status, failure.headers)(scope, receive, send)
