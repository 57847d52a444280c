"""`hloserve bench`."""

import json
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import load_llm
from hloserve.common.errors import HloserveError
from hloserve.common.machine import peak_memory_bytes
from hloserve.runtime.requests.outputs import Output
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.llm import LLM

_DEFAULT_MAX_TOKENS = 128
_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Run:
    """When each request's tokens came, in seconds since all were sent."""

    prompt_tokens: int
    token_times_s: list[list[float]]

    @property
    def prefill_s(self) -> float:
        return max(times[0] for times in self.token_times_s)

    @property
    def decode_s(self) -> float:
        return max(times[-1] for times in self.token_times_s) - self.prefill_s

    def decoded(self) -> list[list[int]]:
        """For each request, the context length at each token made after the last first token."""
        prefill_s = self.prefill_s
        return [
            [self.prompt_tokens + i for i, at_s in enumerate(times) if at_s > prefill_s]
            for times in self.token_times_s
        ]


def run(values: flags.FlagValues) -> None:
    if values.stop:
        raise HloserveError("bench makes exactly --max_tokens tokens, so it takes no --stop")
    max_tokens = _DEFAULT_MAX_TOKENS if values.max_tokens is None else values.max_tokens
    params = replace(
        SamplingParams(**SAMPLING.given(values)), max_tokens=max_tokens, ignore_eos=True
    )
    random, length, count = np.random.default_rng(0), values.prompt_tokens, values.concurrency
    with load_llm(values) as llm:
        config = llm.session.config
        if length + max_tokens > config.max_model_len:
            raise HloserveError(
                f"prompt_tokens and max_tokens come to {length + max_tokens:,}, but max_model_len "
                f"is {config.max_model_len:,}; lower them or raise --max_model_len"
            )

        def prompts(length: int) -> list[list[int]]:
            return random.integers(config.vocab_size, size=(count, length)).tolist()

        _measure(llm, prompts(min(length, _WARM_UP_TOKENS)), replace(params, max_tokens=4))
        measured = _measure(llm, prompts(length), params)
        report = {"model": values.model, "prompt_tokens": length, "max_tokens": max_tokens}
        report |= {"concurrency": count, "platform": llm.session.platform}
        report |= _speeds(measured) | {"peak_memory_bytes": peak_memory_bytes()}
        if values.profile:
            with llm.session.profile() as seconds:
                _measure(llm, prompts(length), params)
            report["profile_s"] = dict(sorted(seconds.items(), key=lambda item: -item[1]))
        if llm.session.platform == "cpu":
            report |= _shares(llm, measured, report["prefill_tokens_per_s"], values.threads)
    print(json.dumps(report, indent=2) if values.json else _table(report))


def _measure(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> Run:
    # A salt for each request rules out prefix hits, also with a --kv_cache_dir from an earlier run.
    jobs = [llm.jobs.build(ids, params, f"{time.time_ns()}/{i}") for i, ids in enumerate(prompts)]
    times_s: list[list[float]] = [[] for _ in jobs]

    def observe(index: int, output: Output) -> None:
        times_s[index] += [time.perf_counter() - start_s] * len(output.token_ids)

    start_s = time.perf_counter()
    list(llm.submit(jobs, whole=True, observer=observe))
    return Run(len(prompts[0]), times_s)


def _speeds(run: Run) -> dict[str, Any]:
    decoded = sum(map(len, run.decoded()))
    gaps_s = [after - before for times in run.token_times_s for before, after in pairwise(times)]
    return {
        "prefill_tokens_per_s": run.prompt_tokens * len(run.token_times_s) / run.prefill_s,
        "decode_tokens_per_s": decoded / run.decode_s if decoded else 0.0,
        "first_token_ms": _percentiles([times[0] for times in run.token_times_s]),
        "inter_token_ms": _percentiles(gaps_s),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}


def _shares(
    llm: LLM, run: Run, prefill_tokens_per_s: float, threads: int | None
) -> dict[str, float]:
    """A decode step reads the weights once, and the KV of every running request."""
    from hloserve.kernels.cpu.peaks import measure_peaks

    session, peaks, decoded = llm.session, measure_peaks(threads), run.decoded()
    kv_token_bytes = sum(session.config.slice_byte_size) / session.config.block_size
    steps = max(*map(len, decoded), sum(map(len, decoded)) / session.config.max_num_seqs)
    read_bytes = steps * session.weight_bytes + kv_token_bytes * sum(map(sum, decoded))
    return {
        "peak_bytes_per_s": peaks.bytes_per_s,
        "peak_flops_per_s": peaks.flops_per_s,
        "decode_bandwidth_share": read_bytes / run.decode_s / peaks.bytes_per_s if steps else 0.0,
        "prefill_flops_share": prefill_tokens_per_s * session.flops_per_token / peaks.flops_per_s,
    }


def _table(report: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return "  ".join(f"{p} {ms:,.1f} ms" for p, ms in report[name].items())

    rows = {
        "Load": "{concurrency} x ({prompt_tokens} + {max_tokens}) tokens".format_map(report),
        "Prefill": f"{report['prefill_tokens_per_s']:,.1f} tokens/s",
        "Decode": f"{report['decode_tokens_per_s']:,.1f} tokens/s",
        "First token": spread("first_token_ms"),
        "Inter-token": spread("inter_token_ms"),
        "Peak memory": f"{report['peak_memory_bytes'] / 1e6:,.0f} MB",
    }
    if "peak_bytes_per_s" in report:
        gflops, gb = report["peak_flops_per_s"] / 1e9, report["peak_bytes_per_s"] / 1e9
        rows["Prefill"] += f", {report['prefill_flops_share']:.0%} of {gflops:,.0f} GFLOP/s"
        rows["Decode"] += f", {report['decode_bandwidth_share']:.0%} of {gb:,.1f} GB/s"
    total_s = sum(report.get("profile_s", {}).values()) or 1
    for name, seconds in report.get("profile_s", {}).items():
        rows[f"  {name}"] = f"{seconds:8.3f} s  {seconds / total_s:4.0%}"
    return "\n".join(f"{name:<20}{text}" for name, text in rows.items())
