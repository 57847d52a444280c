"""The longest pause in a stream while another client sends a body of nearly 8 MiB."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks import SMOL
from hloserve.serving.limits import MAX_BODY_BYTES, MAX_BODY_STRUCTURES, MAX_BODY_VALUES
from tests.serving.processes import Server

_BYTES = MAX_BODY_BYTES - 200
_VALUES, _FIELDS = MAX_BODY_VALUES - 20, MAX_BODY_STRUCTURES - 20  # just within the limits
_BODIES: dict[str, dict[str, Any]] = {
    "no large body": {},
    "text": {"messages": [{"role": "user", "content": "ab " * (_BYTES // 3)}]},
    "escaped text": {"messages": [{"role": "user", "content": '"\\' * (_BYTES // 4)}]},
    "token ids": {"prompt": [1] * (_BYTES // 2)},
    "objects": {"x": [{"a": "bcd", "e": 1}] * (_BYTES // 18)},
    "fields": {"x": {f"{i:x}": 0 for i in range(_BYTES // 11)}},
    "the most ids allowed": {"prompt": [1000] * _VALUES},
    "the most fields allowed": {"x": {f"{i:050x}": 0 for i in range(_FIELDS)}},
}


def longest_pause_s(server: Server, path: str, data: bytes) -> float:
    body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with (
        closing(server.send("/v1/completions", body | {"return_token_ids": True})) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        events = filter(bytes.strip, connection.getresponse())
        next(events)
        sending, pauses_s = pool.submit(server.call, path, data), [0.0]
        while not sending.done() or len(pauses_s) < 10:
            start_s = time.perf_counter()
            next(events)
            pauses_s.append(time.perf_counter() - start_s)
    return max(pauses_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Server(args.model, "--speculative=off", "--num_blocks=512") as server:
        for name, fields in _BODIES.items():
            path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
            body = {"prompt": "a", "max_tokens": 1} | fields
            data = json.dumps(body, separators=(",", ":")).encode()
            pauses_s = [longest_pause_s(server, path, data) for _ in range(args.rounds)]
            print(f"{name:>24}: {1000 * statistics.median(pauses_s):.0f} ms")


if __name__ == "__main__":
    main()
