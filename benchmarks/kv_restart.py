"""Time to the first token of a long prompt in a new process, without and with its saved KV."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import SMOL
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session


def first_token_s(bundle: Path, folder: Path, num_tokens: int) -> float:
    with Session(bundle) as session, Engine(session, EngineOptions(kv_cache_dir=folder)) as engine:
        prompt = np.random.default_rng(0).integers(0, session.config.vocab_size, num_tokens)
        ((output,),) = engine.generate([Request(prompt.tolist(), SamplingParams(max_tokens=1))])
    assert output.timings and output.timings.first_token_s
    return output.timings.first_token_s - output.timings.arrived_s


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    bundle = resolve_bundle(arguments.model)

    def in_new_process(folder: Path) -> float:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(first_token_s, (bundle, folder, arguments.tokens))

    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as name:
            cold_s, restarted_s = in_new_process(Path(name)), in_new_process(Path(name))
            drop_from_page_cache(Path(name))
            rounds.append((cold_s, restarted_s, in_new_process(Path(name))))
    cold_s, restarted_s, uncached_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"cold {cold_s:.3f} s")
    print(f"after a restart {restarted_s:.3f} s: ratio {cold_s / restarted_s:.1f}")
    print(f"and with the files out of memory {uncached_s:.3f} s: ratio {cold_s / uncached_s:.1f}")


if __name__ == "__main__":
    main()
