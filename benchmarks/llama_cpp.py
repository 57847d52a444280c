"""hloserve against llama.cpp, and optionally OpenVINO GenAI, in turns on the same cores.

docs/performance.md says how to make the --peers folder.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloserve.common.machine import usable_cores

NEW_TOKENS, CHAT_TOKENS = 64, 96
CHAT_PROMPTS = Path(__file__).with_name("chat_prompts.jsonl")
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PEER_DRAFT_TOKENS = 3
Q4_0, Q4_K_M, Q8_0 = ("int4", "q4_0"), ("int4", "q4_k_m"), ("int8", "q8_0")


@dataclass(frozen=True)
class Work:
    title: str
    model: str = "qwen3-0.6b"
    types: tuple[str | None, str] = (None, "f16")  # hloserve's quantization, and the GGUF's type
    phase: str = "decode"
    prompt_tokens: int = 1
    streams: int = 1
    chat_temperature: float | None = None  # for real prompts, with drafts as by default
    peer_drafts: bool = False
    same_file: bool = False  # hloserve reads the GGUF file too

    @property
    def new_tokens(self) -> int:
        return NEW_TOKENS if self.phase == "decode" else 1

    def gguf(self, peers: Path) -> Path:
        return peers / f"{self.model}-{self.types[1]}.gguf"


PREFILL: dict[str, Any] = {"phase": "prefill", "prompt_tokens": 512}
STREAMS: dict[str, Any] = {"prompt_tokens": 128, "streams": 16}
DEEP: dict[str, Any] = {"prompt_tokens": 2048}
CHAT: dict[str, Any] = {"prompt_tokens": 64, "chat_temperature": 0}
WORKS = {
    "chat": Work("Chat, greedy", "smol-1.7b", **CHAT),
    "chat_sampled": Work("Chat at 0.7", "smol-1.7b", prompt_tokens=64, chat_temperature=0.7),
    "chat_drafted": Work("Chat, greedy, both drafting", "smol-1.7b", **CHAT, peer_drafts=True),
    "undrafted": Work("Decode", "smol-1.7b"),
    "smol": Work("Decode", "smol"),
    "decode": Work("Decode"),
    "depth": Work("Decode at depth 2,048", **DEEP),
    "streams": Work("Decode, 16 streams", **STREAMS),
    "prefill": Work("Prefill", **PREFILL),
    "int8": Work("Decode", types=Q8_0),
    "int8_prefill": Work("Prefill", types=Q8_0, **PREFILL),
    "int4": Work("Decode", types=Q4_0),
    "int4_depth": Work("Decode at depth 2,048", types=Q4_K_M, **DEEP),
    "int4_prefill": Work("Prefill", types=Q4_0, **PREFILL),
    "8b_prefill": Work("Prefill", "qwen3-8b-slice", **PREFILL),
    "8b_int4": Work("Decode", "qwen3-8b-slice", Q4_K_M),
    "8b_int4_prefill": Work("Prefill", "qwen3-8b-slice", Q4_K_M, **PREFILL),
    "moe": Work("Decode", "qwen3-moe-slice", Q4_K_M),
    "moe_streams": Work("Decode, 16 streams", "qwen3-moe-slice", Q4_K_M, **STREAMS),
    "moe_prefill": Work("Prefill", "qwen3-moe-slice", Q4_K_M, **PREFILL),
    "gguf": Work("Decode", "smol-1.7b", (None, "q4_k_m"), same_file=True),
    "gguf_prefill": Work("Prefill", "smol-1.7b", (None, "q4_k_m"), **PREFILL, same_file=True),
    "gemma": Work("Decode", "gemma3-1b"),
    "gemma_prefill": Work("Prefill", "gemma3-1b", **PREFILL),
    "hybrid": Work("Decode", "qwen3.5-0.8b"),
    "hybrid_streams": Work("Decode, 16 streams", "qwen3.5-0.8b", **STREAMS),
    "hybrid_prefill": Work("Prefill", "qwen3.5-0.8b", **PREFILL),
}


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def output_of(*command: object) -> str:
    return run(*command).stdout


def hloserve(work: Work, peers: Path, threads: int) -> float:
    """The whole engine, sampling with top-p."""
    flags = {"model": peers / work.model, "prompt_tokens": work.prompt_tokens, "threads": threads}
    flags |= {"max_tokens": work.new_tokens, "concurrency": work.streams, "top_p": 0.95}
    flags |= {"temperature": 1, "quantization": work.types[0]}
    flags |= {"calibration": "none"}  # it changes the weights' values, and no speed
    flags |= {"model": work.gguf(peers)} if work.same_file else {}
    if work.chat_temperature is not None:
        flags |= {"prompt_tokens": None, "input": CHAT_PROMPTS, "max_tokens": CHAT_TOKENS}
        flags |= {"temperature": work.chat_temperature, "speculative": "auto"}
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    report = output_of(sys.executable, "-m", "hloserve.cli.main", "bench", "--json", *given)
    return json.loads(report)[f"{work.phase}_tokens_per_s"]


def llama_cpp(work: Work, peers: Path, threads: int, flash_attention: str) -> float:
    """Its own benchmarks, which do no sampling."""
    common = ["-m", work.gguf(peers), "-t", threads, "-fa", flash_attention]
    if work.peer_drafts:
        return llama_cpp_drafting(common, peers / f"{work.model}-q4_k_m.gguf", peers)
    if work.streams > 1:
        load = ["-npp", work.prompt_tokens, "-ntg", NEW_TOKENS, "-npl", work.streams, "-c", 4096]
        lines = output_of(
            peers / "bin/llama-batched-bench", *common, *load, "--output-format", "jsonl"
        )
        report = next(line for line in lines.splitlines() if "speed_tg" in line)
        return json.loads(report)["speed_tg"]
    load = ["-p", 0, "-n", NEW_TOKENS, "-d", work.prompt_tokens]
    if work.phase == "prefill":
        load = ["-p", work.prompt_tokens, "-n", 0]
    (result,) = json.loads(
        output_of(peers / "bin/llama-bench", *common, *load, "-r", 1, "-o", "json")
    )
    return result["avg_ts"]


def llama_cpp_drafting(common: list[object], draft: Path, peers: Path) -> float:
    """Greedy answers to the same prompts, in SmolLM2's template."""
    flags = ["-md", draft, "--spec-type", "draft-simple", "--spec-draft-n-max", PEER_DRAFT_TOKENS]
    flags += ["--temp", 0, "-n", CHAT_TOKENS, "-c", 512]
    tokens = seconds = 0.0
    for line in CHAT_PROMPTS.read_text().splitlines():
        prompt = TEMPLATE.format(json.loads(line))
        log = run(peers / "bin/llama-speculative-simple", *common, *flags, "-p", prompt).stderr
        ((count, taken_s),) = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)
        tokens, seconds = tokens + int(count), seconds + float(taken_s)
    return tokens / seconds


