"""Writes choices in the JSON forms of the two OpenAI endpoints."""

import secrets
import time
from collections.abc import Sequence

from hloserve.runtime.requests.outputs import Output
from hloserve.serving.dialects.tool_parser import ToolCall
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice, Logprob
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.errors import Failure, openai_shape
from hloserve.serving.server.generation.writer import Writer, event
from hloserve.serving.server.openai.offsets import ReplyOffsets, prompt_offsets
from hloserve.serving.server.openai.schemas import ChatRequest, ChoicesRequest
from hloserve.serving.text.detokenizer import Detokenizer

_DONE = b"data: [DONE]\n\n"


class ChoicesWriter(Writer):
    """What both endpoints share."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: ChoicesRequest, jobs: Sequence[Job], model: str) -> None:
        self._request = request
        self._jobs = jobs
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._prompt_tokens = sum(len(job.request.prompt_token_ids) for job in jobs)
        self._completion_tokens = self._reasoning_tokens = self._draft_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    def observe(self, prompt_index: int, output: Output) -> None:
        self._draft_tokens += len(output.token_ids[1:])  # a step makes only one token of its own

    def whole(self, choices: Sequence[Choice]) -> Object:
        ordered = sorted(choices, key=self._index)
        body = self._head | {"choices": [self._choice(choice) for choice in ordered]}
        return body | {"usage": self._usage()} | self._about_prompt(ordered[0])

    def events(self, piece: Choice) -> bytes:
        """There is none for a piece with nothing to show, such as half a character."""
        is_first = not self._begun
        is_news = self._index(piece) not in self._begun or piece.finish_reason or piece.logprobs
        has_text = piece.text or piece.reasoning or piece.tool_calls
        body = self._head | {"choices": [self._choice(piece)]}
        if not (is_news or has_text or self._request.return_token_ids):
            return b""
        options = self._request.stream_options
        if options.include_usage:
            body["usage"] = self._usage() if options.continuous_usage_stats else None
        return event(body | self._about_prompt(piece) if is_first else body)

    def ending(self) -> bytes:
        if not self._request.stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, failure: Failure) -> bytes:
        return event(openai_shape(failure)) + _DONE

    def _choice(self, choice: Choice) -> Object:
        index = self._index(choice)
        self._completion_tokens += len(choice.token_ids)
        self._reasoning_tokens += choice.reasoning_tokens
        self._cached_tokens[choice.prompt_index] = choice.cached_tokens
        body: Object = {"index": index, "finish_reason": choice.finish_reason}
        body |= self._content(choice, is_first=index not in self._begun)
        self._begun.add(index)
        if choice.finish_reason:
            body["stop_reason"] = choice.stop_reason
        return body | {"token_ids": choice.token_ids} if self._request.return_token_ids else body

    def _content(self, choice: Choice, is_first: bool) -> Object:
        raise NotImplementedError

    def _about_prompt(self, choice: Choice) -> Object:
        """The fields about the prompt that stand at the top of the response."""
        return {}

    def _prompt_fields(self, choice: Choice) -> Object:
        fields: Object = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = self._jobs[choice.prompt_index].request.prompt_token_ids
        if self._request.prompt_logprobs is not None and choice.prompt_logprobs:
            fields["prompt_logprobs"] = [
                entry and _ranked(entry) for entry in choice.prompt_logprobs
            ]
        return fields

    def _index(self, choice: Choice) -> int:
        return choice.prompt_index * self._request.n + choice.index

    def _token(self, entry: Logprob) -> str:
        as_id = self._request.return_tokens_as_token_ids
        return f"token_id:{entry.token_id}" if as_id else entry.token

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": self._draft_tokens,
            },
        }


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, request: ChoicesRequest, jobs: Sequence[Job], model: str) -> None:
        super().__init__(request, jobs, model)
        self._calling: set[int] = set()

    def _content(self, choice: Choice, is_first: bool) -> Object:
        streamed = self._request.stream
        message: Object = {"role": "assistant", "content": ""} if is_first else {}
        if choice.text:
            message["content"] = choice.text
        elif not streamed and (choice.tool_calls or choice.reasoning):
            message["content"] = None
        if choice.reasoning and self._request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            self._calling.add(choice.index)
            message["tool_calls"] = [_call(call, streamed) for call in choice.tool_calls]
        body: Object = {"delta" if streamed else "message": message, "logprobs": None}
        if choice.logprobs is not None:
            content = (  # made as it is written, since objects are far larger than their JSON
                self._logprob(entry) | {"top_logprobs": list(map(self._logprob, entry.top))}
                for entry in choice.logprobs
            )
            body["logprobs"] = {"content": content}
        if choice.finish_reason == "stop" and choice.index in self._calling:
            body["finish_reason"] = "tool_calls"
        return body

    def _about_prompt(self, choice: Choice) -> Object:
        return self._prompt_fields(choice)

    def _logprob(self, entry: Logprob) -> Object:
        return {"token": self._token(entry), "logprob": entry.logprob, "bytes": list(entry.bytes)}


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: ChoicesRequest, jobs: Sequence[Job], model: str) -> None:
        super().__init__(request, jobs, model)
        self._offsets: dict[int, ReplyOffsets] = {}

    def _content(self, choice: Choice, is_first: bool) -> Object:
        job, index = self._jobs[choice.prompt_index], self._index(choice)
        prompt = self._request.prompts()[choice.prompt_index]
        echoes = is_first and self._request.echo
        echo = _echo(job, prompt) if echoes else ""
        body: Object = {"text": echo + choice.text}
        body |= self._prompt_fields(choice) if is_first else {}
        if job.request.params.logprobs is None:
            return body | {"logprobs": None}
        if is_first:
            self._offsets[index] = ReplyOffsets(job, len(echo))
        placed = self._offsets[index].place(choice)
        if echoes and choice.prompt_logprobs:
            first_id = job.request.prompt_token_ids[0]
            first = Logprob(first_id, job.tokenizer.token_text(first_id), b"", 0.0)
            scored = [first, *filter(None, choice.prompt_logprobs)]
            placed[:0] = zip(scored, prompt_offsets(job, prompt), strict=False)
        entries = [entry for entry, _ in placed]
        logprobs: Object = {
            "tokens": [self._token(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            # The chosen token is always listed, and wins over another that reads the same.
            "top_logprobs": [
                {self._token(other): other.logprob for other in (*entry.top, entry)}
                for entry in entries
            ],
            "text_offset": [offset for _, offset in placed],
        }
        if echoes and entries:
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return body | {"logprobs": logprobs}


def _echo(job: Job, prompt: object) -> str:
    if isinstance(prompt, str):
        return prompt
    return "".join(map(Detokenizer(job.tokenizer).push, job.request.prompt_token_ids))


def _call(call: ToolCall, streamed: bool) -> Object:
    body: Object = {"index": call.index} if streamed else {}
    function = {"name": call.name, "arguments": call.arguments}
    return body | {"id": call.id, "type": "function", "function": function}


def _ranked(entry: Logprob) -> Object:
    """vLLM's form. The rank of a token outside the top ones is not known."""
    ranked = [(None, entry), *enumerate(entry.top, 1)]
    return {
        str(other.token_id): {"logprob": other.logprob, "rank": rank, "decoded_token": other.token}
        for rank, other in ranked
    }
