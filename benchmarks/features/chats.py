"""Chats that are sent at once, in the words of each interface."""

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from benchmarks.features.rig import Body, Rig, Run, Served
from hloserve import Chat, SamplingParams
from hloserve.runtime import Request

_PATHS = {
    "Completions": "/v1/completions",
    "Chat": "/v1/chat/completions",
    "Responses": "/v1/responses",
    "Messages": "/v1/messages",
}
_NUM_TOKENS = re.compile(rb'"(?:completion|output)_tokens":(\d+)')


@dataclass(frozen=True)
class Chats:
    conversations: Sequence[Sequence[Body]]
    max_tokens: int = 16
    fields: Body = field(default_factory=dict)  # of `SamplingParams`
    functions: Sequence[Body] = ()  # the reply must call one
    adapters: Sequence[str] = ()  # the conversations take turns
    jpeg: str | None = None  # in base64; it opens each conversation
    cache_salt: str | None = field(default_factory=lambda: uuid.uuid4().hex)  # None: all is cached

    @property
    def ways(self) -> set[str]:
        lacking = {"Completions"} if self.functions or self.jpeg else set()
        lacking |= {"Command"} if self.adapters else set()
        if self.fields.keys() & {"logprobs", "prompt_logprobs"}:
            lacking |= {"Responses", "Messages"}
        return {"Engine", "Python", *_PATHS, "Command"} - lacking

    def warm_up(self, rig: Rig, way: str) -> None:
        """Starts the interface, and fills the prefix cache of a chat that is to be cached."""
        short = [[{"role": "user", "content": "Hi"}]] if self.cache_salt else self.conversations
        replace(self, conversations=short, max_tokens=1).prepare(rig, way)()

    def prepare(self, rig: Rig, way: str) -> Run:
        served = rig.served("vision" if self.jpeg else "model", bool(self.adapters))
        tools = [{"type": "function", "function": function} for function in self.functions]
        options: Body = {"tools": tools, "tool_choice": "required"} if tools else {}
        chats = [Chat(self._with_image(way, each), **options) for each in self.conversations]
        loras = list(islice(cycle(self.adapters or [None]), len(chats)))
        plain: Body = {"max_tokens": self.max_tokens, "temperature": 0, "ignore_eos": True}
        llm, salt = served.llm, self.cache_salt
        if way == "Engine":
            params = SamplingParams(**plain)
            built = (llm.jobs.build(chat, params).request for chat in chats)
            requests = [Request(r.prompt_token_ids, params, (), salt, tiles=r.tiles) for r in built]
            return lambda: sum(len(output.token_ids) for (output,) in llm.engine.generate(requests))
        if way == "Python":
            more: Body = {"cache_salt": salt, "lora": loras}
            return lambda: sum(
                len(piece.token_ids)
                for piece in llm.stream(chats, SamplingParams(**plain | self.fields), **more)
            )
        shared = plain | self.fields | {"cache_salt": salt}
        bodies = [
            shared | {"model": lora} | self._own_fields(served, way, chat)
            for chat, lora in zip(chats, loras, strict=True)
        ]
        if way == "Command":
            return lambda: sum(len(json.loads(line)["token_ids"]) for line in served.batch(bodies))
        for body in bodies:
            body["stream"] = "prompt_logprobs" not in body
            body["stream_options"] = {"include_usage": True}
        return lambda: sum(
            int(_NUM_TOKENS.findall(r)[-1]) for r in served.post(_PATHS[way], bodies)
        )

    def _with_image(self, way: str, messages: Sequence[Body]) -> Sequence[Body]:
        if not self.jpeg:
            return messages
        url, (first, *rest) = f"data:image/jpeg;base64,{self.jpeg}", messages
        source = {"type": "base64", "media_type": "image/jpeg", "data": self.jpeg}
        image = {
            "Responses": {"type": "input_image", "image_url": url},
            "Messages": {"type": "image", "source": source},
        }.get(way, {"type": "image_url", "image_url": {"url": url}})
        return [first | {"content": [image, {"type": "text", "text": first["content"]}]}, *rest]

    def _own_fields(self, served: Served, way: str, chat: Chat) -> Body:
        if way == "Completions":
            render = served.llm.get_tokenizer().apply_chat_template
            return {"prompt": render(chat.messages, tokenize=False, add_generation_prompt=True)}
        if way == "Responses":
            tools = [{"type": "function", **function} for function in self.functions]
            return {"input": chat.messages, "tools": tools, "tool_choice": chat.tool_choice}
        if way == "Messages":
            tools = [{**each, "input_schema": each["parameters"]} for each in self.functions]
            choice = {"type": "any" if tools else "auto"}
            return {"messages": chat.messages, "tools": tools, "tool_choice": choice}
        top = self.fields.get("logprobs")
        body = {"messages": chat.messages, "tools": chat.tools, "tool_choice": chat.tool_choice}
        return body | {"logprobs": top is not None, "top_logprobs": top}
