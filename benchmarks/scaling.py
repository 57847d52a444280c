"""Counts the tasks that a decode step offers 32 threads, and predicts its speed on more cores.

The prediction is Amdahl's law on this machine's times. It takes memory to keep up with the cores,
and handing over a loop to cost what it does here.
"""

import argparse
import time
from pathlib import Path

from hloserve.common.machine import usable_cores
from hloserve.hlo_tools import SessionOptions
from hloserve.kernels.cpu.library import KernelTime
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session

THREADS, STEPS = 32, 32
UNDRAFTED = EngineOptions(speculative="off")


def decode(
    bundle: Path, options: SessionOptions, depth: int
) -> tuple[float, dict[str, KernelTime]]:
    """The whole engine's time for a token, and the kernels' times for all of them."""
    prompt = [token % 256 for token in range(depth + 1)]
    with Session(bundle, options) as session, Engine(session, UNDRAFTED) as engine:
        engine.generate([Request(prompt, SamplingParams(max_tokens=2))])
        # All but the last token of the prompt is now a prefix hit.
        params = SamplingParams(max_tokens=STEPS, top_p=0.95, ignore_eos=True)
        with session.profile() as kernels:
            start_s = time.perf_counter()
            engine.generate([Request(prompt, params)])
            return (time.perf_counter() - start_s) / STEPS, kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--depth", type=int, default=512, help="a multiple of the block size")
    args = parser.parse_args()
    bundle, cores = resolve_bundle(args.model), usable_cores()
    (step_s, kernels), (_, counted) = (
        decode(bundle, SessionOptions(threads=threads, quantization=args.quantization), args.depth)
        for threads in (cores, THREADS)
    )
    for name, kernel in kernels.items():
        share = kernel.seconds / STEPS / step_s
        print(f"{name:28}{share:7.1%} of the step {counted[name].fewest_tasks:5} tasks")
    shared_s = sum(kernel.shared_seconds for kernel in kernels.values()) / STEPS
    print(
        f"{1e3 * step_s:.1f} ms a token on {cores} cores, {1 - shared_s / step_s:.1%} of it serial"
    )
    for count in (8, 16, THREADS):
        speed_up = step_s / (step_s - shared_s + shared_s * cores / count)
        print(f"Predicted for {count} cores: {speed_up:.1f}×")


if __name__ == "__main__":
    main()
