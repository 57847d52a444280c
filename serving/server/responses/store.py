"""Keeps recent responses in memory, for `previous_response_id` and `item_reference`."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import TTLCache
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_BODY_BYTES, MAX_STORED_BYTES, MAX_STORED_S
from hloserve.serving.server.bodies import Object

_ENTRY_BYTES = 512  # of Python's objects around the JSON


@dataclass(frozen=True, slots=True)
class _Entry:
    """As JSON, whose size is known, and which the garbage collector need not walk."""

    response: bytes
    conversation: bytes

    def size(self) -> int:
        return len(self.response) + len(self.conversation) + _ENTRY_BYTES


class Store:
    """Each entry has its whole conversation, so none needs another. Safe between threads."""

    def __init__(
        self, max_bytes: int = MAX_STORED_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._entries: TTLCache[str, _Entry] = TTLCache(max_bytes, MAX_STORED_S, clock, _Entry.size)
        self._lock = threading.Lock()

    def put(self, response: Object, conversation: list[Object]) -> None:
        """`conversation` is the parts up to and with the response's own, without instructions."""
        entry = _Entry(to_json(response), to_json(conversation))
        with self._lock:
            self._entries[response["id"]] = entry

    def response(self, response_id: str) -> bytes:
        return self._entry(response_id).response

    def conversation(self, response_id: str) -> list[Object]:
        conversation = self._entry(response_id).conversation
        if len(conversation) > MAX_BODY_BYTES:
            raise HloserveError(
                f"the conversation of previous_response_id is over {MAX_BODY_BYTES:,} bytes; "
                "start a new one"
            )
        return from_json(conversation)

    def delete(self, response_id: str) -> None:
        self._entry(response_id)
        with self._lock:
            self._entries.pop(response_id, None)

    def _entry(self, response_id: str) -> _Entry:
        with self._lock:
            self._entries.expire()
            if entry := self._entries.get(response_id):
                return entry
        raise HTTPException(
            404,
            f"response {response_id!r:.80} is not stored here: it has expired, or had store set to "
            "false; send the whole conversation as input",
        )
