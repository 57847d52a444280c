"""Throughput of streamed completions over HTTP, against the same batch through the Python API."""

import argparse
import asyncio
import statistics
import time
import uuid

from benchmarks.http_client import last_event
from hloserve import LLM, SamplingParams
from tests.serving.processes import Server


async def over_http(port: int, prompts: list[str], max_tokens: int) -> int:
    body = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, "cache_salt": uuid.uuid4().hex}
    calls = (last_event(port, "/v1/completions", body | {"prompt": text}) for text in prompts)
    return sum(event["usage"]["completion_tokens"] for event in await asyncio.gather(*calls))


def in_python(llm: LLM, prompts: list[str], max_tokens: int) -> int:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
    results = llm.generate(prompts, params, cache_salt=uuid.uuid4().hex, progress=False)
    return sum(len(result.token_ids) for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    prompts = [f"Story {number}. Once upon a time there was" for number in range(args.streams)]
    with LLM(args.model) as llm, Server(args.model) as server:
        ways = {
            "Python": lambda count: in_python(llm, prompts, count),
            "HTTP": lambda count: asyncio.run(over_http(server.port, prompts, count)),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for run in ways.values():
            run(4)
        for number in range(args.rounds):
            for name in sorted(ways, reverse=number % 2 == 1):
                start_s = time.perf_counter()
                rates[name].append(ways[name](args.max_tokens) / (time.perf_counter() - start_s))
    for name, values in rates.items():
        print(f"{name:>6}: {statistics.median(values):.1f} tokens/s")
    ratios = [http / python for http, python in zip(rates["HTTP"], rates["Python"], strict=True)]
    print(f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
