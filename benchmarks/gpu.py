"""Accuracy, same-bits and speed on the best device present, against its peaks and transformers.

It needs no network. Each measurement has a process of its own, since JAX and torch would each keep
the device's memory. The checkpoints and bundles go under $TMPDIR: 33 GB for qwen3-8b.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.random_checkpoint import SHAPES, write_random_checkpoint
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Request, SamplingParams, Session
from hloserve.runtime.requests.outputs import Output, TokenLogprobs

ROUNDS = 3
CROWD = 16
NO_CACHE = EngineOptions(enable_prefix_caching=False)


@dataclass(frozen=True)
class Load:
    prefill_tokens: int = 2048
    prompt_tokens: int = 128  # before a decode
    decode_tokens: int = 128
    peak_side: int = 8192  # of the matrices that measure the peaks


@dataclass(frozen=True)
class Speed:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Served:
    speed: Speed
    reply: tuple[TokenLogprobs, ...]  # greedy, after `prompt(load.prompt_tokens)`
    same_bits: dict[str, bool]
    flops_per_token: int
    kv_bytes_per_token: float


def prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def median_s(run: Callable[[], object]) -> float:
    times_s = []
    for _ in range(1 + ROUNDS):
        start_s = time.perf_counter()
        run()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[1:])


def measure_speed(generate: Callable[[list[int], int], object], load: Load) -> Speed:
    """Wall time of one greedy stream. A decode's time leaves out its first token's."""
    long, short = prompt(load.prefill_tokens), prompt(load.prompt_tokens)
    prefill_s, first_s = median_s(lambda: generate(long, 1)), median_s(lambda: generate(short, 1))
    decode_s = median_s(lambda: generate(short, 1 + load.decode_tokens)) - first_s
    return Speed(load.prefill_tokens / prefill_s, load.decode_tokens / decode_s)


def measure_peaks(load: Load) -> tuple[str, float, float]:
    """The device's name, the bytes a second that it reads, and its bf16 operations a second."""

    def rate(work: int, run: Callable[..., jax.Array], *operands: jax.Array) -> float:
        seconds = median_s(lambda: jax.block_until_ready([run(*operands) for _ in range(20)]))
        return 20 * work / seconds

    side = load.peak_side
    memory = jnp.ones((16 * side, side), jnp.float32)
    # Random, since a device draws less power on constants and so runs faster.
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    return (
        jax.devices()[0].device_kind,
        rate(memory.nbytes, jax.jit(lambda x: x.sum(axis=1)), memory),
        rate(2 * side**3, jax.jit(lambda a, b: a @ b.T), matrix, matrix),
    )


def run_hloserve(checkpoint: Path, load: Load) -> Served:
    options = SessionOptions(max_model_len=2 * load.prefill_tokens, max_num_seqs=CROWD)
    with Session(resolve_bundle(str(checkpoint)), options) as session:
        with Engine(session, NO_CACHE) as engine:

            def generate(token_ids: list[int], count: int) -> None:
                params = SamplingParams(max_tokens=count, temperature=0)
                answer(engine, [Request(token_ids, params)])

            speed = measure_speed(generate, load)
            params = SamplingParams(max_tokens=load.decode_tokens, temperature=0, logprobs=1)
            asked = Request(prompt(load.prompt_tokens), params)
            others = [Request(prompt(7 * seed, seed), params) for seed in range(1, CROWD)]
            reply = answer(engine, [asked]).logprobs
            assert reply
            again = {"alone": answer(engine, [asked]), "batched": answer(engine, [*others, asked])}
        with Engine(session) as engine:
            answer(engine, [asked])
            again["after a cache hit"] = answer(engine, [asked])
        config = session.config
        same_bits = {name: output.logprobs == reply for name, output in again.items()}
        kv_bytes = sum(config.slice_byte_size) / config.block_size
        return Served(speed, reply, same_bits, session.flops_per_token, kv_bytes)


def answer(engine: Engine, requests: list[Request]) -> Output:
    """The last request's output."""
    (output,) = engine.generate(requests)[-1]
    if output.error:
        raise output.error
    return output


