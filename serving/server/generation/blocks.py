"""For protocols whose reply is a list of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hloserve.serving.dialects.tool_parser import ToolCall
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.generation.writer import Writer, check_not_aborted, event

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens; a call never is, since it comes whole

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.parts)


class BlockWriter(Writer):
    """Writes one choice. A subclass gives the events, each of which is named by its `type`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._blocks: list[Block] = []
        self._prompt_tokens = len(jobs[0].request.prompt_token_ids)
        self._cached_tokens = self._output_tokens = self._reasoning_tokens = 0
        self._finish_reason: str | None = None
        self._stop_reason: str | int | None = None
        self._has_begun = False

    def whole(self, choices: Sequence[Choice]) -> Object:
        for _ in self._read(choices[0]):
            pass
        return self._finished()

    def events(self, piece: Choice) -> bytes:
        return self._encode(*self._read(piece))

    def _encode(self, *events: Object) -> bytes:
        return b"".join(event(data, data["type"]) for data in events)

    def _read(self, piece: Choice) -> Iterator[Object]:
        check_not_aborted(piece)
        self._cached_tokens = piece.cached_tokens
        if not self._has_begun:
            self._has_begun = True
            yield from self._begun()
        self._output_tokens += len(piece.token_ids)
        self._reasoning_tokens += piece.reasoning_tokens
        yield from self._add("reasoning", piece.reasoning)
        yield from self._add("text", piece.text)
        for call in piece.tool_calls:
            yield from self._add("call", call.arguments, call)
        if piece.finish_reason:
            self._finish_reason, self._stop_reason = piece.finish_reason, piece.stop_reason
            has_answer = any(block.kind != "reasoning" for block in self._blocks)
            if not has_answer and (piece.finish_reason == "stop" or not self._blocks):
                yield from self._open("text", None)  # an agent asks again until it has an answer
            last = self._blocks[-1]
            last.is_cut = piece.finish_reason == "length" and last.kind != "call"
            yield from self._closed(last)

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Object]:
        if text:
            if call or not self._blocks or self._blocks[-1].kind != kind:
                yield from self._open(kind, call)
            self._blocks[-1].parts.append(text)
            yield from self._grown(self._blocks[-1], text)

    def _open(self, kind: Kind, call: ToolCall | None) -> Iterator[Object]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        about = (call.id, call.name) if call else ("", "")
        self._blocks.append(Block(len(self._blocks), kind, *about))
        yield from self._opened(self._blocks[-1])

    def _begun(self) -> Iterator[Object]:
        """When the prompt has been read, so that its cached tokens are known."""
        return iter(())

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Object]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterator[Object]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Object]: ...

    @abstractmethod
    def _finished(self) -> Object:
        """The whole response."""
