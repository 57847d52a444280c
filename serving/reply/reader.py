"""Turns one choice's tokens into its text, reasoning and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass

from hloserve.runtime.requests.outputs import Output, TokenLogprobs
from hloserve.runtime.requests.request import Request
from hloserve.serving.dialects.reasoning import ReasoningParser, Thinking
from hloserve.serving.dialects.tool_parser import ToolCall, ToolParser
from hloserve.serving.prompt.tools import ToolUse
from hloserve.serving.reply.results import Choice, Logprob, merge_calls
from hloserve.serving.text.detokenizer import Detokenizer
from hloserve.serving.text.stops import StopCutter, StopStrings
from hloserve.serving.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    """A request for the engine, and how to read what comes back."""

    request: Request
    tokenizer: Tokenizer
    hidden_ids: Collection[int]
    stops: StopStrings
    thinking: Thinking = Thinking.OVER
    tools: ToolUse | None = None


class ReplyText:
    """The text of a reply up to its stop string. Called, it is the engine's `StopCheck`."""

    def __init__(self, job: Job) -> None:
        params = job.request.params
        context = job.request.prompt_token_ids
        self._job = job
        self._detokenizer = Detokenizer(job.tokenizer, (), context)
        self.stops = StopCutter(job.stops, params.include_stop_str_in_output)

    def __call__(self, token_id: int, may_stop: bool) -> bool:
        self.push(token_id, may_stop)
        return self.stops.found is not None

    def push(self, token_id: int, may_stop: bool) -> str:
        if token_id in self._job.hidden_ids:
            token = self._job.tokenizer.added_tokens[token_id]
            return self.stops.push(token, may_stop, is_hidden=True)
        return self.stops.push(self._detokenizer.push(token_id), may_stop)

    def flush(self) -> str:
        return self.stops.push(self._detokenizer.flush(), may_stop=False) + self.stops.flush()


class ReplyReader:
    """Reads a choice's outputs in order. The pieces join to the same reply however they come."""

    def __init__(self, job: Job, prompt_index: int) -> None:
        self._job = job
        self._prompt_index = prompt_index
        self._text = ReplyText(job)
        self._reasoning = ReasoningParser(job.thinking)
        tools = job.tools
        self._tools = tools and ToolParser(tools.style, tools.schemas, tools.parallel)

    def read(self, output: Output) -> Choice:
        final = output.finish_reason is not None
        reasoning, text = self._reasoning.push(self._decode(output), final)
        calls: list[ToolCall] = []
        if self._tools:
            text, calls = self._tools.push(text, final)
        by_stop_token = output.stop_token_id in self._job.request.params.stop_token_ids
        prompt_logprobs = self._logprobs(output.prompt_logprobs)
        return Choice(
            prompt_index=self._prompt_index,
            index=output.index,
            text=text,
            token_ids=output.token_ids,
            reasoning=reasoning,
            tool_calls=merge_calls(calls) if calls else (),
            logprobs=self._logprobs(output.logprobs),
            prompt_logprobs=None if prompt_logprobs is None else (None, *prompt_logprobs),
            cached_tokens=output.cached_tokens,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_token_id if by_stop_token else self._text.stops.found,
            timings=output.timings,
            kv_lease=output.kv_lease,
        )

    def _decode(self, output: Output) -> str:
        token_ids, by_token = output.token_ids, output.stop_token_id is not None
        if by_token and not self._job.request.params.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        # The engine decides where a reply stops, so only its last token can end a stop string.
        stop_at = len(token_ids) if output.finish_reason == "stop" and not by_token else 0
        pieces = [self._text.push(token, i == stop_at) for i, token in enumerate(token_ids, 1)]
        if output.finish_reason is not None:
            pieces.append(self._text.flush())
        return "".join(pieces)

    def _logprobs(self, entries: tuple[TokenLogprobs, ...] | None) -> tuple[Logprob, ...] | None:
        if entries is None:
            return None
        text, data = self._job.tokenizer.token_text, self._job.tokenizer.token_bytes
        return tuple(
            Logprob(
                entry.token_id,
                text(entry.token_id),
                data(entry.token_id),
                entry.logprob,
                tuple(
                    Logprob(token, text(token), data(token), value) for token, value in entry.top
                ),
            )
            for entry in entries
        )
