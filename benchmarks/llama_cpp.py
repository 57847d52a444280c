"""hloserve against llama.cpp, and optionally OpenVINO GenAI, in turns on the same cores.

docs/performance.md says how to make the --peers folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hloserve.common.machine import usable_cores

NEW_TOKENS = 64


@dataclass(frozen=True)
class Work:
    title: str
    target: float
    phase: str = "decode"
    model: str = "qwen3-0.6b"
    prompt_tokens: int = 1
    streams: int = 1
    quantization: str | None = None

    @property
    def gguf_type(self) -> str:
        return {None: "f16", "int8": "q8_0", "int4": "q4_0"}[self.quantization]

    @property
    def new_tokens(self) -> int:
        return NEW_TOKENS if self.phase == "decode" else 1


WORKS = {
    "decode": Work("Decode, one stream", 2.0),
    "prefill": Work("Prefill, 512 tokens", 1.15, "prefill", prompt_tokens=512),
    "streams": Work("Decode, 16 streams", 1.4, prompt_tokens=128, streams=16),
    "depth": Work("Decode at depth 2,048", 2.0, prompt_tokens=2048),
    "smol": Work("Decode, SmolLM2-135M", 1.5, model="smol"),
    "int8": Work("Decode, int8", 1.8, quantization="int8"),
    "int8_prefill": Work("Prefill, int8", 1.6, "prefill", prompt_tokens=512, quantization="int8"),
    "int4": Work("Decode, int4", 1.7, quantization="int4"),
    "int4_prefill": Work("Prefill, int4", 0, "prefill", prompt_tokens=512, quantization="int4"),
}


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def hloserve(work: Work, peers: Path, threads: int) -> float:
    """The whole engine, sampling with top-p."""
    flags = {"model": peers / work.model, "prompt_tokens": work.prompt_tokens, "threads": threads}
    flags |= {"max_tokens": work.new_tokens, "concurrency": work.streams, "top_p": 0.95}
    flags |= {"temperature": 1, "quantization": work.quantization}
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    report = output_of(sys.executable, "-m", "hloserve.cli.main", "bench", "--json", *given)
    return json.loads(report)[f"{work.phase}_tokens_per_s"]


def llama_cpp(work: Work, peers: Path, threads: int, flash_attention: str) -> float:
    """Its own benchmarks, which do no sampling."""
    common = [
        "-m",
        peers / f"{work.model}-{work.gguf_type}.gguf",
        "-t",
        threads,
        "-fa",
        flash_attention,
    ]
    if work.streams > 1:
        load = ["-npp", work.prompt_tokens, "-ntg", NEW_TOKENS, "-npl", work.streams, "-c", 4096]
        lines = output_of(
            peers / "bin/llama-batched-bench", *common, *load, "--output-format", "jsonl"
        )
        return json.loads(next(line for line in lines.splitlines() if "speed_tg" in line))[
            "speed_tg"
        ]
    load = ["-p", 0, "-n", NEW_TOKENS, "-d", work.prompt_tokens]
    if work.phase == "prefill":
        load = ["-p", work.prompt_tokens, "-n", 0]
    (result,) = json.loads(
        output_of(peers / "bin/llama-bench", *common, *load, "-r", 1, "-o", "json")
    )
    return result["avg_ts"]


def openvino(work: Work, peers: Path, threads: int, python: Path) -> float:
    script, gguf = (
        Path(__file__).with_name("openvino_peer.py"),
        peers / f"{work.model}-{work.gguf_type}.gguf",
    )
    report = output_of(python, script, gguf, threads, work.prompt_tokens, max(work.new_tokens, 2))
    return json.loads(report.splitlines()[-1])[work.phase]


def compare(work: Work, args: argparse.Namespace) -> str:
    """One row of the table. llama.cpp gets whichever attention is the faster for it."""
    flash = max(("on", "off"), key=lambda choice: llama_cpp(work, args.peers, args.threads, choice))
    rounds = []
    for _ in range(args.rounds):
        rates = [
            hloserve(work, args.peers, args.threads),
            llama_cpp(work, args.peers, args.threads, flash),
        ]
        if args.openvino_python and work.streams == 1:
            rates.append(openvino(work, args.peers, args.threads, args.openvino_python))
        rounds.append(rates)
    ours, *peers = zip(*rounds, strict=True)
    cells = [work.title, f"{statistics.median(ours):.1f}"]
    for theirs in peers:
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        cells.append(f"{statistics.median(theirs):.1f}")
        cells.append(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    cells.insert(4, f"{work.target}×" if work.target else "")
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--openvino_python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    args = parser.parse_args()
    extra = " OpenVINO | Ratio |" if args.openvino_python else ""
    print(f"| Tokens a second | hloserve | llama.cpp | Ratio | Target |{extra}")
    for name in args.only:
        print(compare(WORKS[name], args), flush=True)


if __name__ == "__main__":
    main()
