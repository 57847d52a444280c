"""The share of a decode step spent outside the compiled program, with top-p sampling on."""

import argparse
import itertools
import statistics
import time
from typing import Any
from unittest import mock

from benchmarks import SMOL
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session
from hloserve.runtime.execution import pjrt

STEPS = 64


def measure(session: Session, streams: int, temperature: float) -> tuple[float, float]:
    """The median seconds of a step, and of the gap between two runs of the program."""
    spans, execute = [], pjrt.execute

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        outputs = execute(*arguments)
        outputs[0][0].block_until_ready()
        spans.append((start, time.perf_counter()))
        return outputs

    params = SamplingParams(max_tokens=STEPS, temperature=temperature, top_p=0.9)
    with (
        mock.patch.object(pjrt, "execute", timed),
        Engine(session, EngineOptions(speculative="off")) as engine,
    ):
        engine.generate([Request([stream + 1] * 8, params) for stream in range(streams)])
    pairs = list(itertools.pairwise(spans[1:]))
    step_s = statistics.median(after[0] - before[0] for before, after in pairs)
    return step_s, statistics.median(after[0] - before[1] for before, after in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    with Session(resolve_bundle(parser.parse_args().model)) as session:
        for streams in (1, 16):
            for name, temperature in (("greedy", 0), ("peaked", 0.02), ("flat", 5)):
                step_s, host_s = measure(session, streams, temperature)
                print(
                    f"{streams:>2} streams, {name:>6}: step {step_s * 1e3:.2f} ms, "
                    f"host {host_s * 1e3:.2f} ms ({host_s / step_s:.1%})"
                )


if __name__ == "__main__":
    main()
