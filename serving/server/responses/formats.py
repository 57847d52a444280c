"""Writes a reply as a response, or as its events."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence

from hloserve.serving.reply.reader import Job
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import Failure
from hloserve.serving.server.generation.blocks import Block, BlockWriter
from hloserve.serving.server.responses.items import item_id
from hloserve.serving.server.responses.schemas import ResponsesRequest
from hloserve.serving.server.responses.tools import custom_input

# For each type of item: how its id starts, what its events are called, and the field that grows.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED = {"instructions", "previous_response_id", "store", "tools", "tool_choice", "metadata"}
_ECHOED |= {"parallel_tool_calls", "max_output_tokens", "reasoning"}


class ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, jobs: Sequence[Job], model: str) -> None:
        super().__init__(jobs)
        self._request = request
        self._numbers = itertools.count()
        self._output: list[Object] = []
        params = jobs[0].request.params
        self._head: Object = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            **{name: getattr(request, name) for name in sorted(_ECHOED)},
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def opening(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return self._encode(*({"type": kind, "response": response} for kind in kinds))

    def keep_alive(self) -> bytes:
        return self._encode(
            {"type": "response.in_progress", "response": self._response("in_progress")}
        )

    def ending(self) -> bytes:
        response = self._finished()
        return self._encode({"type": f"response.{response['status']}", "response": response})

    def failure(self, failure: Failure) -> bytes:
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": failure.message}}
        return self._encode({"type": "response.failed", "response": response})

    def _encode(self, *events: Object) -> bytes:
        return super()._encode(*(e | {"sequence_number": next(self._numbers)} for e in events))

    def _opened(self, block: Block) -> Iterator[Object]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block, ""))

    def _grown(self, block: Block, text: str) -> Iterator[Object]:
        is_custom = self._type(block) == "custom_tool_call"
        yield self._text_event(block, "delta", delta=custom_input(text) if is_custom else text)

    def _closed(self, block: Block) -> Iterator[Object]:
        item = self._item(block, "incomplete" if block.is_cut else "completed")
        name = _ITEMS[item["type"]][2]
        yield self._text_event(block, "done", **{name: item.get(name, block.text)})
        if block.kind != "call":
            yield self._event(block, "content_part.done", part=item["content"][0])
        self._output.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _finished(self) -> Object:
        is_cut = self._finish_reason == "length"
        response = self._response("incomplete" if is_cut else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        response["usage"] = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }
        self._request.keep(response)
        return response

    def _response(self, status: str) -> Object:
        return self._head | {"status": status, "output": self._output}

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        tool = self._request.named_tools.get(block.name)
        return "custom_tool_call" if tool and tool.is_custom else "function_call"

    def _id(self, block: Block) -> str:
        return item_id(_ITEMS[self._type(block)][0], self._head["id"], block.index)

    def _item(self, block: Block, status: str) -> Object:
        kind = self._type(block)
        item: Object = {"id": self._id(block), "type": kind, "status": status}
        if block.kind != "call":
            item["content"] = [] if status == "in_progress" else [_part(block, block.text)]
            return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}
        tool = self._request.named_tools.get(block.name)
        item |= {"call_id": block.call_id, "name": tool.name if tool else block.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        text = custom_input(block.text) if kind == "custom_tool_call" else block.text
        return item | {_ITEMS[kind][2]: text}

    def _text_event(self, block: Block, stage: str, **fields: object) -> Object:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(block, f"{_ITEMS[self._type(block)][1]}.{stage}", **fields)

    def _event(self, block: Block, name: str, **fields: object) -> Object:
        where = {"item_id": self._id(block), "output_index": block.index}
        inside = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **where, **inside, **fields}


def _part(block: Block, text: str) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
