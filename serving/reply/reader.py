"""Turns one choice's tokens into its text, reasoning and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass, field

from hloserve.runtime.requests.outputs import Output, TokenLogprobs
from hloserve.runtime.requests.request import Request
from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Part, Parts, ReasoningParser, Thinking
from hloserve.serving.dialects.reply_parser import ReplyParser, ToolUse
from hloserve.serving.reply.results import Choice, Logprob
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
    dialect: Dialect = field(default_factory=Dialect)


class ReplyText:
    """A reply's parts up to its stop string. Called, it is the engine's `StopCheck`.

    Stop strings cut the answer. In a thought, they match only its closing tag and control tokens.
    """

    def __init__(self, job: Job) -> None:
        params = job.request.params
        context = job.request.prompt_token_ids
        self._job = job
        self._detokenizer = Detokenizer(job.tokenizer, (), context)
        names = job.tools.schemas if job.tools else ()
        self._reasoning = ReasoningParser(job.dialect, job.thinking, names)
        self.stops = StopCutter(job.stops, params.include_stop_str_in_output)

    def __call__(self, token_id: int, may_stop: bool) -> bool:
        self.push(token_id, may_stop)
        return self.stops.found is not None

    @property
    def is_thinking(self) -> bool:
        return self._reasoning.is_thinking

    def push(self, token_id: int, may_stop: bool) -> Parts:
        if token_id in self._job.hidden_ids:
            token = self._job.tokenizer.added_tokens[token_id]
            return [(Part.ANSWER, self.stops.push(token, may_stop, is_hidden=True))]
        return self._cut(self._reasoning.push(self._detokenizer.push(token_id)), may_stop)

    def flush(self) -> Parts:
        parts = self._cut(self._reasoning.push(self._detokenizer.flush(), final=True), False)
        return [*parts, (Part.ANSWER, self.stops.flush())]

    def _cut(self, parts: Parts, may_stop: bool) -> Parts:
        kept: Parts = []
        for part, text in parts:
            if part is not Part.ANSWER:
                kept.append((part, text))
            if part is not Part.THOUGHT:
                kept.append((Part.ANSWER, self.stops.push(text, may_stop, part is Part.CLOSING)))
        return kept


class ReplyReader:
    """Reads a choice's outputs in order. The pieces join to the same reply however they come."""

    def __init__(self, job: Job, prompt_index: int) -> None:
        self._job = job
        self._prompt_index = prompt_index
        self._text = ReplyText(job)
        self._parser = ReplyParser(job.dialect, job.tools)

    def read(self, output: Output) -> Choice:
        parts, reasoning_tokens = self._decode(output)
        ending = output.finish_reason
        reasoning, text, calls = self._parser.push(parts, ending is not None, ending != "stop")
        by_stop_token = output.stop_token_id in self._job.request.params.stop_token_ids
        prompt_logprobs = self._logprobs(output.prompt_logprobs)
        return Choice(
            prompt_index=self._prompt_index,
            index=output.index,
            text=text,
            token_ids=output.token_ids,
            reasoning=reasoning,
            tool_calls=calls,
            logprobs=self._logprobs(output.logprobs),
            prompt_logprobs=None if prompt_logprobs is None else (None, *prompt_logprobs),
            cached_tokens=output.cached_tokens,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_token_id if by_stop_token else self._text.stops.found,
            timings=output.timings,
            kv_lease=output.kv_lease,
            reasoning_tokens=reasoning_tokens,
        )

    def _decode(self, output: Output) -> tuple[Parts, int]:
        """Also counts the tokens of reasoning."""
        token_ids, by_token = output.token_ids, output.stop_token_id is not None
        if by_token and not self._job.request.params.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        # The engine decides where a reply stops, so only its last token can end a stop string.
        stop_at = len(token_ids) if output.finish_reason == "stop" and not by_token else 0
        parts: Parts = []
        reasoning_tokens = 0
        for count, token_id in enumerate(token_ids, 1):
            was_thinking = self._text.is_thinking
            parts += self._text.push(token_id, count == stop_at)
            reasoning_tokens += was_thinking or self._text.is_thinking
        if output.finish_reason is not None:
            parts += self._text.flush()
        return parts, reasoning_tokens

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
