"""Mixed requests from many clients, a fifth of which disconnect: no hang, no leak, flat memory."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import psutil

from benchmarks import SMOL
from benchmarks.http_client import last_event
from tests.serving.processes import Server

HANG_S = 120
WORDS = ["river", "stone", "cloud", "ink", "north", "apple", "seven", "😀", "中文"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
EXTRAS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "seed": 1},
    {"n": 3},
    {"stop": [".", "the end"], "bad_words": ["river"]},
    {"frequency_penalty": 1, "cache_salt": "tenant"},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"top_k": -5},  # a bad request
]


def make_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    shared = "Answer in a few words, and be kind about it. " * rng.choice([0, 0, 4])
    text = shared + " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    body = {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    if rng.random() < 0.5:
        scoring = rng.choice([{}, {}, {"logprobs": 3}, {"logprobs": 1, "echo": True}])
        return "/v1/completions", body | scoring | {"prompt": text}
    tools = rng.choice([{}, {}, {}, {"tools": [TOOL], "tool_choice": "required"}])
    return "/v1/chat/completions", body | tools | {"messages": [{"role": "user", "content": text}]}


async def soak(
    server: Server, num_requests: int, num_clients: int
) -> tuple[Counter[str], list[int]]:
    """Returns how the requests ended, and the server's resident bytes after each tenth of them."""
    process, rng = psutil.Process(server.process.pid), random.Random(0)
    endings: Counter[str] = Counter()
    resident_bytes: list[int] = []
    numbers = iter(range(1, num_requests + 1))
    latency_s = 1.0

    async def client() -> None:
        nonlocal latency_s
        for number in numbers:
            path, body = make_request(rng)
            leaves, start_s, ending = number % 5 == 0, time.perf_counter(), "hung"
            if leaves:  # at any stage: queued, in its prompt, or decoding
                body, ending = {**body, "max_tokens": 400, "ignore_eos": True, "stop": None}, "left"
                body.pop("top_k", None)
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, latency_s) if leaves else HANG_S):
                    reply = await last_event(server.port, path, body)
                ending = "answered" if "error" not in reply else "failed"
                if body.get("top_k") == -5:
                    is_refusal = reply["error"]["type"] == "invalid_request_error"
                    ending = "refused" if is_refusal else "failed"
            if ending == "answered":
                latency_s += 0.05 * (time.perf_counter() - start_s - latency_s)
            endings[ending] += 1
            if endings.total() % (num_requests // 10) == 0:
                resident_bytes.append(process.memory_info().rss)

    await asyncio.gather(*(client() for _ in range(num_clients)))
    return endings, resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--num_blocks", type=int, default=128)
    args = parser.parse_args()
    with Server(args.model, f"--num_blocks={args.num_blocks}") as server:
        server.wait_until_healthy()
        start_s = time.perf_counter()
        endings, resident_bytes = asyncio.run(soak(server, args.requests, args.clients))
        server.wait_until_idle()
        print(f"{dict(endings)} in {time.perf_counter() - start_s:.0f} s")
        print(f"preemptions: {server.metric('vllm:num_preemptions_total'):.0f}")
        print(f"blocks held at the end: {server.metric('hloserve_kv_used_blocks'):.0f}")
        print("resident MB after each tenth:", *(f"{size / 1e6:.0f}" for size in resident_bytes))
        if endings["hung"] or endings["failed"] or "Traceback" in server.log():
            sys.exit(f"The soak failed. The server's log:\n{server.log()}")


if __name__ == "__main__":
    main()
