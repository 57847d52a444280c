"""What one request costs the others: a long prompt, and hooks that are dear on the host."""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks import SMOL
from hloserve import LLM, SamplingParams, StructuredOutputs
from hloserve.runtime import Output
from hloserve.runtime.execution.batch import BatchRow

LONG_TOKENS, SHORT_TOKENS, BYSTANDER_TOKENS = 6000, 16, 128
ENDLESS: dict[str, Any] = {"max_tokens": 2000, "ignore_eos": True, "seed": 0}
RANDOM = np.random.default_rng(0)


def tokens(count: int) -> list[int]:
    return RANDOM.integers(100, 40_000, count).tolist()


def whole_steps_s(llm: LLM) -> float:
    """The long prompt in the largest steps there are, with no scheduler."""
    config, prompt = llm.session.config, tokens(LONG_TOKENS)
    size, blocks = config.max_num_batched_tokens, range(-(-LONG_TOKENS // config.block_size))
    start_s = time.perf_counter()
    for start in range(0, LONG_TOKENS, size):
        llm.session.run([BatchRow(prompt[start : start + size], start, blocks, 0)])
    return time.perf_counter() - start_s


def first_token_s(llm: LLM, length: int) -> float:
    start_s = time.perf_counter()
    llm.generate(tokens(length), SamplingParams(max_tokens=1))
    return time.perf_counter() - start_s


def worst_first_token_s(llm: LLM) -> float:
    """Short requests come all along the prompt, each just after one of its own steps has begun."""
    waits_s = []
    with llm.stream(tokens(LONG_TOKENS), SamplingParams(max_tokens=1)):
        time.sleep(0.01)
        while llm.engine.stats().running:
            waits_s.append(first_token_s(llm, SHORT_TOKENS))
            time.sleep(0.01)
    return max(waits_s)


def longest_gap_s(llm: LLM) -> float:
    times_s = []

    def observe(index: int, output: Output) -> None:
        times_s.append(time.perf_counter())

    job = llm.jobs.build(tokens(SHORT_TOKENS), SamplingParams(**ENDLESS))
    with llm.submit([job], whole=True, observer=observe):
        first_token_s(llm, LONG_TOKENS)
        return max(after - before for before, after in pairwise(times_s[:]))


def long_prompt(llm: LLM) -> dict[str, float]:
    whole_s, alone_s = whole_steps_s(llm), first_token_s(llm, LONG_TOKENS)
    return {
        "The prompt alone, over its time in whole steps": alone_s / whole_s,
        "A short request's first token, over the prompt's time": worst_first_token_s(llm) / alone_s,
        "A stream's longest gap, over the prompt's time": longest_gap_s(llm) / alone_s,
    }


def bystander_s(llm: LLM, prompt: list[int], other: SamplingParams) -> float:
    params = SamplingParams(max_tokens=BYSTANDER_TOKENS, ignore_eos=True)
    with llm.submit([llm.jobs.build(prompt, other)], whole=True):
        time.sleep(2)  # a grammar's cost grows with its reply
        start_s = time.perf_counter()
        llm.generate(tokens(SHORT_TOKENS), params)
        return time.perf_counter() - start_s


def hooks(llm: LLM) -> dict[str, float]:
    (word,) = llm.tokenizer.encode(" a", add_special_tokens=False)
    repeats = {"logit_bias": {word: 100}}
    ambiguous = StructuredOutputs(grammar="start: s\ns: s s | s s s | /[a-z ]/")
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "an ambiguous grammar": ({"min_tokens": 2000}, {"structured_outputs": ambiguous}),
        "1,024 bad words, n=64": (
            repeats | {"n": 64},
            {"bad_words": [" a" * (1 + i // 2) + " " + "bc"[i % 2] for i in range(1020)]},
        ),
        "64 stops that nearly match": (
            repeats,
            {"stop": [" a" * (200 + i) + "!" + " a" * 200 for i in range(64)]},
        ),
    }
    ratios = {}
    for name, (size, extra) in cases.items():
        plain_s, dear_s = (
            bystander_s(llm, [word] * 8, SamplingParams(**ENDLESS | size | more))
            for more in ({}, extra)
        )
        ratios[f"A bystander's speed beside {name}, over that beside none"] = plain_s / dear_s
    return ratios


def main() -> None:
    kinds: dict[str, Callable[[LLM], dict[str, float]]] = {"prompt": long_prompt, "hooks": hooks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with LLM(args.model, enable_prefix_caching=False) as llm:
        rounds = [kinds[args.kind](llm) for _ in range(args.rounds)]
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        print(f"{statistics.median(values):6.3f} ({min(values):.3f} to {max(values):.3f})  {name}")


if __name__ == "__main__":
    main()
