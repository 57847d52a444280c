"""Every failure, in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from hloserve.common.errors import ContextLengthError, HloserveError
from hloserve.serving.server.bodies import describe_errors

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}

logger = logging.getLogger(__name__)


class UnknownModel(HTTPException):
    """Clients tell it from an unknown path by its code."""


def error_response(error: Exception) -> JSONResponse:
    param = code = None
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
        code = "model_not_found" if isinstance(error, UnknownModel) else _CODES.get(status)
    elif isinstance(error, RequestValidationError):
        status, (message, param) = 400, describe_errors(error.errors())
    elif isinstance(error, ContextLengthError):
        # LiteLLM and others know this error by these words, not by its code.
        message = f"This model's maximum context length is {error.max_model_len} tokens: {error}"
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, HloserveError):
        status, message = 400, str(error)
    else:
        logger.error("A request failed", exc_info=error)
        status, message = 500, "the server failed; its log has the cause"
    body: dict[str, Any] = {
        "message": message.encode(errors="backslashreplace").decode(),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": param,
        "code": code,
    }
    return JSONResponse({"error": body}, status, headers)
