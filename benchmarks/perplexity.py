"""What quantisation costs real SmolLM2 on a text, in hloserve and in llama.cpp.

Both score the second half of each 512-token chunk, which is llama-perplexity's method.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.gguf_error import CHUNK, logits
from benchmarks.llama_cpp import run
from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.session import Session
from tests.models.greedy import log_softmax

FORMS = {None: "f16", "int8": "q8_0", "int4": "q4_0"}


def hloserve(bundle: Path, chunks: np.ndarray, quantization: str | None) -> float:
    losses = []
    with Session(bundle, SessionOptions(quantization=quantization, calibration="none")) as session:
        for ids in chunks:
            logprobs, targets = log_softmax(logits(session, ids[None])), ids[CHUNK // 2 + 1 :]
            losses += list(-logprobs[range(len(targets)), targets])
    return float(np.exp(np.mean(losses, dtype=float)))


def llama_cpp(peers: Path, text: Path, count: int, gguf_type: str) -> float:
    flags = ["-m", peers / f"smol-{gguf_type}.gguf", "-f", text, "-c", CHUNK, "--chunks", count]
    log = run(peers / "bin/llama-perplexity", *flags, "--no-escape")
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=24)
    args = parser.parse_args()
    bundle = resolve_bundle(str(args.peers / "smol"))
    ids = (
        Tokenizer.from_file(str(bundle / "tokenizer.json")).encode(args.text.read_text("utf-8")).ids
    )
    chunks = np.reshape(ids[: args.chunks * CHUNK], (args.chunks, CHUNK))
    rows = [
        (hloserve(bundle, chunks, ours), llama_cpp(args.peers, args.text, args.chunks, theirs))
        for ours, theirs in FORMS.items()
    ]
    for (ours, theirs), (a, b) in zip(FORMS.items(), rows, strict=True):
        print(f"hloserve {ours or 'bf16'}: {a:.4f} ({a / rows[0][0] - 1:+.2%})", end="; ")
        print(f"llama.cpp {theirs}: {b:.4f} ({b / rows[0][1] - 1:+.2%})")


if __name__ == "__main__":
    main()
