"""What a protocol must write for one request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic_core import to_json
from starlette.exceptions import HTTPException

from hloserve.runtime.requests.outputs import Output
from hloserve.serving.reply.results import Choice
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import Failure


class Writer(ABC):
    """Writes one response: either whole, or as events. It sees each piece once, in order."""

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Object: ...

    def observe(self, prompt_index: int, output: Output) -> None:  # noqa: B027
        """Sees what each step made for a choice, on the engine's thread."""

    def opening(self) -> bytes:
        """The events that need not wait for the first token."""
        return b""

    @abstractmethod
    def events(self, piece: Choice) -> bytes: ...

    def keep_alive(self) -> bytes:
        """What says nothing, and keeps a proxy or a client from giving up."""
        return b": keep-alive\n\n"

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, failure: Failure) -> bytes:
        """In place of `ending`. The status has gone out, so an error is an event."""


def event(data: Object, name: str = "") -> bytes:
    head = b"event: %b\n" % name.encode() if name else b""
    # ASCII, since some clients also split lines at U+2028 and U+0085.
    return b"%bdata: %b\n\n" % (head, to_json(data, ensure_ascii=True))


def check_not_aborted(choice: Choice) -> None:
    if choice.finish_reason == "abort":
        raise HTTPException(503, "the server is shutting down; send the request again")
