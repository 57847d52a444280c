"""The URLs that a line of an OpenAI batch file may name. Each answers as the server does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hloserve.common.errors import HloserveError
from hloserve.serving.reply.reader import Job
from hloserve.serving.server.generation.schemas import GenerationRequest
from hloserve.serving.server.generation.writer import Writer
from hloserve.serving.server.openai.formats import ChatWriter, CompletionWriter
from hloserve.serving.server.openai.schemas import ChatRequest, CompletionRequest
from hloserve.serving.server.responses.formats import ResponseWriter
from hloserve.serving.server.responses.schemas import ResponsesRequest
from hloserve.serving.server.retrieval.schemas import REQUESTS


class Endpoint(NamedTuple):
    request: type[GenerationRequest]
    make_writer: Callable[[Any, Sequence[Job], str], Writer]


_ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, ChatWriter),
    "/v1/completions": Endpoint(CompletionRequest, CompletionWriter),
    "/v1/responses": Endpoint(ResponsesRequest, ResponseWriter),
}


def endpoint_of(line: Mapping[str, Any]) -> Endpoint:
    url, method = line["url"], line.get("method") or "POST"
    if method != "POST" or not isinstance(url, str) or url not in _ENDPOINTS:
        raise HloserveError(
            f"the line asks for {method!r:.20} {url!r:.80}; use POST with "
            + ", ".join([*_ENDPOINTS, *REQUESTS])
        )
    return _ENDPOINTS[url]
