"""Throughput with a KV pool that fits a quarter of the load, against an ample pool."""

import argparse
import statistics
import time

import numpy as np

from benchmarks import SMOL
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 16, 384, 64


def tokens_per_s(session: Session) -> tuple[float, int]:
    """Generated tokens a second, and the preemptions. A new engine has an empty prefix cache."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(0, session.config.vocab_size, (REQUESTS, PROMPT_TOKENS)).tolist()
    with Engine(session, EngineOptions(speculative="off")) as engine:
        start = time.perf_counter()
        engine.generate([Request(p, SamplingParams(max_tokens=NEW_TOKENS)) for p in prompts])
        return REQUESTS * NEW_TOKENS / (time.perf_counter() - start), engine.stats().preemptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    bundle = resolve_bundle(arguments.model)
    with Session(bundle) as ample:
        load_blocks = REQUESTS * -(-(PROMPT_TOKENS + NEW_TOKENS) // ample.config.block_size)
        with Session(bundle, SessionOptions(num_blocks=load_blocks // 4)) as small:
            rounds = [(tokens_per_s(ample), tokens_per_s(small)) for _ in range(arguments.rounds)]
    for (ample_rate, _), (small_rate, preemptions) in rounds:
        print(f"ample {ample_rate:.1f}, small {small_rate:.1f} tokens/s; {preemptions} preemptions")
    print(f"ratio {statistics.median(small[0] / ample[0] for ample, small in rounds):.2f}")


if __name__ == "__main__":
    main()