def run_reference(checkpoint: Path, text: list[int]) -> list[tuple[float, int]]:
    """For each token but the first: its log-probability, and the likeliest token in its place."""
    options = SessionOptions(
        max_model_len=len(text),
        max_num_seqs=1,
        max_num_batched_tokens=64,
        disable_passes=("lower_to_kernels",),
    )
    request = Request(text, SamplingParams(max_tokens=0, prompt_logprobs=1))
    with Session(resolve_bundle(str(checkpoint)), options) as session, Engine(session) as engine:
        scored = answer(engine, [request]).prompt_logprobs
    return [(each.logprob, each.top[0][0]) for each in scored or ()]


def run_transformers(checkpoint: Path, load: Load, text: list[int]) -> tuple[str, Speed, list]:
    """Its device, its speed, and the same scores as `run_reference`."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).to(device)

    def generate(token_ids: list[int], count: int) -> None:
        ids = torch.tensor([token_ids], device=device)
        model.generate(ids, max_new_tokens=count, do_sample=False).cpu()

    with torch.inference_mode():
        logprobs = model(torch.tensor([text[:-1]], device=device)).logits[0].float().log_softmax(-1)
        own, best = logprobs[range(len(logprobs)), text[1:]].tolist(), logprobs.argmax(-1).tolist()
        return device, measure_speed(generate, load), list(zip(own, best, strict=True))


def in_new_process[T](run: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def agreement(reply: tuple[TokenLogprobs, ...], scored: list[tuple[float, int]]) -> str:
    pairs = list(zip(reply, scored[-len(reply) :], strict=True))
    errors = [abs(own.logprob - logprob) for own, (logprob, _) in pairs]
    same = sum(own.token_id == best for own, (_, best) in pairs)
    return (
        f"log-probabilities differ by {statistics.mean(errors):.4f} (at most {max(errors):.4f}); "
        f"{same} of {len(pairs)} greedy tokens agree"
    )


def report(shape: str, folder: Path, load: Load, bytes_per_s: float, flops_per_s: float) -> None:
    def show(name: str, text: str) -> None:
        print(f"{shape:<11}{name:<22}{text}", flush=True)

    weight_bytes = in_new_process(write_random_checkpoint, folder, shape)
    served = in_new_process(run_hloserve, folder, load)
    prefill, decode = served.speed.prefill_tokens_per_s, served.speed.decode_tokens_per_s
    kv_bytes = served.kv_bytes_per_token * (load.prompt_tokens + load.decode_tokens / 2)
    bandwidth_share = decode * (weight_bytes + kv_bytes) / bytes_per_s
    flops_share = prefill * served.flops_per_token / flops_per_s
    show("decode", f"{decode:,.1f} tokens/s, {bandwidth_share:.0%} of memory bandwidth")
    show("prefill", f"{prefill:,.0f} tokens/s, {flops_share:.0%} of bf16 peak")
    show(
        "same bits", ", ".join(f"{k}: {'yes' if v else 'no'}" for k, v in served.same_bits.items())
    )

    text = prompt(load.prompt_tokens) + [each.token_id for each in served.reply]
    show(
        "against reference ops",
        agreement(served.reply, in_new_process(run_reference, folder, text)),
    )
    device, baseline, scored = in_new_process(run_transformers, folder, load, text)
    show("against transformers", agreement(served.reply, scored))
    show(
        f"transformers on {device}",
        f"decode {baseline.decode_tokens_per_s:,.1f} tokens/s "
        f"(hloserve is {decode / baseline.decode_tokens_per_s:.2f} x), "
        f"prefill {baseline.prefill_tokens_per_s:,.0f} tokens/s "
        f"({prefill / baseline.prefill_tokens_per_s:.2f} x)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-8b"])
    shapes = parser.parse_args().shapes
    load = Load()
    if shapes == ["tiny"]:  # only checks this script, on any machine
        load = replace(load, prefill_tokens=128, prompt_tokens=40, decode_tokens=16, peak_side=256)
    device, *peaks = in_new_process(measure_peaks, load)
    print(f"{device}: measured {peaks[0] / 1e9:,.0f} GB/s and {peaks[1] / 1e12:,.2f} bf16 TFLOP/s")
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            os.environ["HLOSERVE_CACHE_DIR"] = cache
            report(shape, Path(folder), load, *peaks)


if __name__ == "__main__":
    main()
