"""The features. Each is one entry: what its size counts, its small size, and a load of any size."""

import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.chat_turns import WORDS
from benchmarks.features.chats import Chats
from benchmarks.features.files import ADAPTERS
from benchmarks.features.rig import Body, Load
from benchmarks.features.starts import Start
from benchmarks.features.texts import Texts


@dataclass(frozen=True)
class Feature:
    input: str
    size: int
    make: Callable[[int], Load]


def words(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def questions(count: int = 1, length: int = 8) -> list[list[Body]]:
    return [[{"role": "user", "content": words(length, seed)}] for seed in range(count)]


def history(turns: int) -> list[list[Body]]:
    roles = ["user", "assistant"] * turns + ["user"]
    return [[{"role": role, "content": words(6, seed)} for seed, role in enumerate(roles)]]


def record(fields: int) -> Body:
    names = [f"{WORDS[index % len(WORDS)]}_{index}" for index in range(fields)]
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def tools(count: int) -> Chats:
    functions = [
        {"name": f"tool_{index}", "description": words(4, index), "parameters": record(1)}
        for index in range(count)
    ]
    return Chats(questions(), functions=functions, cache_salt=None)


def new_schema(fields: int) -> Chats:
    schema = record(fields) | {"title": uuid.uuid4().hex}
    return Chats(questions(), fields={"structured_outputs": {"json": schema}})


def stops(count: int) -> Chats:
    texts = [f"{words(3, seed)}#" for seed in range(count)]
    return Chats(questions(), fields={"stop": texts, "bad_words": texts})


def documents(count: int) -> list[str]:
    return [words(5 + seed % 20, seed) for seed in range(count)]


FEATURES = {
    "prompt": Feature("{} words", 60, lambda n: Chats(questions(length=n), 1)),
    "reply": Feature("{} tokens", 10, lambda n: Chats(questions(), n)),
    "streams": Feature("{} chats at once", 2, lambda n: Chats(questions(n), cache_salt=None)),
    "history": Feature("{} turns, cached", 10, lambda n: Chats(history(n), cache_salt=None)),
    "tools": Feature("{} tools, cached", 5, tools),
    "grammar": Feature("A new schema of {} fields", 10, new_schema),
    "stops": Feature("{} stops and bad words", 6, stops),
    "logprobs": Feature("{} tokens, top 20", 10, lambda n: Chats(questions(), n, {"logprobs": 20})),
    "scoring": Feature(
        "{} words, top 5", 40, lambda n: Chats(questions(length=n), 1, {"prompt_logprobs": 5})
    ),
    "adapters": Feature(
        "{} chats at once", 2, lambda n: Chats(questions(n), adapters=ADAPTERS, cache_salt=None)
    ),
    "embed": Feature("{} texts", 20, lambda n: Texts(documents(n))),
    "rerank": Feature("{} texts", 20, lambda n: Texts(documents(n), words(5))),
    "warm": Feature("{} layers", 3, partial(Start, "model", is_cold=False)),
    "cold": Feature("{} layers", 3, partial(Start, "model", is_cold=True)),
    "gguf_warm": Feature("{} layers", 3, partial(Start, "gguf", is_cold=False)),
    "gguf_cold": Feature("{} layers", 3, partial(Start, "gguf", is_cold=True)),
}
