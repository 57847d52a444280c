"""Writes a reply as a message or as its events, and a failure in Anthropic's shape."""

import json
import secrets
from collections.abc import Iterator, Sequence

from hloserve.serving.reply.reader import Job
from hloserve.serving.server.anthropic.schemas import MessagesRequest
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import CONTEXT_LENGTH_EXCEEDED, Failure
from hloserve.serving.server.generation.blocks import Block, BlockWriter

_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # nothing checks it, but clients drop a thought that has none


def error_shape(failure: Failure) -> Object:
    # Clients know an overflow by these words.
    lead = "prompt is too long. " if failure.code == CONTEXT_LENGTH_EXCEEDED else ""
    kind = _ERROR_TYPES.get(failure.status, failure.type)
    details = {"details": {"error_code": failure.code}} if failure.code else {}
    return {"type": "error", "error": {"type": kind, "message": lead + failure.message, **details}}


class MessageWriter(BlockWriter):
    def __init__(self, request: MessagesRequest, jobs: Sequence[Job], model: str) -> None:
        super().__init__(jobs)
        self._asked_tokens = request.max_tokens
        self._shows_thinking = not request.thinking or request.thinking.display != "omitted"
        self._head = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def keep_alive(self) -> bytes:
        return self._encode({"type": "ping"})

    def ending(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self._encode(delta, {"type": "message_stop"})

    def failure(self, failure: Failure) -> bytes:
        return self._encode(error_shape(failure))

    def _begun(self) -> Iterator[Object]:
        yield {"type": "message_start", "message": self._message([])}

    def _opened(self, block: Block) -> Iterator[Object]:
        content = self._content(block, "")
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, text: str) -> Iterator[Object]:
        if block.kind != "reasoning" or self._shows_thinking:
            yield _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: Block) -> Iterator[Object]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self) -> Object:
        return self._message([self._content(block, block.text) for block in self._blocks])

    def _message(self, content: list[Object]) -> Object:
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def _content(self, block: Block, text: str) -> Object:
        if block.kind == "call":
            arguments = json.loads(text or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": text}
        shown = text if self._shows_thinking else ""
        return {"type": "thinking", "thinking": shown, "signature": _SIGNATURE if text else ""}

    def _stop(self) -> Object:
        reason = sequence = None
        if self._finish_reason == "length":
            is_early = self._output_tokens < (self._asked_tokens or 0)
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif self._finish_reason and any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        elif isinstance(self._stop_reason, str):
            reason, sequence = "stop_sequence", self._stop_reason
        elif self._finish_reason:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Object:
        """The three counts of input add up to the prompt. Caching is free, so none is a write."""
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _delta(block: Block, kind: str, name: str, text: str) -> Object:
    delta = {"type": kind, name: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
