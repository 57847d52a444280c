"""`hloserve bench`."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from absl import flags

from hloserve.cli.batch.columns import read_request
from hloserve.cli.batch.job import only_prompt
from hloserve.cli.batch.lines import open_input, read_lines
from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import framing, load_llm
from hloserve.common.errors import HloserveError
from hloserve.common.machine import peak_memory_bytes
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.peaks import measure_peaks
from hloserve.runtime.requests.outputs import Output
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Prompt

_DEFAULT_PROMPT_TOKENS, _DEFAULT_MAX_TOKENS = 512, 128
_WARM_UP_TOKENS = 32

Load = Sequence[tuple[Prompt, SamplingParams]]


@dataclass(frozen=True)
class Run:
    """Requests that were sent together: when each one's tokens came, in seconds since then."""

    prompt_tokens: int  # of them all
    token_times_s: list[list[float]]
    decode_bytes: int = 0  # that the kernels read after the last first token

    @property
    def prefill_s(self) -> float:
        return max(times[0] for times in self.token_times_s)

    @property
    def decode_s(self) -> float:
        return max(times[-1] for times in self.token_times_s) - self.prefill_s

    @property
    def num_decoded(self) -> int:
        """The tokens made after the last first token."""
        return int((np.concatenate(self.token_times_s) > self.prefill_s).sum())


def run(values: flags.FlagValues) -> None:
    if values.input and values.prompt_tokens:
        raise HloserveError("--input gives the prompts, so it takes no --prompt_tokens")
    if values.stop and not values.input:
        raise HloserveError(
            "random prompts get exactly --max_tokens tokens, so they take no --stop"
        )
    max_tokens = _DEFAULT_MAX_TOKENS if values.max_tokens is None else values.max_tokens
    fields, count = SAMPLING.given(values) | {"max_tokens": max_tokens}, values.concurrency
    drafts = values.speculative or ("auto" if values.draft_model else "off")
    with load_llm(values, speculative=drafts) as llm:
        if values.input:
            load = _read_load(values.input, llm, fields)
        else:
            load = _random_load(llm, values.prompt_tokens or _DEFAULT_PROMPT_TOKENS, count, fields)
        length = min(_WARM_UP_TOKENS, llm.session.config.max_model_len - 4)
        _measure(llm, _random_load(llm, length, count, fields | {"max_tokens": 4, "stop": ()}))
        llm.engine.wait_for_drafts()
        waves = [load[start : start + count] for start in range(0, len(load), count)]
        before, runs = llm.engine.stats(), [_measure(llm, wave) for wave in waves]
        report = {"model": values.model, "platform": llm.session.platform, "requests": len(load)}
        report["prompt_tokens"] = sum(run.prompt_tokens for run in runs) // len(load)
        report |= {"max_tokens": max_tokens, "concurrency": count}
        report |= _speeds(runs) | {"peak_memory_bytes": peak_memory_bytes()}
        drafted = llm.engine.stats().draft_tokens - before.draft_tokens
        accepted = llm.engine.stats().accepted_draft_tokens - before.accepted_draft_tokens
        report |= {
            "draft_tokens": drafted,
            "draft_acceptance": accepted / drafted if drafted else None,
        }
        if values.profile:
            with llm.session.profile() as times:
                _measure(llm, waves[0])
            seconds = ((label, each.seconds) for label, each in times.items())
            report["profile_s"] = dict(sorted(seconds, key=lambda item: -item[1]))
        if llm.session.platform == "cpu":
            report |= _shares(llm, runs, report["prefill_tokens_per_s"], values.threads)
    print(json.dumps(report, indent=2) if values.json else _table(report))


def _random_load(llm: LLM, length: int, count: int, fields: dict[str, Any]) -> Load:
    config, params = llm.session.config, replace(SamplingParams(**fields), ignore_eos=True)
    if (total := length + fields["max_tokens"]) > config.max_model_len:
        raise HloserveError(
            f"prompt_tokens and max_tokens come to {total:,}, but max_model_len is "
            f"{config.max_model_len:,}; lower them or raise --max_model_len"
        )
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(count, length))
    return [(prompt, params) for prompt in prompts.tolist()]


