"""Each GGUF type in hloserve and in llama.cpp, on the same file of random blocks.

A file has five layers of SmolLM2-1.7B and a tiny vocabulary, so one type takes all the time.
Neither engine samples. Files stay in --folder, so a second run only times.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.llama_cpp import output_of
from hloserve.common.machine import usable_cores
from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from tests.checkpoints import VOCAB_SIZE, write_tokenizer
from tests.gguf_files import finish, metadata
from tests.quantized import GGUF_TYPES, random_rows

LAYERS, WIDTH, INNER, PROMPT, NEW = 5, 2048, 8192, 256, 48
CONFIG: dict[str, Any] = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
}
CONFIG |= {"num_attention_heads": 32, "max_position_embeddings": 1024, "rms_norm_eps": 1e-5}
SHAPES = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
SHAPES |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}


def write_file(path: Path, type: str) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    kind, ones = gguf.GGMLQuantizationType[type], np.ones(WIDTH, np.float32)
    matrices = {name: random_rows(type, shape, random, 1 / 16) for name, shape in SHAPES.items()}
    table = random_rows(type, (VOCAB_SIZE, WIDTH), random)
    writer.add_tensor("token_embd.weight", table, raw_dtype=kind)
    writer.add_tensor("output_norm.weight", ones)
    for layer in range(LAYERS):
        for name, rows in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", rows, raw_dtype=kind)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
    write_tokenizer(path.parent)
    keys = metadata("llama", CONFIG, path.parent)
    for key in [key for key in keys if isinstance(keys[key], int)]:  # llama.cpp wants them unsigned
        writer.add_uint32(key, keys.pop(key))
    finish(writer, keys)


def hloserve(session: Session) -> tuple[float, float]:
    blocks = range(2 * PROMPT // session.config.block_size)

    def seconds(rows: list[BatchRow]) -> float:
        start = time.perf_counter()
        for row in rows:
            session.run([row]).block_until_ready()
        return time.perf_counter() - start

    prompt = [BatchRow(list(range(PROMPT)), 0, blocks, 1)]
    steps = [BatchRow([7], position, blocks, 1) for position in range(NEW)]
    seconds(prompt + steps[:1])
    return PROMPT / seconds(prompt), NEW / seconds(steps)


def llama_cpp(path: Path, peers: Path) -> list[float]:
    load = ["-t", usable_cores(), "-p", PROMPT, "-n", NEW, "-r", 1, "-o", "json"]
    return [
        run["avg_ts"] for run in json.loads(output_of(peers / "bin/llama-bench", "-m", path, *load))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--types", nargs="+", choices=GGUF_TYPES, default=GGUF_TYPES)
    parser.add_argument("--prepare", action="store_true", help="only write and pack the files")
    args = parser.parse_args()
    print(
        "| Type | Memory over the file | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |"
    )
    for type in args.types:
        if not (path := args.folder / f"{type}.gguf").exists():
            write_file(path, type)
        with Session(resolve_bundle(str(path)), SessionOptions(num_blocks=32)) as session:
            cells = [type, f"{session.weight_bytes / path.stat().st_size - 1:+.1%}"]
            rates = () if args.prepare else hloserve(session)
        for ours, theirs in zip(rates, rates and llama_cpp(path, args.peers), strict=True):
            cells += [f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}×"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