def openvino(work: Work, peers: Path, threads: int, python: Path) -> float:
    script, gguf = (Path(__file__).with_name("openvino_peer.py"), work.gguf(peers))
    report = output_of(python, script, gguf, threads, work.prompt_tokens, max(work.new_tokens, 2))
    return json.loads(report.splitlines()[-1])[work.phase]


def compare(work: Work, args: argparse.Namespace) -> str:
    """One row of the table. llama.cpp gets whichever attention is the faster in the first round."""
    flashes, rounds = ["auto"] if work.peer_drafts else ["on", "off"], []
    for _ in range(args.rounds):
        ours = hloserve(work, args.peers, args.threads)
        theirs, flash = max((llama_cpp(work, args.peers, args.threads, f), f) for f in flashes)
        flashes, rates = [flash], [ours, theirs]
        if args.openvino_python and work.streams == 1:
            rates.append(openvino(work, args.peers, args.threads, args.openvino_python))
        rounds.append(rates)
    our_rates, *peers = zip(*rounds, strict=True)
    cells = [
        work.model,
        "the same file" if work.same_file else work.types[0] or "exact",
        work.title,
        work.types[1].upper(),
        f"{statistics.median(our_rates):.1f}",
    ]
    for peer_rates in peers:
        ratios = sorted(a / b for a, b in zip(our_rates, peer_rates, strict=True))
        cells.append(f"{statistics.median(peer_rates):.1f}")
        cells.append(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})")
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
    print(f"| Model | Weights | Work | Against | hloserve | llama.cpp | Ratio |{extra}")
    for name in args.only:
        print(compare(WORKS[name], args), flush=True)


if __name__ == "__main__":
    main()