def _read_load(path: str, llm: LLM, defaults: dict[str, Any]) -> Load:
    load, frame = [], framing(llm)
    with open_input(path) as file:
        for line in read_lines(file):
            try:
                body = read_request(line.parse(), defaults)
                load.append((only_prompt(body, frame), body.sampling_params()))
                if body.sampling_params().n > 1 or body.max_tokens == 0:
                    raise HloserveError("bench times one reply a line; use --concurrency for more")
            except HloserveError as error:
                raise HloserveError(f"line {line.number} of {path}: {error}") from None
    if not load:
        raise HloserveError(f"--input {path} holds no request")
    return load


def _measure(llm: LLM, load: Load) -> Run:
    # A salt for each request rules out prefix hits, also with a --kv_cache_dir from an earlier run.
    jobs = [llm.jobs.build(*each, f"{time.time_ns()}/{i}") for i, each in enumerate(load)]
    times_s: list[list[float]] = [[] for _ in jobs]
    library, read_bytes = best_library(), []

    def observe(index: int, output: Output) -> None:
        if not times_s[index]:
            read_bytes.append(library.call("bytes_read"))
        times_s[index] += [time.perf_counter() - start_s] * len(output.token_ids)

    start_s = time.perf_counter()
    list(llm.submit(jobs, whole=True, observer=observe))
    prompt_tokens = sum(len(job.request.prompt_token_ids) for job in jobs)
    return Run(prompt_tokens, times_s, library.call("bytes_read") - read_bytes[-1])


def _speeds(runs: Sequence[Run]) -> dict[str, Any]:
    times_s = [times for run in runs for times in run.token_times_s]
    return {
        "prefill_tokens_per_s": _rate(runs, "prompt_tokens", "prefill_s"),
        "decode_tokens_per_s": _rate(runs, "num_decoded", "decode_s"),
        "first_token_ms": _percentiles([times[0] for times in times_s]),
        "inter_token_ms": _percentiles([b - a for times in times_s for a, b in pairwise(times)]),
    }


def _rate(runs: Sequence[Run], amount: str, seconds: str) -> float:
    total, total_s = (sum(getattr(run, name) for run in runs) for name in (amount, seconds))
    return total / total_s if total_s else 0.0


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}


def _shares(
    llm: LLM, runs: Sequence[Run], prefill_tokens_per_s: float, threads: int | None
) -> dict[str, float]:
    peaks, flops = measure_peaks(threads), prefill_tokens_per_s * llm.session.flops_per_token
    return {
        "peak_bytes_per_s": peaks.bytes_per_s,
        "peak_flops_per_s": peaks.flops_per_s,
        "decode_bandwidth_share": _rate(runs, "decode_bytes", "decode_s") / peaks.bytes_per_s,
        "prefill_flops_share": flops / peaks.flops_per_s,
    }


def _table(report: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return "  ".join(f"{p} {ms:,.1f} ms" for p, ms in report[name].items())

    load = "{requests} x ({prompt_tokens} + {max_tokens}) tokens, {concurrency} at once"
    rows = {
        "Load": load.format_map(report),
        "Prefill": f"{report['prefill_tokens_per_s']:,.1f} tokens/s",
        "Decode": f"{report['decode_tokens_per_s']:,.1f} tokens/s",
        "First token": spread("first_token_ms"),
        "Inter-token": spread("inter_token_ms"),
        "Peak memory": f"{report['peak_memory_bytes'] / 1e6:,.0f} MB",
    }
    if report["draft_tokens"]:
        rows["Drafts"] = "{draft_acceptance:.0%} of {draft_tokens:,} accepted".format_map(report)
    if "peak_bytes_per_s" in report:
        gflops, gb = report["peak_flops_per_s"] / 1e9, report["peak_bytes_per_s"] / 1e9
        rows["Prefill"] += f", {report['prefill_flops_share']:.0%} of {gflops:,.0f} GFLOP/s"
        rows["Decode"] += f", {report['decode_bandwidth_share']:.0%} of {gb:,.1f} GB/s"
    total_s = sum(report.get("profile_s", {}).values()) or 1
    for name, seconds in report.get("profile_s", {}).items():
        rows[f"  {name}"] = f"{seconds:8.3f} s  {seconds / total_s:4.0%}"
    return "\n".join(f"{name:<20}{text}" for name, text in rows.items())
